"""SmolLM2-1.7B-Instruct in each quantized layout: speed, perplexity and LoRA.

It runs in parts, on chosen layouts: `make bench SUITES=quantized:speed,nf4,int8`. The part `8b` runs only by name.
"""

import math
import statistics
import sys
import time
from pathlib import Path

from benchmarks import decoding
from benchmarks.decoding import TIMED_STEPS, UNTIMED_STEPS, Decoder, checked, error_of
from benchmarks.harness import figure, files_in, in_new_process, memory_field, target
from benchmarks.llama_cpp_files import q4_k_m_file
from benchmarks.llama_cpp_model import CONTEXT, LlamaCpp
from benchmarks.quantized_files import FOUR_BITS, WRITERS, large_folder, layout_folder, original_folder
from benchmarks.suites.gguf import PEER_TOLERANCE, TOLERANCE, WINDOWS, windows_of_text, write_reference
from benchmarks.suites.kernels import native_speeds
from benchmarks.suites.tuning import ADAM, TOKENS, check_tracking, lora_steps_against

ROUNDS = 5
# One for each kind of kernel: a table of values, a transposed weight, and blocks.
TUNED = ("nf4", "gptq", "int4")


def with_bitsandbytes(folder):
    """transformers' models of the same file, in each dtype that may be the faster."""
    from transformers import AutoConfig, AutoModelForCausalLM

    models = {}
    for dtype in ("bfloat16", "float32"):
        config = AutoConfig.from_pretrained(folder)
        config.quantization_config["bnb_4bit_compute_dtype"] = dtype
        models[dtype] = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype, device_map="cpu")
    return models


def bitsandbytes_kernel():
    from bitsandbytes.backends.cpu import ops

    if not ops.has_avx512bf16():
        return "its kernel for processors without AVX-512 bf16"
    return "the Hub's kernel" if getattr(ops, "gemm_4bit_forward_kernel", None) else "its built-in AVX-512 bf16 kernel"


def next_token_times(name, folder, baseline):
    """The models take their steps in turn, so that a noisy moment falls on all of them."""
    import headrace

    models = {"ours": headrace.load(folder), "baseline": headrace.load(baseline)}
    peers = with_bitsandbytes(folder) if name == "nf4" else {}
    references = {"baseline": baseline if Path(baseline).is_dir() else Path(baseline).parent}
    seconds = {label: [] for label in models | peers}
    for _ in range(ROUNDS):
        decoders = {label: Decoder(model) for label, model in (models | peers).items()}
        read_before = {label: headrace.stats(model).bytes_read for label, model in models.items()}
        for _ in range(UNTIMED_STEPS + TIMED_STEPS):
            for decoder in decoders.values():
                decoder.step()
        for label, decoder in decoders.items():
            tolerance = PEER_TOLERANCE if label in peers else TOLERANCE
            seconds[label].append(checked(decoder.result(references.get(label, folder)), tolerance))
    if any(headrace.stats(model).bytes_read != read_before[label] for label, model in models.items()):
        raise RuntimeError(f"{folder} and {baseline} were not both resident. Free some memory.")
    times = {label: statistics.median(each) for label, each in seconds.items()}
    if peers:
        each = ", ".join(f"{dtype} {times[dtype] * 1e3:.1f} ms" for dtype in peers)
        times |= {"theirs": min(times[dtype] for dtype in peers), "setting": f"{each}; {bitsandbytes_kernel()}"}
    return times


def bytes_of(name):
    return sum(path.stat().st_size for path in files_in(layout_folder(name)))


def report_files(names):
    for name in ("bf16", *names):
        figure(f"Size, {name}", f"{bytes_of(name) / 1e9:.2f} GB")


def report_speed(names):
    in_new_process(write_reference, q4_k_m_file())
    bandwidth, _ = native_speeds("memory")
    figure("Memory bandwidth, the best of six ways to read", f"{bandwidth / 1e9:.1f} GB/s")
    for name in names:
        label, baseline = ("Q4_K_M", q4_k_m_file()) if name in FOUR_BITS else ("bf16", layout_folder("bf16"))
        times = in_new_process(next_token_times, name, layout_folder(name), baseline)
        ours, others = times["ours"], times["baseline"]
        limit = f"reading the weights {bytes_of(name) / bandwidth * 1e3:.1f} ms"
        figure(f"Next token, resident, {name}", f"{ours * 1e3:.1f} ms; our {label} {others * 1e3:.1f} ms; {limit}")
        if name in FOUR_BITS:
            target("  time against our Q4_K_M", ours / others, at_most=1.3)
        else:
            target("  speed against our bf16", others / ours, at_least=1.5)
        if "theirs" in times:
            figure("  transformers with bitsandbytes", times["setting"])
            target("  speed against the faster", times["theirs"] / ours, at_least=3)


def qualities(gguf_path, folders):
    """Each model's perplexity, and its KL divergence from the bf16 model in plain PyTorch. Ours round as by default."""
    import torch

    import headrace

    torch.set_grad_enabled(False)
    windows = windows_of_text(gguf_path)

    def log_probabilities(model):
        return [model(ids).logits[0].log_softmax(-1) for ids in windows]

    def quality(logs):
        losses = (-each[:-1].gather(1, ids[0, 1:, None]).mean() for each, ids in zip(logs, windows, strict=True))
        apart = ((wide.exp() * (wide - each)).sum(-1).mean() for each, wide in zip(logs, original, strict=True))
        return math.exp(sum(losses) / WINDOWS), float(sum(apart)) / WINDOWS

    original = log_probabilities(decoding.plain_model(original_folder()))
    results = {"bf16": quality(original)}
    results["llama.cpp's Q4_K_M"] = quality(log_probabilities(LlamaCpp(gguf_path, flash_attention=False)))
    for name, folder in folders.items():
        results[name] = quality(log_probabilities(headrace.load(folder, budget="2GB")))
    return results


def report_quality(names):
    results = in_new_process(qualities, q4_k_m_file(), {name: layout_folder(name) for name in names})
    wide, theirs = results["bf16"][0], results["llama.cpp's Q4_K_M"][0]
    for name, (perplexity, divergence) in results.items():
        over = f"{100 * (perplexity / wide - 1):+.2f}% over bf16's; KL divergence {divergence:.4f}"
        figure(f"Perplexity on {WINDOWS} x {CONTEXT} tokens, {name}", f"{perplexity:.3f}; {over}")
        if name == "int8":
            target("  apart from bf16's", 100 * abs(perplexity / wide - 1), at_most=0.5, unit="%")
        if name == "int4":
            target("  over llama.cpp's Q4_K_M", 100 * (perplexity / theirs - 1), at_most=2, unit="%")


def lora_steps(folder):
    """The plain model gets the checkpoint's values through headrace, and must then give the independent logits."""
    import torch

    import headrace

    plain, source = decoding.plain_model(original_folder()), headrace.load(folder, budget="1GB")
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            parameter.copy_(source.get_parameter(name))
        logits = plain(decoding.text_for(plain)).logits[0, -1]
    del source
    if (error := error_of(logits, torch.load(decoding.reference_file(folder))["next"])) > 1e-3:
        raise RuntimeError(f"The weights of {folder} give logits that are off by {error:.2g}.")
    return lora_steps_against(plain, folder)


def report_lora(names):
    for name in names:
        lora = in_new_process(lora_steps, layout_folder(name))
        ours, plain = lora["ours"], lora["plain"]
        figure(f"LoRA step in 256 MB, cold, {name}", f"{ours['seconds']:.2f} s; resident fp32 {plain['seconds']:.2f} s")
        check_tracking(ours, plain, lora["error"])
        target("  time against PyTorch", ours["seconds"] / plain["seconds"], at_most=1.2)


def large_lora_steps(folder):
    import peft
    import torch

    import headrace

    torch.manual_seed(0)
    model = headrace.load(folder, budget="512MB")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **ADAM)
    ids, seconds, losses = decoding.tokens(TOKENS), [], []
    for _ in range(2):  # The second step is the first with the optimizer's state in memory.
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    if not losses[1] < losses[0]:
        raise RuntimeError(f"The step did not lower the loss: {losses}.")
    return {"seconds": seconds[-1], "losses": losses, "peak": memory_field("VmHWM")}


def report_large():
    result = in_new_process(large_lora_steps, large_folder())
    losses = " ".join(f"{loss:.3f}" for loss in result["losses"])
    figure("LoRA step in 512 MB, 8B in NF4, gradient checkpointing", f"{result['seconds']:.1f} s; losses {losses}")
    target("  peak process memory", result["peak"] / 1e9, at_most=2.5, unit=" GB")


def run(*choices):
    names = [name for name in choices if name in WRITERS]
    parts = {
        "files": lambda: report_files(names or WRITERS),
        "speed": lambda: report_speed(names or WRITERS),
        "quality": lambda: report_quality(names or WRITERS),
        "lora": lambda: report_lora([name for name in names or TUNED if name in FOUR_BITS]),
        "8b": report_large,
    }
    if unknown := [choice for choice in choices if choice not in parts | WRITERS]:
        sys.exit(f"The suite has no part or layout {', '.join(unknown)}. Choose from: {', '.join(parts | WRITERS)}.")
    for part in [choice for choice in choices if choice in parts] or ["files", "speed", "quality", "lora"]:
        parts[part]()
