"""Products with many rows, which go to PyTorch's BLAS where that is faster than the engine's kernels."""

import copy
import functools

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import headrace
from support.models import own_functions_called

HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def error(values, reference):
    return float((values.double() - reference).norm() / reference.norm())


def output_and_gradient(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    y.backward(torch.ones_like(y))
    return y.detach(), x.grad


@pytest.mark.parametrize("build", [functools.partial(nn.Linear, 600, 1500), functools.partial(Conv1D, 600, 1500)])
@pytest.mark.parametrize("budget", ["1MB", "20MB", "200MB"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_bfloat16_is_about_as_accurate_as_plain_pytorch_in_both_passes(build, budget, stored):
    plain = build().bfloat16().requires_grad_(False)
    plain.bias.normal_()
    x = torch.randn(2, 150, 600 if isinstance(plain, nn.Linear) else 1500).bfloat16()
    ours = headrace.stream(copy.deepcopy(plain).to(stored), budget=budget, dtype="bfloat16")
    results = (
        output_and_gradient(*each) for each in ((ours, x), (plain, x), (copy.deepcopy(plain).double(), x.double()))
    )
    for mine, theirs, exact in zip(*results, strict=True):
        assert error(mine, exact) < 2 * error(theirs, exact)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="the processor has no AVX-512 bf16")
def test_only_long_products_go_to_the_blas_and_only_while_onednn_is_on(monkeypatch):
    layer = headrace.stream(nn.Linear(1024, 1024).bfloat16(), budget="200MB", dtype="bfloat16")

    def uses_blas(rows):
        with torch.no_grad():
            return "write_bfloat16" in own_functions_called(lambda: layer(torch.ones(rows, 1024).bfloat16()))[1]

    assert uses_blas(64)
    assert not uses_blas(4)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not uses_blas(64)
