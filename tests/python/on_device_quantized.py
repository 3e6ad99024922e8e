"""Quantized checkpoints on an accelerator. test_quantized_doors.py runs this on stand-in devices."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import headrace
from headrace.compat.accelerate import load_checkpoint_and_dispatch
from support.accelerator import DEVICE, needs_accelerator
from support.models import assert_agrees
from support.quantized_checkpoints import write_module
from support.quantized_models import IDS, checkpoint

pytestmark = needs_accelerator


@pytest.mark.parametrize("name", ["llama fp8-block", "mixtral gptq-act-order"])
def test_the_host_decodes_what_it_sends(name, tmp_path):
    plain = checkpoint(name, tmp_path)
    assert headrace.load(tmp_path, device=DEVICE).dtype == torch.bfloat16
    model = headrace.load(tmp_path, device=DEVICE, dtype="float32", budget="1MB", host_budget="1MB")
    with torch.no_grad():
        assert_agrees(model(IDS.to(DEVICE)).logits.cpu(), plain(IDS).logits, 2e-4)
    assert headrace.stats(model).bytes_written == 0
    model.save_pretrained(tmp_path / "saved")
    saved, source = (load_file(folder / "model.safetensors") for folder in (tmp_path / "saved", tmp_path))
    assert {name: x.dtype for name, x in saved.items()} == {name: x.dtype for name, x in source.items()}


@pytest.mark.parametrize("layout", ["fp8-block", "gptq-act-order"])
def test_offloaded_layers_are_sent_from_the_checkpoint(layout, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 64))

    plain, x = write_module(build(), layout, tmp_path), torch.randn(3, 128)
    with headrace.init_empty_weights():
        model = build()
    load_checkpoint_and_dispatch(model, tmp_path, {"0": 0, "1": "disk"})
    for _ in range(2):
        assert_agrees(model(x.to(DEVICE)).cpu(), plain(x))
