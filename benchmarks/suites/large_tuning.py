"""All of a 1.1B Llama, trained from the disk. It needs 18 GB there, and 21 GB of memory for plain PyTorch."""

from benchmarks.harness import target
from benchmarks.models import llama_folder
from benchmarks.suites.tuning import compare_full_steps


def run():
    ours, _, _ = compare_full_steps("AdamW step, 1.1B", llama_folder(), 3)
    target("  peak process memory", ours["peak"] / 1e9, at_most=3, unit=" GB")
