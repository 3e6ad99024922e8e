"""Accelerators. Stand-in ones take over their process, so the cases are in on_device.py and on_ranks.py."""

import json
import os
from pathlib import Path

import pytest
import torch

import headrace
from support.models import mlp, run_program, run_tests

HERE = Path(__file__).parent


def test_streaming_to_stand_in_devices():
    assert "1 skipped" in run_tests("on_device.py", env=os.environ | {"HEADRACE_TEST_DEVICE": "toy"})


def test_operations_on_stand_in_devices():
    assert "2 skipped" in run_tests("on_device_operations.py", env=os.environ | {"HEADRACE_TEST_DEVICE": "toy"})


def test_decoding_on_stand_in_devices():
    report = run_tests("on_device_decoding.py", env=os.environ | {"HEADRACE_TEST_DEVICE": "toy"})
    assert report.count("SKIPPED") == report.count("only NVIDIA's devices have fused kernels") == 1


def test_unedited_programs_on_stand_in_devices():
    assert "skipped" not in run_tests("on_device_programs.py", env=os.environ | {"HEADRACE_TEST_DEVICE": "toy"})


def test_the_doctor_says_when_there_is_no_accelerator():
    text, data = (run_program("doctor", *flags) for flags in ([], ["--json"]))
    assert (text.returncode, data.returncode) == (0, 0)
    assert f"torch {torch.__version__}" in text.stdout
    assert "finds no accelerator" in text.stdout
    assert json.loads(data.stdout)["accelerators"] == []


def train_on(kind, ranks, folder):
    environment = os.environ | {"HEADRACE_TEST_DEVICE": kind}
    done = run_program("launch", "--num-processes", ranks, HERE / "on_ranks.py", folder, "on_device", env=environment)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("passed") == ranks


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_training_on_stand_in_devices(ranks, tmp_path):
    train_on("toy", ranks, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_training_on_real_devices(ranks, tmp_path):
    if torch.accelerator.device_count() < ranks:
        pytest.skip(f"this machine does not have {ranks} accelerators")
    train_on("real", ranks, tmp_path)


@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "no device 'cuda'"), ("meta", "no device"), ("gpu", "not a device")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pytest.raises(ValueError, match=message):
        headrace.stream(mlp(), device=device)
