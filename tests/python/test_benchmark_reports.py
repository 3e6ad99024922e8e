"""How the benchmarks report repeated runs."""

import runpy
from pathlib import Path

import pytest

merged_report = runpy.run_path(Path(__file__).parents[2] / "benchmarks/spread.py")["merged_report"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["9.50x Q4_K", "12.25x Q4_K", "10.00x Q4_K"], "10.00[9.50..12.25]x Q4_K"),
        (["(>= 10x: MISSED)", "(>= 10x: met)", "(>= 10x: met)"], "(>= 10x: met in 2 of 3)"),
        (["1.0e-05", "9.0e-06", "2.0e-05"], "1.0e-05[9.0e-06..2.0e-05]"),
        (["-5 MB", "-9 MB", "1 MB"], "-5[-9..1] MB"),
    ],
)
def test_what_differs_between_runs_becomes_a_median_and_a_range(texts, expected):
    assert merged_report([[("1.1B", text)] for text in texts]) == [("1.1B", expected)]
