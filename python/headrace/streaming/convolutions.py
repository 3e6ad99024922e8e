"""Convolutions with a large weight, a block of its channels at a time.

Each function returns None for arguments that it does not take.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from headrace._native import engine
from headrace.streaming import fused
from headrace.streaming.leases import LeasedCall
from headrace.streaming.tiles import is_strided, part_of, snapshot, tile_values, values_of
from headrace.streaming.views import CellView

aten = torch.ops.aten

Tensor = torch.Tensor


class _Block(NamedTuple):
    box: list[tuple[int, int]]  # Of the weight.
    inputs: slice  # Of the channels.
    outputs: slice
    groups: int


def _tile_values(x: Tensor, weight: Tensor) -> int | None:
    return tile_values([weight]) if is_strided(x) else None


def _blocks(x: Tensor, weight: Tensor, transposed: bool, groups: int, most_values: int) -> list[_Block]:
    found = engine.convolution_blocks(x.shape, weight.shape, transposed, groups, most_values)
    return [_Block(each.weight, slice(*each.inputs), slice(*each.outputs), each.groups) for each in found]


class _Sum:
    """Parts of a tensor's channels, added in at least 32 bits where several blocks give the same ones."""

    def __init__(self, channels: int) -> None:
        self._channels, self._filled = channels, 0
        self._total: Tensor | None = None

    def add(self, channels: slice, part: Tensor) -> None:
        if self._total is None:
            is_last = part.dim() == 4 and not part.is_contiguous()
            layout = torch.channels_last if is_last else torch.contiguous_format
            shape = (part.shape[0], self._channels, *part.shape[2:])
            self._total = torch.empty(shape, dtype=part.dtype, device=part.device, memory_format=layout)
        if channels.start >= self._filled:  # Blocks come in order, so no other has given these.
            self._total[:, channels], self._filled = part, channels.stop
            return
        self._total = self._total.to(torch.promote_types(part.dtype, torch.float32))
        self._total[:, channels] += part

    def result(self) -> Tensor:
        assert self._total is not None
        return self._total


def _as_a_product(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[Any]) -> Tensor | None:
    """For so few positions that copying and reordering the weight would take longer than the arithmetic does."""
    stride, padding, dilation = geometry[:3]
    if not isinstance(weight, CellView) or weight._cell.on_host is None or not weight._is_whole():
        return None
    sides = engine.output_sides_for_product(x.shape, weight.shape, stride, padding, dilation)
    if sides is None or type(x) is not Tensor or not x.is_contiguous():
        return None
    stride, padding, dilation = (each * 2 if len(each) == 1 else each for each in (stride, padding, dilation))
    patches = torch.nn.functional.unfold(x, weight.shape[2:], dilation, padding, stride).mT.contiguous()
    length = patches.shape[2]
    y = fused.multiply(patches, weight._viewed((weight.shape[0], length), (length, 1), 0), bias, transposed=True)
    return None if y is None else aten._unsafe_view(y.mT.contiguous(), (len(x), -1, *sides))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    *geometry, groups = options
    transposed, func = geometry[3], aten.convolution.default
    if (most_values := _tile_values(x, weight)) is None:
        return None
    if groups == 1 and not transposed and (y := _as_a_product(x, weight, bias, geometry)) is not None:
        return y
    if not (blocks := _blocks(x, weight, transposed, groups, most_values)):
        # PyTorch needs no values to refuse shapes that do not fit, or for an empty batch.
        hollow = weight.new_zeros(()).expand(weight.shape)
        return func(values_of(x), hollow, None if bias is None else values_of(bias), *options)  # type: ignore[no-any-return]
    channels = blocks[-1].outputs.stop
    if bias is not None and (bias.shape, bias.dtype) != ((channels,), x.dtype):
        return None
    x, weight, total = values_of(x), snapshot(weight), _Sum(channels)
    for block in blocks:
        arguments = (x[:, block.inputs], part_of(weight, block.box), None, *geometry, block.groups)
        total.add(block.outputs, LeasedCall(func, arguments, {}).run())
    y = total.result()
    return (y if bias is None else y.add_(values_of(bias).view(-1, *[1] * (y.dim() - 2)))).to(x.dtype)


def _backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Sequence[int] | None, *options: Any) -> Any:
    *geometry, groups, (for_x, for_weight, for_bias) = options
    most_values = _tile_values(x, weight)
    if most_values is None or not (blocks := _blocks(x, weight, geometry[3], groups, most_values)):
        return None
    func, mask = aten.convolution_backward.default, [for_x, for_weight, False]
    gradient, x, weight, of_x = values_of(gradient), values_of(x), snapshot(weight), _Sum(x.shape[1])
    of_weight = x.new_empty(weight.shape) if for_weight else None
    for block in blocks if for_x or for_weight else ():
        operands = (gradient[:, block.outputs], x[:, block.inputs], part_of(weight, block.box))
        parts = LeasedCall(func, (*operands, None, *geometry, block.groups, mask), {}).run()
        if for_x:
            of_x.add(block.inputs, parts[0])
        if of_weight is not None:
            part_of(of_weight, block.box).copy_(parts[1])
    of_bias = gradient.sum([0, *range(2, gradient.dim())]) if for_bias else None
    return of_x.result().to(x.dtype) if for_x else None, of_weight, of_bias


CONVOLUTIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _backward,
}
