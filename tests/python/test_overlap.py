"""Transfers that go on behind compute, which the order of events shows. The cases are in overlapping_ranks.py."""

import os
from pathlib import Path

import pytest
import torch

from support.models import run_program

SCRIPT = Path(__file__).with_name("overlapping_ranks.py")
CASES = ["transfers_go_on_behind_both_passes", "buckets_are_capped_on_the_host_alone"]


def check(kind, folder, cases):
    environment = os.environ | {"HEADRACE_TEST_DEVICE": kind, "HEADRACE_SHARED_MEMORY": "0"}
    done = run_program("launch", "--num-processes", 2, "--timeout", 120, SCRIPT, folder, *cases, env=environment)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-6000:]
    assert done.stdout.count("passed") == 2 * len(cases)


@pytest.mark.parametrize("kind", ["", "toy"], ids=["host", "stand-in"])
def test_transfers_overlap(kind, tmp_path):
    check(kind, tmp_path, [*CASES, "a_rank_that_ends_with_transfers_on_their_way"])


@pytest.mark.gpu
def test_transfers_overlap_on_real_devices(tmp_path):
    if torch.accelerator.device_count() < 2:
        pytest.skip("this machine does not have 2 accelerators")
    check("real", tmp_path, CASES)
