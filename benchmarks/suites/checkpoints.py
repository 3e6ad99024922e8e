"""Loading, saving, converting and listing, against the safetensors package."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import (
    DATA,
    disk_bandwidth,
    drop_from_page_cache,
    figure,
    fill_page_cache,
    in_new_process,
    target,
    touch_free_memory,
)
from benchmarks.models import llama_folder

PROGRAM = Path(sys.executable).with_name("headrace")
OUTPUT = DATA / "written"
REPEATS = 5


def checksum(state):
    """Reads every byte, which a lazily mapped file has not done yet."""
    import torch

    return sum(int(tensor.view(torch.int64).sum()) for tensor in state.values()) % 2**64


def time_loads(folder, dtype_name, cache):
    import safetensors.torch
    import torch

    import headrace

    dtype = getattr(torch, dtype_name)
    loaders = {
        "ours": lambda: headrace.load_state_dict(folder, dtype=dtype),
        "theirs": lambda: {
            k: v.to(dtype) for k, v in safetensors.torch.load_file(f"{folder}/model.safetensors").items()
        },
    }
    seconds, sums = {side: [] for side in loaders}, set()
    for _ in range(REPEATS):
        for side, load in loaders.items():
            (drop_from_page_cache if cache == "cold" else fill_page_cache)(folder)
            touch_free_memory(os.path.getsize(f"{folder}/model.safetensors") * (1 + dtype.itemsize // 2))
            start = time.perf_counter()
            state = load()
            sums.add(checksum(state))
            seconds[side].append(time.perf_counter() - start)
            del state
    if len(sums) != 1:
        raise RuntimeError("The two loaders read different values.")
    return {side: statistics.median(times) for side, times in seconds.items()}


def time_saves(folder):
    import safetensors.torch

    import headrace

    def theirs():
        safetensors.torch.save_file(state, OUTPUT / "model.safetensors")
        with open(OUTPUT / "model.safetensors", "rb") as file:
            os.fsync(file.fileno())

    state = headrace.load_state_dict(folder)
    savers = {"theirs": theirs, "ours": lambda: headrace.save_state_dict(state, OUTPUT)}
    seconds = {side: [] for side in savers}
    for _ in range(REPEATS):
        for side, save in savers.items():
            shutil.rmtree(OUTPUT, ignore_errors=True)
            OUTPUT.mkdir()
            os.sync()
            start = time.perf_counter()
            save()
            seconds[side].append(time.perf_counter() - start)
    if checksum(safetensors.torch.load_file(OUTPUT / "model.safetensors")) != checksum(state):
        raise RuntimeError("The saved values differ.")
    return {side: statistics.median(times) for side, times in seconds.items()}


def run_program(*arguments):
    """Seconds and peak bytes."""
    start = time.perf_counter()
    with subprocess.Popen([PROGRAM, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"headrace {arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def time_listing(count):
    import safetensors.torch
    import torch

    path = OUTPUT / "many.safetensors"
    safetensors.torch.save_file(
        {f"layers.{i // 100}.experts.{i % 100}.weight": torch.zeros(2, 2) for i in range(count)}, path
    )
    ours, theirs = [], []
    for _ in range(REPEATS):
        ours.append(run_program("inspect", path)[0])
        start = time.perf_counter()
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
        theirs.append(time.perf_counter() - start)
    if len(names) != count:
        raise RuntimeError("The peer listed something else.")
    return {"ours": statistics.median(ours), "theirs": statistics.median(theirs)}


def compare(label, seconds, goal=None):
    figure(label, f"{seconds['ours']:.3f} s; safetensors {seconds['theirs']:.3f} s")
    if goal:
        target("  speed against safetensors", seconds["theirs"] / seconds["ours"], at_least=goal)


def run():
    folder = llama_folder()
    disk, size = disk_bandwidth(folder), (folder / "model.safetensors").stat().st_size
    figure("Disk bandwidth", f"{disk / 1e9:.2f} GB/s")
    compare("Cold load, bf16 to fp32", in_new_process(time_loads, folder, "float32", "cold"), 2)
    same = in_new_process(time_loads, folder, "bfloat16", "cold")
    compare("Cold load, same dtype", same, 1.2)
    target("  of the disk's limit", 100 * size / same["ours"] / disk, at_least=80, unit="%")
    compare("Warm load, bf16 to fp32", in_new_process(time_loads, folder, "float32", "warm"))
    compare("Warm load, same dtype", in_new_process(time_loads, folder, "bfloat16", "warm"))
    compare("Save, synced", in_new_process(time_saves, folder), 1.3)
    # A child's peak starts from its parent's, which earlier suites have raised.
    arguments = ("convert", folder, OUTPUT, "--storage-dtype", "fp16", "--max-shard-size", "500MB")
    seconds, peak = in_new_process(run_program, *arguments)
    figure("convert to fp16 shards", f"{seconds:.2f} s")
    target("  peak memory", peak / 1e6, at_most=256, unit=" MB")
    compare("inspect, 10,000 tensors", in_new_process(time_listing, 10_000))
    compare("inspect, 100,000 tensors", in_new_process(time_listing, 100_000), 1)
    shutil.rmtree(OUTPUT)
