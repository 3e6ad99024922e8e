"""The gradient of a sharded embedding that is also the output layer.

Autograd would make a whole table for the look-up's few rows, and another for its sum with the output layer's gradient.
Here those rows are added to that gradient in place.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from headrace.streaming import fused
from headrace.streaming.views import CellView

_dense_gradient = torch.ops.aten.embedding_dense_backward.default


class Lookups:
    """The look-ups in one parameter."""

    def __init__(self) -> None:
        # While a pass collects them: the numbers of some rows, each once, and their gradient.
        self.collected: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def rows_of(self, table: CellView, indices: torch.Tensor, padding: int) -> torch.Tensor | None:
        """`padding` is the row that gets no gradient, or -1."""
        if indices.dtype not in (torch.int32, torch.int64) or not table._is_whole():
            return None
        return _Lookup.apply(table, indices, padding, self)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def collecting(self, parameter: Any) -> Iterator[None]:
        """For a pass that calls `added_to`. The program's own hooks must see whole gradients, so with any it is off."""
        self.collected = None if parameter._backward_hooks or parameter._post_accumulate_grad_hooks else []
        try:
            yield
        finally:
            self.collected = None

    @property
    def has_rows(self) -> bool:
        return bool(self.collected)

    def added_to(self, gradient: torch.Tensor | None, parameter: torch.Tensor) -> torch.Tensor | None:
        while self.collected:
            gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            gradient.index_add_(0, *self.collected.pop(0))
        return gradient


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: CellView, indices: torch.Tensor, padding: int, lookups: Lookups) -> Any:
        context.save_for_backward(indices)
        context.count, context.padding, context.lookups = table._sizes[0], padding, lookups
        return fused.rows(table, indices)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (indices,), collected = context.saved_tensors, context.lookups.collected
        if collected is None or torch.is_grad_enabled():
            return _dense_gradient(gradient, indices, context.count, context.padding, False), None, None, None
        rows, places = indices.unique(return_inverse=True)
        sums = _dense_gradient(gradient, places, len(rows), -1, False)
        collected.append((rows, sums.masked_fill_((rows == context.padding)[:, None], 0)))
        return None, None, None, None
