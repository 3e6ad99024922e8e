"""Runs the suites named, or the usual ones: `make bench SUITES="streaming" RUNS=3`.

A suite that runs in parts takes them after a colon, as in `quantized:speed,nf4`.
"""

import argparse
import importlib
import os
import pkgutil

from benchmarks import harness, suites
from benchmarks.spread import merged_report

ONLY_BY_NAME = ("large_tuning", "larger_than_memory", "gpu", "gpu_training")


def run_suite(name, parts, count):
    runs = []
    for number in range(1, count + 1):
        print(f"\n== {name}{f', run {number}' if count > 1 else ''} ==", flush=True)
        harness.reported.clear()
        importlib.import_module(f"benchmarks.suites.{name}").run(*parts)
        runs.append(list(harness.reported))
    if count > 1:
        print(f"\n== {name}: median[least..greatest] of {count} runs ==", flush=True)
        for label, text in merged_report(runs):
            harness.figure(label, text)


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=[name for name in known if name not in ONLY_BY_NAME])
    parser.add_argument("--runs", type=int, default=1, help="how often to run each suite, to show the spread")
    options = parser.parse_args()
    if unknown := sorted({each.partition(":")[0] for each in options.suites} - set(known)):
        parser.error(f"There is no suite called {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    if not all(name.startswith("gpu") for name in options.suites):  # An accelerator would be the default device.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name, _, parts in (each.partition(":") for each in options.suites):
        run_suite(name, list(filter(None, parts.split(","))), options.runs)


if __name__ == "__main__":
    main()
