"""How the benchmarks report repeated runs."""

import runpy
from pathlib import Path

merged_report = runpy.run_path(Path(__file__).parents[2] / "benchmarks/spread.py")["merged_report"]


def test_numbers_that_differ_become_a_median_and_a_range():
    texts = ["9.50x (>= 10x: MISSED) Q4_K", "12.25x (>= 10x: met) Q4_K", "10.00x (>= 10x: met) Q4_K"]
    assert merged_report([[("1.1B", text)] for text in texts]) == [
        ("1.1B", "10.00[9.50-12.25]x (>= 10x: MISSED)|met)|met) Q4_K")
    ]
