"""A 1.1B Llama under a budget, against accelerate's disk offload."""

import statistics
import tempfile
import time

from benchmarks import decoding
from benchmarks.decoding import TIMED_STEPS, TOLERANCES, checked, error_of, plain_model, tokens
from benchmarks.harness import (
    DATA,
    disk_bandwidth,
    drop_from_page_cache,
    figure,
    import_now,
    in_new_process,
    memory_field,
    target,
)
from benchmarks.models import llama_folder

TOLERANCE = TOLERANCES["float32"]
PROMPTS = (128, 2000)


def cold_prompts(folder, budget_bytes):
    """Both compute in bfloat16. We read directly, and accelerate's files leave the page cache before each call."""
    import torch

    import headrace

    torch.set_grad_enabled(False)
    plain, results = plain_model(folder), []
    with tempfile.TemporaryDirectory(dir=DATA) as offload_folder:
        models = {
            "ours": headrace.load(folder, budget=budget_bytes, dtype="bfloat16", io="direct"),
            "accelerate": decoding.accelerate_model(folder, budget_bytes, "bfloat16", offload_folder),
        }

        def timed(name, ids, reference, **cache):
            for each in (folder, offload_folder) if name == "accelerate" else ():
                drop_from_page_cache(each)
            start = time.perf_counter()
            output = models[name](ids, logits_to_keep=1, **cache)
            result = {"seconds": time.perf_counter() - start, "error": error_of(output.logits[0, -1], reference)}
            return checked(result, TOLERANCES["bfloat16"]), output.past_key_values

        for count in PROMPTS:
            text = tokens(count + TIMED_STEPS)
            logits, result = plain(text, logits_to_keep=1 + TIMED_STEPS).logits[0], {}
            for name in models:
                runs = [timed(name, text[:, :count], logits[0]) for _ in range(3 if count < 1000 else 1)]
                steps = [
                    timed(name, text[:, count + at, None], logits[1 + at], past_key_values=runs[-1][1])[0]
                    for at in range(TIMED_STEPS)
                ]
                result[name] = statistics.median(seconds for seconds, _ in runs), statistics.median(steps)
            results.append(result)
    return results


def memory_over_imports(folder):
    import transformers

    import headrace

    import_now(transformers.LlamaForCausalLM, transformers.AutoConfig, headrace.load)
    imports = memory_field("VmRSS")
    result = decoding.time_next_token(headrace.load(folder, budget="64MiB"), folder, "cold", [folder])
    return result | {"bytes": memory_field("VmHWM") - imports}


def run():
    folder = llama_folder()
    in_new_process(decoding.write_reference, folder)
    ours = {cache: in_new_process(decoding.time_headrace, folder, "50%", cache) for cache in ("warm", "cold")}
    disk = disk_bandwidth(folder)
    theirs = decoding.best_accelerate_offload(folder, ours["cold"]["budget"])
    figure("Disk bandwidth", f"{disk / 1e9:.2f} GB/s")
    for cache, goal in (("cold", 2), ("warm", 1.3)):
        seconds, (their_seconds, dtype) = checked(ours[cache], TOLERANCE), theirs[cache]
        figure(
            f"Next token, 50% budget, {cache}",
            f"{seconds * 1e3:.0f} ms; accelerate ({dtype}) {their_seconds * 1e3:.0f} ms",
        )
        target("  speed against accelerate", their_seconds / seconds, at_least=goal)
        if cache == "cold":
            figure("  of the disk's bandwidth in use, needed or not", f"{ours[cache]['bytes'] / seconds / disk:.0%}")
            needed_bytes = decoding.bytes_beyond(folder, ours[cache]["budget"])
            target("  of the speed that the disk allows", 100 * needed_bytes / seconds / disk, at_least=85, unit="%")

    for count, result in zip(PROMPTS, in_new_process(cold_prompts, folder, ours["cold"]["budget"]), strict=True):
        for label, mine, peer in zip(
            (f"{count}-token prompt", f"Next token after {count}"), *result.values(), strict=True
        ):
            figure(f"{label}, 50% budget, cold, bfloat16", f"{mine * 1e3:.0f} ms; accelerate {peer * 1e3:.0f} ms")
            target("  speed against accelerate", peer / mine, at_least=1)

    memory = in_new_process(memory_over_imports, folder)
    checked(memory, TOLERANCE)
    target(
        "Peak process memory over imports, 64 MiB budget",
        memory["bytes"] / 1e6,
        at_most=(64 << 20) / 1e6 + 128,
        unit=" MB",
    )
