"""Products with a stack of experts on a device. Only those that a router has chosen cross, and none is copied again."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from headrace._native import engine
from headrace.streaming.views import CellView, span_of


def multiply_experts(
    x: torch.Tensor, stack: CellView, counts: Iterable[tuple[int, int]], transposed: bool = False
) -> torch.Tensor | None:
    """`counts` pairs experts with how many of the next rows of `x` each is multiplied with. Other rows give zeros.

    None if the engine does not take the stack's view.
    """
    cell, order = stack._cell, -1 if transposed else 1
    sizes, strides, pipeline = stack._sizes[1:][::order], stack._strides[1:][::order], cell.pipeline
    if pipeline is None or x.dtype != stack._dtype or x.device != cell.device or x.shape[1] != sizes[0]:
        return None
    weight, span = cell.current_weight(), span_of(sizes, strides)
    routed = [(stack._offset + expert * stack._strides[0], count) for expert, count in counts if count]
    views = [engine.View(sizes, strides, first) for first, _ in routed]
    if not all(map(weight.can_multiply, views)):
        return None
    pipeline.store.choose_experts(weight, [(first, first + span) for first, _ in routed], torch.get_num_threads())
    lengths = [count for _, count in routed]
    lengths.append(len(x) - sum(lengths))
    y = x.new_empty((len(x), sizes[1]))
    *outputs, unrouted = y.split_with_sizes(lengths)
    for view, rows, out in zip(views, x.split_with_sizes(lengths), outputs, strict=False):
        pipeline.multiply(weight, view, rows, sizes[1], None, out)
    if lengths[-1]:
        unrouted.zero_()
    return y


class ChosenExperts:
    """`stack[ids]`, for a caller that passes it to `torch.bmm`. Any other use gets the gathered tensor.

    That would hold a copy of an expert for each token and each choice, outside the budget.
    """

    def __init__(self, stack: CellView, ids: torch.Tensor, is_watched: Callable[[tuple[Any, ...]], bool]) -> None:
        self._stack, self._ids, self._is_watched = stack, ids, is_watched
        self._gathered: torch.Tensor | None = None

    def _values(self) -> torch.Tensor:
        if self._gathered is None:
            self._gathered = torch.ops.aten.index.Tensor(self._stack, [self._ids])
        return self._gathered

    def __getattr__(self, name: str) -> Any:
        return getattr(self._values(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._values()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._values() @ other

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is torch.bmm and not kwargs and (product := cls._bmm(*args)) is not None:
            return product
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    @staticmethod
    def _bmm(a: Any, b: Any) -> torch.Tensor | None:
        """For one row or one column of inputs an entry."""
        is_first = isinstance(a, ChosenExperts)
        chosen, x, unit = (a, b, 2) if is_first else (b, a, 1)
        if not isinstance(x, torch.Tensor) or chosen._gathered is not None or chosen._is_watched((x,)):
            return None
        if isinstance(x, CellView) or x.dim() != 3 or x.shape[unit] != 1 or len(x) != len(chosen._ids):
            return None
        product = chosen._multiply(x.squeeze(unit), is_first)
        return None if product is None else product.unsqueeze(unit)

    def _multiply(self, x: torch.Tensor, transposed: bool) -> torch.Tensor | None:
        stack, ids = self._stack, self._ids.cpu().tolist()
        counts = collections.Counter(ids)
        if not all(0 <= expert < stack._sizes[0] for expert in counts):
            return None
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
            stack = stack if stack._dtype is x.dtype else stack._forked(x.dtype)
        if len(counts) == len(ids):
            return multiply_experts(x, stack, counts.items(), transposed)
        order = self._ids.argsort()
        y = multiply_experts(x[order], stack, sorted(counts.items()), transposed)
        return None if y is None else torch.empty_like(y).index_copy_(0, order, y)
