"""Convolutions whose weight is larger than the whole budget, against PyTorch's own."""

import copy

import pytest
import torch
from torch import nn

import headrace
from support.models import assert_agrees

LAYERS = {
    "plain": (lambda: nn.Conv2d(96, 80, 3, stride=2, padding=1), (2, 96, 7, 7)),
    "many positions": (lambda: nn.Conv2d(16, 460, 3, padding=1), (2, 16, 9, 8)),
    "without a batch": (lambda: nn.Conv2d(96, 80, 3, bias=False, padding="same", dilation=2), (96, 5, 5)),
    "one dimension": (lambda: nn.Conv1d(128, 150, 5, padding_mode="circular", padding=2), (2, 128, 9)),
    "three dimensions": (lambda: nn.Conv3d(48, 50, 3), (1, 48, 4, 4, 4)),
    "large groups": (lambda: nn.Conv2d(192, 90, 3, groups=2), (2, 192, 5, 5)),
    "small groups": (lambda: nn.Conv2d(1400, 1400, 7, groups=1400, padding=3), (1, 1400, 4, 4)),
    "rows beyond a tile": (lambda: nn.Conv2d(4000, 4, 3, groups=2), (1, 4000, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(90, 70, 4, stride=2, output_padding=1), (2, 90, 3, 3)),
    "transposed groups": (lambda: nn.ConvTranspose1d(15, 2700, 5, groups=3), (2, 15, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_both_passes(name):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    plain, x = build(), torch.randn(shape)
    ours = headrace.stream(copy.deepcopy(plain), budget="128KB")
    assert plain.weight.nbytes > 256_000
    results = []
    for layer in (ours, plain):
        y = layer(given := x.clone().requires_grad_())
        results.append([y, *torch.autograd.grad(y.square().sum(), [given, *layer.parameters()])])
    for actual, expected in zip(*results, strict=True):
        assert_agrees(actual, expected, 1e-5)
    with torch.inference_mode():
        assert_agrees(ours(x), plain(x), 1e-5)
    assert headrace.stats(ours).peak_bytes <= 128_000


def test_narrow_dtypes_are_summed_wide_and_the_layout_is_kept():
    torch.manual_seed(0)
    plain, x = nn.ConvTranspose2d(2000, 8, 3).bfloat16(), torch.randn(2, 2000, 3, 3).bfloat16()
    ours = headrace.stream(copy.deepcopy(plain), budget="128KB", dtype="bf16")
    y = ours(x.to(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_agrees(y, plain.float()(x.float()).bfloat16(), 0.005)


def test_a_wrong_number_of_channels_is_refused_as_pytorch_does():
    ours = headrace.stream(nn.Conv2d(96, 80, 3), budget="128KB")
    with pytest.raises(RuntimeError, match="to have 96 channels"):
        ours(torch.zeros(1, 97, 4, 4))
