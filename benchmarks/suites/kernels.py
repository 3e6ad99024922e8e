"""The one-row kernel against the memory's bandwidth."""

import json
import subprocess

from benchmarks.harness import ROOT, figure, target


def native_speeds(family):
    """The memory's bandwidth, and the speed of each of a family of kernels, in bytes a second."""
    command = [
        ROOT / "build/dev/benchmarks/kernel_speed",
        f"--benchmark_filter=^(memory|{family})/",
        "--benchmark_format=json",
        "--benchmark_repetitions=5",
        "--benchmark_min_time=0.2",
        "--benchmark_enable_random_interleaving=true",
    ]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["benchmarks"]
    speeds = {row["run_name"]: row["bytes_per_second"] for row in results if row.get("aggregate_name") == "median"}
    limit = max(speed for name, speed in speeds.items() if name.startswith("memory"))
    return limit, {name.split("/")[1]: speed for name, speed in sorted(speeds.items()) if name.startswith(family)}


def run():
    limit, kernels = native_speeds("product")
    figure("Memory bandwidth, the best of six ways to read", f"{limit / 1e9:.1f} GB/s")
    for name, speed in kernels.items():
        figure(f"One-row kernel, {name}", f"{speed / 1e9:.1f} GB/s")
    target("One-row kernel, bf16, of memory bandwidth", 100 * kernels["bf16"] / limit, at_least=85, unit="%")
    share = 100 * kernels["bf16_in_out"] / limit
    target("One-row kernel, bf16 as [in, out], of memory bandwidth", share, at_least=80, unit="%")
