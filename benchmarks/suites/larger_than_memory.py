"""Two 4-bit models of 70B random weights, beside llama.cpp, with nothing emulated. Each takes 40 GB of the disk while
it runs. The parts are `dense` and `mixture`."""

import dataclasses
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import random_gguf
from benchmarks.decoding import error_of, tokens
from benchmarks.harness import (
    DATA,
    bytes_from_disk,
    chosen_parts,
    disk_bandwidth,
    drop_from_page_cache,
    figure,
    import_now,
    in_new_process,
    memory_field,
    target,
)
from benchmarks.llama_cpp_model import LlamaCpp
from benchmarks.random_gguf import Shape

PROMPT_TOKENS = 32
SPARE_DISK_BYTES = 2e9
# Of our logits in one budget against those in the other, in which other panels are read.
OWN_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Case:
    shape: Shape
    untimed_tokens: int  # In these, each side's memory comes to hold what it will keep.
    timed_tokens: int
    speed_target: float
    # Of our logits against llama.cpp's, for the median token and for the worst. Both round their activations.
    tolerances: tuple[float, float]


CASES = {
    # Llama 3 70B.
    "dense": Case(Shape("llama", 80, 8192, 28672, 64, 8, 128256), 1, 4, 2, (0.05, 0.06)),
    # 28 of the layers of Qwen3-235B-A22B. Rounding sends a few tokens to other experts.
    "mixture": Case(
        Shape("qwen3moe", 28, 4096, 1536, 64, 4, 151936, experts=128, experts_used=8), 32, 32, 1.3, (0.07, 0.15)
    ),
}
# llama.cpp can only map such a file. Its other ways of loading, and its repacked weights, need it all in memory.
SIDES = {
    "llama.cpp": None,
    "headrace": {},
    "headrace in 8 GB": {"budget": "8GB", "io": "direct"},  # So that the page cache does not help.
}


def that_fits_the_disk(shape):
    room = shutil.disk_usage(DATA).free - SPARE_DISK_BYTES
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    while shape.layers > 1 and shape.bytes() > room:
        shape = dataclasses.replace(shape, layers=shape.layers - 1)
    if shape.bytes() <= memory:
        sys.exit(
            f"The model would take {shape.bytes() / 1e9:.0f} GB, which fits in this machine's {memory / 1e9:.0f} GB. "
            "The suite needs a machine with less than 39 GB of memory, and more free disk than that. "
            "HEADRACE_BENCH_DATA names a folder on another disk."
        )
    return shape


def measure(path, side, count):
    """The clock starts after the imports, with none of the file in memory. The logits go into a file beside it."""
    import torch
    import transformers

    import headrace

    import_now(transformers.LlamaForCausalLM, transformers.Qwen3MoeForCausalLM, headrace.load)
    torch.set_grad_enabled(False)
    text = tokens(PROMPT_TOKENS + count)
    drop_from_page_cache(Path(path).parent)
    times, logits, reads, cache = [time.perf_counter()], [], [], {}
    model = LlamaCpp(path, repack=False) if SIDES[side] is None else headrace.load(path, **SIDES[side])
    loaded = time.perf_counter()
    for ids in text.split([PROMPT_TOKENS] + [1] * count, dim=1):
        output = model(ids, use_cache=True, logits_to_keep=1, **cache)
        cache = {"past_key_values": output.past_key_values}
        logits.append(output.logits[0, -1].clone())
        times.append(time.perf_counter())
        reads.append(bytes_from_disk())
    torch.save(logits, Path(path).with_name(side))
    seconds = [after - before for before, after in itertools.pairwise(times)]
    result = {"load": loaded - times[0], "first": seconds[0], "tokens": seconds[1:], "reads": reads}
    return result | {"peak": memory_field("VmHWM")}


def errors_between(folder, side, other):
    """That of the median token, and the worst."""
    import torch

    errors = list(map(error_of, *(torch.load(Path(folder, each)) for each in (side, other))))
    return statistics.median(errors), max(errors)


def check_logits(folder, side, other, tolerances):
    errors = in_new_process(errors_between, folder, side, other)
    figure(f"Logits of {side} against {other}", "{:.2%} apart, and {:.2%} at most".format(*errors))
    if not all(error <= tolerance for error, tolerance in zip(errors, tolerances, strict=True)):
        raise RuntimeError(f"The logits differ by {errors}, and {tolerances} is allowed.")


def compare(name, case, path):
    shape = that_fits_the_disk(case.shape)
    random_gguf.write(path, shape)
    figure(f"The {name} model", f"{shape.parameters() / 1e9:.1f}B weights in {shape.bytes() / 1e9:.1f} GB")
    figure("Disk bandwidth", f"{disk_bandwidth(path.parent) / 1e9:.2f} GB/s")
    results = {}
    for side in SIDES:
        result = results[side] = in_new_process(measure, path, side, case.untimed_tokens + case.timed_tokens)
        result["rate"] = 1 / statistics.mean(result["tokens"][case.untimed_tokens :])
        figure(f"{name}, {side}: first token", f"{result['first']:.1f} s, of which {result['load']:.1f} s to load")
        read = (result["reads"][-1] - result["reads"][case.untimed_tokens]) / case.timed_tokens
        figure("  then", f"{result['rate']:.3f} tokens a second, each of which reads {read / 1e9:.2f} GB")
        figure("  peak memory, mapped pages included", f"{result['peak'] / 1e9:.1f} GB")
    check_logits(path.parent, "headrace", "llama.cpp", case.tolerances)
    check_logits(path.parent, "headrace in 8 GB", "headrace", (OWN_TOLERANCE, OWN_TOLERANCE))
    target(
        "Speed against llama.cpp",
        results["headrace"]["rate"] / results["llama.cpp"]["rate"],
        at_least=case.speed_target,
    )


def run(*parts):
    DATA.mkdir(parents=True, exist_ok=True)
    for compare_case in chosen_parts(parts, {name: partial(compare, name, case) for name, case in CASES.items()}):
        with tempfile.TemporaryDirectory(dir=DATA) as folder:
            compare_case(Path(folder, "model.gguf"))
