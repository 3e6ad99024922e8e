"""Sharded training on accelerators. The cases themselves are in device_ranks.py."""

import os
from pathlib import Path

import pytest
import torch

from support.models import run_program

SCRIPT = Path(__file__).with_name("device_ranks.py")
CASES = [
    "resuming_optimizers_that_count_on_the_device",
    "the_engines_adam_is_fused",
    "offloaded_values_cross_in_pinned_memory",
    "gradients_that_exceed_the_staging_memory",
    "gradients_on_their_way_are_read_and_discarded",
    "offloaded_parameters_keep_to_the_live_limit",
]


def check(kind, ranks, folder, cases):
    environment = os.environ | {"HEADRACE_TEST_DEVICE": kind}
    done = run_program("launch", "--num-processes", ranks, "--timeout", 120, SCRIPT, folder, *cases, env=environment)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-6000:]
    assert done.stdout.count("passed") == ranks * len(cases)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_on_stand_in_devices(ranks, tmp_path):
    check("toy", ranks, tmp_path, CASES)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_on_real_devices(ranks, tmp_path):
    if torch.accelerator.device_count() < ranks:
        pytest.skip(f"this machine does not have {ranks} accelerators")
    check("real", ranks, tmp_path, CASES)
