"""Quantized checkpoints on an accelerator. test_quantized_doors.py runs this on stand-in devices."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import headrace
from headrace.compat.accelerate import load_checkpoint_and_dispatch
from support.accelerator import DEVICE, needs_accelerator
from support.generating import assert_generates_as, clocks, random_prompts
from support.models import assert_agrees, mlp, own_functions_called
from support.quantized_checkpoints import tiny_model, write_module
from support.quantized_models import IDS, checkpoint

pytestmark = needs_accelerator


@pytest.mark.parametrize("name", ["llama fp8-block", "mixtral gptq-act-order", "gpt_oss mxfp4"])
def test_a_quantized_model_crosses_packed(name, tmp_path):
    plain = checkpoint(name, tmp_path)
    assert headrace.load(tmp_path, device=DEVICE).dtype == torch.bfloat16
    model = headrace.load(tmp_path, device=DEVICE, dtype="float32", budget="1MB", host_budget="1MB")
    with torch.no_grad():
        assert_agrees(model(IDS.to(DEVICE)).logits.cpu(), plain(IDS).logits, 2e-4)
    assert headrace.stats(model).bytes_written == 0
    roomy = headrace.load(tmp_path, device=DEVICE, dtype="float32", budget="12MB")
    assert 0 < headrace.stats(roomy).bytes_copied < 1.2 * (tmp_path / "model.safetensors").stat().st_size
    with torch.no_grad():
        assert_agrees(roomy(IDS.to(DEVICE)).logits.cpu(), plain(IDS).logits, 2e-4)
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


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_a_model_is_quantized_for_the_device_and_takes_gradients_and_edits(storage):
    def run(device):
        model = headrace.stream(mlp(256, 3), budget="300KB", storage_dtype=storage, device=device, exact=True)
        with torch.no_grad():
            model[0][0].weight[100:110] *= 2
        x = torch.linspace(-1, 1, 512).view(2, 256).to(device).requires_grad_()
        (y := model(x)).square().sum().backward()
        return torch.cat([y.detach(), x.grad]).cpu()

    assert_agrees(run(DEVICE), run("cpu"), 2e-3)


def test_a_quantized_model_that_fits_widened_is_decoded_once():
    model, x = headrace.stream(mlp(256, 3), budget="20MB", storage_dtype="int4"), torch.ones(1, 256).to(DEVICE)
    with torch.no_grad():
        assert "start_steps" not in own_functions_called(lambda: model(x))[1]


def test_a_model_is_its_own_draft_in_4_bits_and_that_stays_there(tmp_path):
    (plain := tiny_model(width=256, hidden=512, layers=3)).save_pretrained(tmp_path)

    def copied(draft):
        model = headrace.load(tmp_path, budget="2500KB")
        for _ in range(2):
            before = headrace.stats(model).bytes_copied
            with clocks():
                assert_generates_as(plain, model, random_prompts(4), 16, tolerance=2e-3, draft=draft)
        return headrace.stats(model).bytes_copied - before

    assert copied("self") < 0.8 * copied(None)


@pytest.mark.parametrize("layout", ["awq-g128", "gptq-g128", "fp8-block"])
def test_the_budget_that_an_error_names_has_room_for_decoding(layout, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(2048, 256))

    def flipped(budget):
        with headrace.init_empty_weights():
            model = build()
        return headrace.stream(model, tmp_path, budget=budget, dtype="float32")[0].weight.flip((0, 1)).cpu()

    plain = write_module(build(), layout, tmp_path)
    with torch.no_grad():
        with pytest.raises(headrace.BudgetError) as refusal:
            flipped("1MB")
        assert_agrees(flipped(int(re.search(r"\((\d+) bytes", str(refusal.value))[1])), plain[0].weight.flip((0, 1)))


@pytest.mark.parametrize(
    ("layout", "host_budget"), [("gptq-int8", 100_000), ("gptq-int8", 200_000), ("awq-g128", 80_000)]
)
def test_copies_in_flight_give_way_to_a_panel_that_fills_most_of_the_host(layout, host_budget, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(512, 256), nn.Linear(256, 512))

    plain, x = write_module(build(), layout, tmp_path), torch.randn(2, 512)
    with headrace.init_empty_weights():
        model = build()
    model = headrace.stream(model, tmp_path, dtype="float32", budget="2MB", host_budget=host_budget)
    with torch.no_grad():
        for layer in (0, 1, 0):
            assert_agrees(model(x.to(DEVICE)).cpu(), plain(x), 2e-3)
            for each in (model, plain):
                each[layer].weight.mul_(2)
