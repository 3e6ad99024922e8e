"""Runs the suites named, or the usual ones: `make bench SUITES="streaming"`.

A suite that runs in parts takes them after a colon, as in `quantized:speed,nf4`.
"""

import importlib
import os
import pkgutil
import sys

from benchmarks import suites

ONLY_BY_NAME = ("large_tuning", "gpu", "gpu_training")


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    chosen = sys.argv[1:] or [name for name in known if name not in ONLY_BY_NAME]
    if unknown := sorted({each.partition(":")[0] for each in chosen} - set(known)):
        sys.exit(f"There is no suite called {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    if not all(name.startswith("gpu") for name in chosen):  # An accelerator would be the default device.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name, _, parts in (each.partition(":") for each in chosen):
        print(f"\n== {name} ==", flush=True)
        importlib.import_module(f"benchmarks.suites.{name}").run(*filter(None, parts.split(",")))


if __name__ == "__main__":
    main()
