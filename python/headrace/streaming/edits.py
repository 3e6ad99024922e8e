"""Edits that treat each value by itself. They run a panel at a time, on the host, so the weight need not fit."""

import functools
from typing import Any

import torch

from headrace.streaming.cells import Cell, CellView
from headrace.streaming.leases import handles_in

aten = torch.ops.aten

_UNTAGGED = {aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default, aten.masked_fill_.Scalar}


@functools.cache
def is_pointwise_edit(func: Any) -> bool:
    written = [argument.is_write for argument in func._schema.arguments]
    tagged = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    return (tagged or func in _UNTAGGED) and written[0] and not any(written[1:])


def _rows_of(operand: torch.Tensor, target: CellView, first: int, count: int) -> torch.Tensor:
    """The part of an operand that goes with these entries of the target's first dimension."""
    if operand.dim() == target.dim() and operand.shape[0] != 1:
        operand = operand[first : first + count]
    return (operand._values() if isinstance(operand, CellView) else operand).cpu()


def edit_in_panels(func: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    """Takes a run of whole entries of the weight's first dimension, where that numbers its rows."""
    if not isinstance(target, CellView) or type(target._cell) is not Cell or not target.is_contiguous():
        return None
    cell, entry = target._cell, target.shape[1:].numel()
    if target.numel() == 0 or target.dim() == 0 or entry != cell.row_length or target._offset % entry:
        return None
    operands = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    # What overlaps in part, or does not broadcast, is for PyTorch to refuse.
    views = [other for other in handles_in(operands) if other._cell is cell]
    if any((v._sizes, v._strides, v._offset) != (target._sizes, target._strides, target._offset) for v in views):
        return None
    for operand in operands:
        pairs = zip(reversed(operand.shape), reversed(target.shape), strict=False)
        if operand.dim() > target.dim() or any(size not in (1, wanted) for size, wanted in pairs):
            return None

    def edit(first: int, values: torch.Tensor) -> None:
        rows = values.view(-1, *target.shape[1:])

        def part(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return _rows_of(value, target, (first - target._offset) // entry, len(rows)) if is_tensor else value

        func(rows, *map(part, args), **{key: part(value) for key, value in kwargs.items()})

    cell.edit(target._offset, target._offset + target.numel(), target._dtype, edit)
    return target
