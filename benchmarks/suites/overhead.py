"""What headrace itself costs: a token where the weights cost nothing or little, and the reads of a LoRA merge."""

import statistics

from benchmarks import decoding
from benchmarks.decoding import TOLERANCES, checked, error_of, plain_model, tokens
from benchmarks.harness import figure, in_new_process, target
from benchmarks.models import llama_folder, narrow_llama_folder, smollm_folder

TOLERANCE = TOLERANCES["float32"]


def next_token(folder, compile, rounds):
    """Plain PyTorch gets the faster of its dtypes, and when we compile it has its blocks compiled too."""
    import headrace

    prepare = headrace.compile_regions if compile else lambda model: model
    models = {dtype: prepare(plain_model(folder, dtype)) for dtype in TOLERANCES}
    models["ours"] = headrace.load(folder, compile=compile)
    runs = [decoding.time_in_turns(models, folder) for _ in range(rounds)]
    if fallbacks := [each.fallback for each in headrace.compile_report(models["ours"]) if each.fallback]:
        raise RuntimeError(f"The model did not compile: {fallbacks}")
    return {way: statistics.median(checked(run[way], TOLERANCES.get(way, TOLERANCE)) for run in runs) for way in models}


def with_lora(base):
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, config)


def merge_lora(folder):
    """Reads bypass the page cache, so that all of them count."""
    import peft
    import torch

    import headrace

    plain, ours = map(with_lora, (plain_model(folder), headrace.load(folder, budget="256MB", io="direct")))
    layers = [module for module in ours.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    stored_bytes = sum(layer.base_layer.weight.numel() for layer in layers) * torch.bfloat16.itemsize
    before = headrace.stats(ours).bytes_read
    ours = ours.merge_and_unload()
    read_bytes = headrace.stats(ours).bytes_read - before
    with torch.no_grad():
        error = error_of(ours(tokens(8)).logits, plain.merge_and_unload()(tokens(8)).logits)
    if not error <= TOLERANCE:
        raise RuntimeError(f"The merged model's logits are off by {error:.2g}, and {TOLERANCE:g} is allowed.")
    return read_bytes, stored_bytes


def compare_tokens(label, folder, compile, rounds):
    in_new_process(decoding.write_reference, folder)
    seconds = in_new_process(next_token, folder, compile, rounds)
    plain, dtype = min((seconds[dtype], dtype) for dtype in TOLERANCES)
    figure(label, f"{seconds['ours'] * 1e3:.1f} ms; PyTorch ({dtype}) {plain * 1e3:.1f} ms")
    return seconds["ours"] / plain


def run():
    ratio = compare_tokens("Next token, 24 layers of width 64", narrow_llama_folder(), False, 15)
    target("  time against PyTorch", ratio, at_most=1.1)
    ratio = compare_tokens("Next token, SmolLM2-135M, resident, both compiled", smollm_folder(), True, 7)
    target("  speed against PyTorch", 1 / ratio, at_least=2)
    read_bytes, stored_bytes = in_new_process(merge_lora, llama_folder())
    figure("Merging LoRA, 1.1B, 256 MB budget", f"{read_bytes / 1e6:.0f} MB read to edit {stored_bytes / 1e6:.0f} MB")
    target("  reads against the edited weights", read_bytes / stored_bytes, at_most=2)
