"""`generate` on real models and prompts, cold, with every model and cache inside the budget.

Its parts are `drafts`, `compiled`, `auto`, `self`, `batch`, `gguf`, `experts` and `prompt`.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import decoding
from benchmarks.generating import (
    NEW_TOKENS,
    Clock,
    check_answers,
    cold_model,
    ids_of,
    llama_cpp_with_drafts,
    time_answers,
    time_llama_cpp,
    tokenizer_beside,
)
from benchmarks.harness import (
    DATA,
    ROOT,
    chosen_parts,
    disk_bandwidth,
    figure,
    import_now,
    in_new_process,
    memory_field,
    target,
)
from benchmarks.llama_cpp_files import MODEL, q4_k_m_file
from benchmarks.models import published
from benchmarks.prompts import KINDS, SIXTEEN

BUDGET = 1_200_000_000
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Every token of plain decoding costs the same, so fewer of them tell its rate.
PLAIN_TOKENS = 16
# How far below the best logit a chosen token's may be. We round activations to 8 bits in groups of 32. llama.cpp does
# so in groups of 256, and accelerate computes in bfloat16.
OUR_ROUNDING, PEERS_ROUNDING = 0.25, 0.75
# A fixed five tokens at a time is a quarter slower than either.
ASSISTANT_SETTINGS = {"its defaults": {}, "bolder": {"assistant_confidence_threshold": 0.2}}


def overall(runs):
    """The rate over as many tokens of each."""
    return statistics.harmonic_mean(run["rate"] for run in runs.values())


def show(label, runs):
    each = ", ".join(f"{kind} {run['rate']:.2f}" for kind, run in runs.items())
    figure(label, f"{overall(runs):.2f} tokens/s ({each})")
    if all("tokens_per_pass" in run for run in runs.values()):
        figure("  tokens a pass", ", ".join(f"{run['tokens_per_pass']:.1f}" for run in runs.values()))


def answers_in(*groups):
    return [answer for runs in groups for run in runs.values() for answer in run["answers"]]


def plain_and_auto(path, budget, kinds):
    """They take turns, so that a noisy moment falls on both. Each is on a model that has timed nothing yet."""
    runs = {"plain": {}, "auto": {}}
    for kind in kinds:
        runs["plain"][kind] = time_answers(cold_model(path, budget), [KINDS[kind]], PLAIN_TOKENS, draft=None)
        runs["auto"][kind] = time_answers(cold_model(path, budget), [KINDS[kind]])
    return runs


def with_draft(folder, draft, compiled=False):
    model = cold_model(folder, BUDGET, compile=compiled)
    for text in SIXTEEN[3:5] if compiled else ():
        time_answers(model, [text], 16, draft=draft)
    return {kind: time_answers(model, [text], draft=draft) for kind, text in KINDS.items()}


def against_assistant(folder, draft):
    """They take turns on each prompt. transformers' draft rests in int8, as the one that `generate` loads does."""
    import torch

    import headrace

    budget, tokenizer = headrace.Budget(BUDGET), tokenizer_beside(folder)
    theirs, assistant = cold_model(folder, budget), cold_model(draft, budget, storage_dtype="int8")
    ours, runs = cold_model(folder, BUDGET), {name: {} for name in ("plain", "ours", *ASSISTANT_SETTINGS)}
    for kind, text in KINDS.items():
        runs["plain"][kind] = time_answers(cold_model(folder, BUDGET), [text], PLAIN_TOKENS, draft=None)
        runs["ours"][kind] = time_answers(ours, [text], draft=draft)
        for name, options in ASSISTANT_SETTINGS.items():
            assistant.generation_config = type(assistant.generation_config).from_pretrained(draft, **options)
            clock, ids = Clock(), torch.tensor([ids_of(tokenizer, text)])
            with torch.inference_mode():
                theirs.generate(ids, max_new_tokens=NEW_TOKENS, assistant_model=assistant, streamer=clock)
            runs[name][kind] = clock.result(text)
    return runs


def report_drafts():
    folder = published(MODEL)
    runs = in_new_process(against_assistant, folder, published(DRAFT))
    answers, plain, ours = answers_in(*runs.values()), runs.pop("plain"), runs.pop("ours")
    show("SmolLM2-1.7B in bf16 and 1.2 GB, plain decoding", plain)
    show("With the 135M as its draft", ours)
    target("  speed against plain decoding", overall(ours) / overall(plain), at_least=2)
    for name, each in runs.items():
        show(f"transformers' assistant_model, {name}", each)
    target("  speed against the faster", overall(ours) / max(map(overall, runs.values())), at_least=1.15)
    figure("Disk bandwidth", f"{disk_bandwidth(folder) / 1e9:.2f} GB/s")
    in_new_process(check_answers, folder, answers, 1e-3)


def report_auto():
    folder = published(MODEL)
    plain, auto = in_new_process(plain_and_auto, folder, BUDGET, list(KINDS)).values()
    show("SmolLM2-1.7B in bf16 and 1.2 GB, plain decoding", plain)
    show('With draft="auto"', auto)
    gains = {kind: auto[kind]["rate"] / plain[kind]["rate"] for kind in KINDS}
    target("  speed against plain decoding, on editing", gains["editing"], at_least=2)
    target("  on the prompt where it gains least", min(gains.values()), at_least=0.95)
    in_new_process(check_answers, folder, answers_in(plain, auto), 1e-3)


def report_self():
    folder = published(MODEL)
    plain, ours = in_new_process(plain_rate, folder), in_new_process(with_draft, folder, "self")
    show('With draft="self"', ours)
    figure(f"  speed against plain decoding at {plain['rate']:.2f}", f"{overall(ours) / plain['rate']:.2f}x")
    in_new_process(check_answers, folder, answers_in(ours), 1e-3)


def plain_rate(folder):
    return time_answers(cold_model(folder, BUDGET), [KINDS["prose"]], 2 * PLAIN_TOKENS, draft=None)


def report_compiled():
    folder = published(MODEL)
    plain, ours = in_new_process(plain_rate, folder), in_new_process(with_draft, folder, published(DRAFT), True)
    show("With the 135M as its draft, both compiled", ours)
    target(f"  speed against plain decoding at {plain['rate']:.2f}", overall(ours) / plain["rate"], at_least=2.5)
    in_new_process(check_answers, folder, answers_in(ours), 1e-3)


def sixteen_at_once(folder):
    return time_answers(cold_model(folder, BUDGET), SIXTEEN, 64, draft=None)


def report_batch():
    folder = published(MODEL)
    one, all_ = in_new_process(plain_rate, folder), in_new_process(sixteen_at_once, folder)
    figure("16 prompts at once, with no drafts", f"{all_['rate']:.1f} tokens/s; one prompt {one['rate']:.2f}")
    target("  speed against one", all_["rate"] / one["rate"], at_least=8)
    in_new_process(check_answers, folder, all_["answers"], 1e-3)


def report_gguf():
    path, budget = q4_k_m_file(), 512 << 20
    plain, auto = in_new_process(plain_and_auto, path, budget, list(KINDS)).values()
    show("Its Q4_K_M in 512 MiB, plain decoding", plain)
    show('With draft="auto"', auto)
    theirs = in_new_process(time_llama_cpp, path, budget, KINDS["editing"], 2 * PLAIN_TOKENS)
    figure("llama.cpp's plain decoding", f"{theirs['rate']:.2f} tokens/s")
    target("  speed of our plain decoding against it", overall(plain) / theirs["rate"], at_least=1.5)
    drafting = {kind: in_new_process(llama_cpp_with_drafts, path, budget, text) for kind, text in KINDS.items()}
    show("llama.cpp with look-up drafts", drafting)
    target('  speed of draft="auto" against it', overall(auto) / overall(drafting), at_least=1.5)
    target("  on editing", auto["editing"]["rate"] / drafting["editing"]["rate"], at_least=1.5)
    in_new_process(check_answers, path, answers_in(plain, auto), OUR_ROUNDING)
    in_new_process(check_answers, path, answers_in(drafting) + theirs["answers"], PEERS_ROUNDING)


def busy_share(events):
    """The share of the time in which a read is in flight."""
    spans = sorted((each["ts"], each["ts"] + each["dur"]) for each in events)
    busy, reached = 0, spans[0][0]
    for start, end in spans:
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
    return busy / (reached - spans[0][0])


def mixture(folder):
    import headrace

    model = cold_model(folder, "25%")
    plain = {kind: time_answers(model, [text], draft=None) for kind, text in KINDS.items()}
    auto = {kind: time_answers(model, [text]) for kind, text in KINDS.items()}
    with tempfile.TemporaryDirectory(dir=DATA) as work:
        path, timeline = Path(work, "timeline.json"), []

        def begin(*_):
            if not timeline:
                timeline.append(headrace.timeline(path))
                timeline[0].__enter__()

        headrace.generate(
            model, [ids_of(tokenizer_beside(folder), SIXTEEN[3])], max_new_tokens=64, draft=None, on_text=begin
        )
        timeline[0].__exit__(None, None, None)
        reads = [each for each in json.loads(path.read_text()) if each["name"] == "read"]
    return {"plain": plain, "auto": auto, "busy": busy_share(reads), "budget": headrace.stats(model).budget_bytes}


def report_experts():
    folder = published("ibm-granite/granite-3.1-1b-a400m-instruct")
    ours = in_new_process(mixture, folder)
    show("granite-3.1-1b-a400m at 25%, plain decoding", ours["plain"])
    read = statistics.mean(run["bytes"] for run in ours["plain"].values())
    share = read * overall(ours["plain"]) / disk_bandwidth(folder)
    figure("  read for each token", f"{read / 1e6:.0f} MB, at {share:.0%} of the disk's bandwidth")
    target("  time with a read in flight", 100 * ours["busy"], at_least=90, unit="%")
    in_new_process(decoding.write_reference, folder)
    # Sixteen-bit rounding sends some tokens to other experts.
    seconds, dtype = decoding.best_accelerate_offload(folder, ours["budget"], ["cold"], tolerance=0.5)["cold"]
    target(f"  speed against accelerate ({dtype}) at {1 / seconds:.2f}", overall(ours["plain"]) * seconds, at_least=4)
    show('With draft="auto"', ours["auto"])
    in_new_process(check_answers, folder, answers_in(ours["plain"], ours["auto"]), 1e-3)


def long_text(folder):
    tokenizer = tokenizer_beside(folder)
    pages = "\n".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
    return tokenizer.decode(tokenizer(pages).input_ids[:7965]) + "\n\nSum this manual up."


def long_prompt(folder, text):
    import transformers

    import headrace

    import_now(transformers.LlamaForCausalLM, transformers.AutoTokenizer, headrace.load, headrace.generate)
    imports, start = memory_field("VmRSS"), time.perf_counter()
    model = cold_model(folder, 256_000_000)
    run = time_answers(model, [text], 16, draft=None)
    return run | {
        "memory": memory_field("VmHWM") - imports,
        "seconds": time.perf_counter() - start,
        "written": headrace.stats(model).bytes_written,
        "length": len(ids_of(tokenizer_beside(folder), text)),
    }


def report_prompt():
    folder = published("HuggingFaceTB/SmolLM2-360M-Instruct")
    run = in_new_process(long_prompt, folder, in_new_process(long_text, folder))
    figure(
        f"SmolLM2-360M in 256 MB, a prompt of {run['length']} tokens",
        f"{run['seconds']:.0f} s, then {run['rate']:.1f} tokens/s; {run['written'] / 1e6:.0f} MB written",
    )
    target("  process memory over imports and budget", run["memory"] / 1e6 - 256, at_most=200, unit=" MB")
    in_new_process(check_answers, folder, run["answers"], 1e-3)


PARTS = {
    "drafts": report_drafts,
    "compiled": report_compiled,
    "auto": report_auto,
    "self": report_self,
    "batch": report_batch,
    "gguf": report_gguf,
    "experts": report_experts,
    "prompt": report_prompt,
}


def run(*parts):
    for part in chosen_parts(parts, PARTS):
        part()
