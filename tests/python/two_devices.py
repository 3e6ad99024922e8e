"""Run in a process of its own by test_compat_big_models.py."""

import copy

import pytest
import torch
from torch import nn

from headrace.compat import accelerate
from headrace.compat.accelerate import hooks
from headrace.compat.accelerate.utils import align_module_device, compute_module_sizes
from headrace.compat.accelerate.utils.planning import device_of
from support import devices
from support.denoiser import Denoiser
from support.models import assert_agrees, mlp

X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
CPU, FIRST, SECOND = torch.device("cpu"), torch.device("toy:0"), torch.device("toy:1")


def places(model):
    return [block[0].weight.device for block in model]


def test_hooks_make_a_model_parallel():
    model = mlp(depth=2)
    for index, block in enumerate(model):
        hooks.add_hook_to_module(block[0], hooks.AlignDevicesHook(execution_device=index))
    assert places(model) == [FIRST, SECOND]
    assert model(X).device == SECOND
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook(io_same_device=True))
    assert model(X.to(0)).device == FIRST
    assert_agrees(model(X), mlp(depth=2)(X))


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloaded_statistics_follow_the_plain_models(offload_buffers):
    plain = mlp().append(nn.BatchNorm1d(128))
    model = accelerate.cpu_offload(copy.deepcopy(plain), 1, offload_buffers)
    assert model[4].running_mean.device.type == ("meta" if offload_buffers else "toy")
    for training in (True, False):
        assert_agrees(model.train(training)(X), plain.train(training)(X))
    hooks.remove_hook_from_submodules(model)
    assert model[0][0].weight.device == CPU
    assert_agrees(model[4].running_mean.cpu(), plain[4].running_mean)


def test_a_chain_keeps_one_model_on_the_device():
    first, hook = accelerate.cpu_offload_with_hook(mlp(depth=1))
    second, last_hook = accelerate.cpu_offload_with_hook(mlp(depth=1), 0, hook)
    assert places(first) + places(second) == [CPU, CPU]
    assert first(X).device == FIRST
    assert_agrees(second(X).cpu(), mlp(depth=1)(X))
    assert places(first) + places(second) == [CPU, FIRST]
    last_hook.offload()
    assert places(second) == [CPU]


def test_every_tier_at_once(tmp_path):
    model = accelerate.dispatch_model(mlp(), {"0": 0, "1": "cpu", "2": 1, "3": "disk"}, offload_dir=tmp_path)
    assert [device.type for device in places(model)] == ["toy", "meta", "toy", "meta"]
    assert_agrees(model(X), mlp()(X))
    with align_module_device(model[3][0], "cpu"), align_module_device(model[2][0], "cpu"):
        assert places(model)[2:] == [CPU, CPU]
    assert places(model)[2] == SECOND


def test_a_tied_weight_is_copied_once_while_two_modules_hold_it():
    outer = nn.Linear(128, 128, bias=False)
    outer.inner = nn.Linear(128, 128, bias=False)
    outer.inner.weight = outer.weight
    expected = X @ outer.weight.T @ outer.weight.T
    outer.forward = lambda x: outer.inner(x @ outer.weight.T)
    accelerate.cpu_offload(outer, 0)
    devices.copies_to_devices.clear()
    assert_agrees(outer(X), expected)
    assert sum(shape.numel() for shape in devices.copies_to_devices) == 4 * 128 * 128 + X.numel()


@pytest.mark.parametrize("share", [0.5, 0.7])
def test_from_pretrained_splits_a_model_over_two_devices(share, tmp_path):
    plain = Denoiser(128)
    plain.save_pretrained(tmp_path)
    size = compute_module_sizes(plain)[""]
    model = Denoiser.from_pretrained(tmp_path, device_map="auto", max_memory={0: int(share * size), 1: 2 * size})
    assert set(model.hf_device_map.values()) == {0, 1}
    assert all(p.device == torch.device(device_of(name, model.hf_device_map)) for name, p in model.named_parameters())
    assert_agrees(model(X).sample, plain(X).sample)
