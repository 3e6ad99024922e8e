"""Runs the suites named, or the usual ones: `make bench SUITES="streaming"`."""

import importlib
import os
import pkgutil
import sys

from benchmarks import suites

ONLY_BY_NAME = ("large_tuning", "gpu", "gpu_training")


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    chosen = sys.argv[1:] or [name for name in known if name not in ONLY_BY_NAME]
    if unknown := sorted(set(chosen) - set(known)):
        sys.exit(f"There is no suite called {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    if not all(name.startswith("gpu") for name in chosen):  # An accelerator would be the default device.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in chosen:
        print(f"\n== {name} ==", flush=True)
        importlib.import_module(f"benchmarks.suites.{name}").run()


if __name__ == "__main__":
    main()
