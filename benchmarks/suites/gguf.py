"""A real Q4_K_M of SmolLM2-1.7B-Instruct, against a natively compiled llama.cpp on the same file."""

import itertools
import math
import statistics
import time
from pathlib import Path

from benchmarks import decoding, ggml_products
from benchmarks.decoding import TIMED_STEPS, UNTIMED_STEPS, Decoder, checked, error_of
from benchmarks.generating import check_answers
from benchmarks.harness import (
    ROOT,
    chosen_parts,
    disk_bandwidth,
    drop_from_page_cache,
    figure,
    import_now,
    in_new_process,
    memory_field,
    target,
)
from benchmarks.llama_cpp_files import q4_k_m_file
from benchmarks.llama_cpp_model import CONTEXT, LlamaCpp, instruction_sets
from benchmarks.suites.generating import OUR_ROUNDING, PEERS_ROUNDING
from benchmarks.suites.kernels import native_speeds

BUDGET = 512 << 20
PROMPT_TOKENS, ROUNDS, WINDOWS = 128, 5, 6
LONG_PROMPT_TOKENS, LONG_ANSWER_TOKENS = 2000, 17
# Of timed logits against the dequantized model's. Both sides round their activations, the peer more coarsely.
TOLERANCE, PEER_TOLERANCE = 0.05, 0.2
PEER_SETTINGS = {
    f"{'repacked' if repack else 'mapped'}, {'flash' if flash else 'plain'} attention": (repack, flash)
    for repack, flash in itertools.product((True, False), repeat=2)
}


def tolerance_for(model):
    return PEER_TOLERANCE if isinstance(model, LlamaCpp) else TOLERANCE


def windows_of_text(path):
    """The project's own prose, which no model has been trained on. The excerpt of the manual is never updated, since
    even a small edit moves the perplexity."""
    import torch

    import headrace

    files = [ROOT / "benchmarks" / name for name in ("perplexity.txt", "perplexity_manual.txt")]
    ids = headrace.load_tokenizer(path)("\n".join(file.read_text() for file in files)).input_ids
    return torch.tensor(ids[: WINDOWS * CONTEXT]).view(WINDOWS, 1, CONTEXT)


def write_reference(path):
    """The dequantized model's logits, which the timed ones are checked against."""
    import torch

    if not (file := decoding.reference_file(Path(path).parent)).exists():
        plain = decoding.plain_model(path)
        texts = {"next": decoding.text_for(plain), "prompt": decoding.tokens(PROMPT_TOKENS)}
        with torch.no_grad():
            torch.save({name: plain(ids).logits[0, -1].clone() for name, ids in texts.items()}, file)


def quality(path):
    import torch

    import headrace

    torch.set_grad_enabled(False)
    plain, windows = decoding.plain_model(path), windows_of_text(path)
    # A long prompt goes through a BLAS, and a short one through our own kernels.
    exact = headrace.load(path, exact=True)
    exact_error = max(error_of(exact(ids).logits, plain(ids).logits) for ids in (windows[0], windows[1][:, :32]))

    models = {"plain": plain, "ours": headrace.load(path), "theirs": LlamaCpp(path, flash_attention=False)}
    loss, divergence = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0)
    for ids in windows:
        logs = {name: model(ids).logits[0].log_softmax(-1) for name, model in models.items()}
        for name, each in logs.items():
            loss[name] -= float(each[:-1].gather(1, ids[0, 1:, None]).mean()) / WINDOWS
            divergence[name] += float((logs["plain"].exp() * (logs["plain"] - each)).sum(-1).mean()) / WINDOWS
    perplexity = {name: math.exp(each) for name, each in loss.items()}
    return {"exact_error": exact_error, "perplexity": perplexity, "divergence": divergence}


def time_tokens(model, path, before=None, charge_before=False):
    decoder = Decoder(model)
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        decoder.step(before, charge_before)
    return checked(decoder.result(Path(path).parent), tolerance_for(model))


def time_prompt(model, path, before=lambda: None):
    """It fills the KV cache and gives the last token's logits, as generating needs."""
    import torch

    ids = decoding.tokens(PROMPT_TOKENS)
    start = time.perf_counter()
    before()
    with torch.no_grad():
        logits = model(ids, use_cache=True, logits_to_keep=1).logits[0, -1]
    seconds = time.perf_counter() - start
    reference = torch.load(decoding.reference_file(Path(path).parent))["prompt"]
    return checked({"seconds": seconds, "error": error_of(logits, reference)}, tolerance_for(model))


def resident(path):
    """The models take turns, so that a noisy moment falls on all of them. The first round is not counted."""
    import headrace

    models = {"eager": headrace.load(path), "compiled": headrace.load(path, compile=True)}
    models |= {name: LlamaCpp(path, *setting) for name, setting in PEER_SETTINGS.items()}
    results = {}
    for kind, measure in (("token", time_tokens), ("prompt", time_prompt)):
        rounds = [{name: measure(model, path) for name, model in models.items()} for _ in range(1 + ROUNDS)]
        theirs = {name: statistics.median(each[name] for each in rounds[1:]) for name in models}
        ours = {name: theirs.pop(name) for name in ("eager", "compiled")}
        results[kind] = ours | {"theirs": min(theirs.values()), "setting": min(theirs, key=theirs.get)}
    if fallbacks := [each.fallback for each in headrace.compile_report(models["compiled"]) if each.fallback]:
        raise RuntimeError(f"The model did not compile: {fallbacks}")
    return results


def long_context(path):
    """Each side answers a long prompt greedily with the whole model in memory. We go through `generate`."""
    import torch

    import headrace

    prompt, results = windows_of_text(path).flatten()[:LONG_PROMPT_TOKENS].tolist(), {}

    def note(name, times, tokens):
        later = statistics.median(after - before for before, after in itertools.pairwise(times[1:]))
        results[name] = {"prompt": times[1] - times[0], "token": later, "tokens": tokens}

    model, times = headrace.load(path), []
    headrace.generate(model, [prompt[-8:]], max_new_tokens=2, draft=None)
    times.append(time.perf_counter())
    with model.register_forward_hook(lambda *_: times.append(time.perf_counter())):
        tokens = headrace.generate(model, [prompt], max_new_tokens=LONG_ANSWER_TOKENS, draft=None)[0].token_ids
    # The prompt may have taken several passes.
    note("ours", times[:1] + times[-len(tokens) :], tokens)
    for name, setting in PEER_SETTINGS.items():
        model = LlamaCpp(path, *setting, context=2048)
        times, tokens, ids, length = [time.perf_counter()], [], prompt, 0
        for _ in range(LONG_ANSWER_TOKENS):
            output = model(torch.tensor([ids]), length, logits_to_keep=1)
            ids, length = [int(output.logits.argmax())], output.past_key_values
            tokens += ids
            times.append(time.perf_counter())
        note(name, times, tokens)
        model.close()
    for name, result in results.items():
        check_answers(path, [[prompt, result["tokens"]]], OUR_ROUNDING if name == "ours" else PEERS_ROUNDING)
    return results


def ours_in_budget(path):
    """All of the file leaves the page cache before each step. We pay for that time, since we go on reading in it."""
    import transformers

    import headrace

    def drop():
        drop_from_page_cache(Path(path).parent)

    import_now(transformers.LlamaForCausalLM, transformers.AutoConfig, headrace.load)
    imports = memory_field("VmRSS")
    drop()
    model = headrace.load(path, budget=BUDGET)
    token = time_tokens(model, path, drop, charge_before=True)
    token_bytes = memory_field("VmHWM") - imports
    prompt = statistics.median(time_prompt(model, path, drop) for _ in range(ROUNDS))
    return {"token": token, "prompt": prompt, "token_bytes": token_bytes, "bytes": memory_field("VmHWM") - imports}


def theirs_in_budget(path, flash_attention):
    """llama.cpp has no budget. It runs from its map, and the file's end is dropped before each step, untimed."""
    model = LlamaCpp(path, repack=False, flash_attention=flash_attention)
    return time_tokens(model, path, lambda: model.keep_only(BUDGET))


def report_quality(path):
    result = in_new_process(quality, path)
    names = {"ours": "headrace", "theirs": "llama.cpp", "plain": "dequantized"}
    perplexity, divergence = result["perplexity"], result["divergence"]
    listed = "; ".join(f"{label} {perplexity[name]:.3f}" for name, label in names.items())
    figure(f"Perplexity on {WINDOWS} x {CONTEXT} tokens", listed)
    target("  apart from llama.cpp's", 100 * abs(perplexity["ours"] / perplexity["theirs"] - 1), at_most=0.5, unit="%")
    figure("KL divergence from the dequantized model", "{ours:.5f}; llama.cpp {theirs:.5f}".format(**divergence))
    target("  against llama.cpp's", divergence["ours"] / divergence["theirs"], at_most=1.5)
    target("Relative error of the logits with exact=True", result["exact_error"] * 1e6, at_most=100, unit="e-6")


def report_long_context(path):
    theirs = in_new_process(long_context, path)
    ours = theirs.pop("ours")
    for label, kind in ((f"{LONG_PROMPT_TOKENS}-token prompt", "prompt"), ("Next token after it", "token")):
        best, setting = min((times[kind], name) for name, times in theirs.items())
        figure(f"{label}, resident", f"{ours[kind] * 1e3:.0f} ms; llama.cpp {best * 1e3:.0f} ms ({setting})")
        target("  time against llama.cpp", ours[kind] / best, at_most=1.25 if kind == "token" else 1)


def report_speed(path):
    in_new_process(write_reference, path)
    result = in_new_process(resident, path)
    token, prompt = result["token"], result["prompt"]
    for label, times in (("Next token", token), (f"{PROMPT_TOKENS}-token prompt", prompt)):
        ours = f"{times['eager'] * 1e3:.1f} ms; compiled {times['compiled'] * 1e3:.1f} ms"
        figure(f"{label}, resident", f"{ours}; llama.cpp {times['theirs'] * 1e3:.1f} ms ({times['setting']})")
        target("  time against llama.cpp", times["eager"] / times["theirs"], at_most=1.25 if times is token else 1)
        target("  compiled", times["compiled"] / times["theirs"], at_most=1)

    runs = [(in_new_process(ours_in_budget, path), in_new_process(theirs_in_budget, path, flash)) for flash in (1, 0)]
    ours = {name: min(run[name] for run, _ in runs) for name in ("token", "prompt")}
    theirs = min(seconds for _, seconds in runs)
    figure("Disk bandwidth", f"{disk_bandwidth(path.parent) / 1e9:.2f} GB/s")
    figure("Next token in 512 MiB, cold", f"{ours['token'] * 1e3:.0f} ms; llama.cpp {theirs * 1e3:.0f} ms")
    target("  speed against llama.cpp", theirs / ours["token"], at_least=1.5)
    figure(f"{PROMPT_TOKENS}-token prompt in 512 MiB, cold", f"{ours['prompt'] * 1e3:.0f} ms")
    target("  time against resident llama.cpp", ours["prompt"] / prompt["theirs"], at_most=1)
    for label, name in (("tokens", "token_bytes"), ("prompts too", "bytes")):
        beyond = (max(run[name] for run, _ in runs) - BUDGET) / 1e6
        target(f"Peak process memory over imports and budget, {label}", beyond, at_most=128, unit=" MB")


def report_products(_path):
    limit, kernels = native_speeds("integer")
    figure("Memory bandwidth, the best of six ways to read", f"{limit / 1e9:.1f} GB/s")
    for name, speed in kernels.items():
        theirs = in_new_process(ggml_products.best_speed, name)
        figure(f"One-row product, {name}", f"{speed / 1e9:.1f} GB/s; ggml {theirs / 1e9:.1f} GB/s")
        target("  of memory bandwidth", 100 * speed / limit, at_least=80, unit="%")
        target("  or speed against ggml", speed / theirs, at_least=1)


PARTS = {"quality": report_quality, "speed": report_speed, "long": report_long_context, "products": report_products}


def run(*parts):
    path = q4_k_m_file()
    figure("llama.cpp is compiled for", " ".join(in_new_process(instruction_sets)))
    for report in chosen_parts(parts, PARTS):
        report(path)
