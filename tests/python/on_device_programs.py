"""Programs that move, offload and train their models themselves. test_devices.py runs this on stand-in devices."""

import copy

import diffusers
import pytest
import torch
import transformers
from torch import nn

import headrace
from headrace.streaming.handle import Handle
from support.accelerator import DEVICE, needs_accelerator
from support.models import assert_agrees, mlp, tokens, transformers_model
from support.pipelines import image_of, stable_diffusion

pytestmark = needs_accelerator
X = torch.linspace(-1, 1, 768).view(3, 256)


@pytest.mark.parametrize("storage", [None, "int8"])
def test_a_model_moves_there_and_back_and_stays_streamed(storage):
    model = headrace.stream(mlp(256, 2), budget="200KB", device="cpu", storage_dtype=storage, exact=True)
    weight, expected = model[0][0].weight, model(X)
    assert_agrees(model.to(DEVICE)(X.to(DEVICE)).cpu(), expected)
    assert (model[0][0].weight is weight, weight.device, type(weight)) == (True, DEVICE, Handle)
    assert 0 < headrace.stats(model).peak_bytes <= headrace.stats(model).budget_bytes == 200_000
    assert type(weight.cpu()) is torch.Tensor
    assert_agrees(model.to("cpu", torch.float64)(X.double()).float(), expected)
    assert headrace.stats(model).host_budget_bytes == 0


def test_from_pretrained_is_on_the_cpu_unless_it_has_a_device_map(tmp_path):
    plain, _ = transformers_model("llama", 1)
    plain.save_pretrained(tmp_path)
    with headrace.enable("200KB"):
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).device.type == "cpu"
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    assert_agrees(model(tokens().to(DEVICE)).logits.cpu(), plain(tokens()).logits)
    stats = headrace.stats(headrace.load(tmp_path, device_map="auto", max_memory={0: "150KB", "cpu": "100KB"}))
    assert (stats.budget_bytes, stats.host_budget_bytes) == (150_000, 100_000)
    assert headrace.load(tmp_path, device_map="auto", max_memory={"cpu": "100KB"}).device.type == "cpu"


def test_adamw_keeps_its_state_off_the_device():
    plain = mlp(256, 2)
    ours = headrace.stream(copy.deepcopy(plain), budget="300KB", host_budget="400KB", dtype="float32")
    for model, device in ((ours, DEVICE), (plain, "cpu")):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        for step in range(4):
            model(X.to(device)).square().sum().backward()
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        assert isinstance(optimizer.state[model[0][0].weight]["exp_avg"], Handle) == (model is ours)
    assert_agrees(ours(X.to(DEVICE)).cpu(), plain(X))


WAYS = {
    "to": lambda pipeline, _: pipeline.to(DEVICE),
    "model": lambda pipeline, _: pipeline.enable_model_cpu_offload(device=DEVICE),
    "sequential": lambda pipeline, _: pipeline.enable_sequential_cpu_offload(device=DEVICE),
    "leaves": lambda pipeline, _: pipeline.enable_group_offload(DEVICE, offload_type="leaf_level"),
    "blocks": lambda pipeline, _: pipeline.enable_group_offload(DEVICE, num_blocks_per_group=1),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("pipeline"), stable_diffusion()
    plain.save_pretrained(folder)
    return folder, image_of(plain)


@pytest.mark.parametrize("way", WAYS)
def test_a_pipeline_goes_to_the_device_by_diffusers_own_calls(way, saved, tmp_path):
    with headrace.enable("2MB"):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(saved[0])
    WAYS[way](pipeline, tmp_path)
    assert_agrees(image_of(pipeline), saved[1], 1e-3)
    assert all(isinstance(each, Handle) for each in pipeline.unet.parameters())
    assert pipeline._execution_device == DEVICE
    assert headrace.stats(pipeline).bytes_written == 0


def test_load_puts_a_pipeline_there_on_one_budget(saved):
    pipeline = headrace.load(saved[0], budget="2MB")
    assert_agrees(image_of(pipeline), saved[1], 1e-3)
    assert (pipeline.device, headrace.stats(pipeline).budget_bytes) == (DEVICE, 2_000_000)
