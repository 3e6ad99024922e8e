"""What a handle is: a strided view of a cell."""

import math
from collections.abc import Sequence
from typing import Self

import torch

from headrace._native import engine, engine_dtype
from headrace.origins import Origin, Viewed
from headrace.streaming.callers import calling_module
from headrace.streaming.cells import Cell, new_id


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a view shows each value of its span once, in any order of dimensions."""
    is_full = span_of(sizes, strides) == math.prod(sizes)
    return is_full and not engine.may_repeat_values(engine.View(sizes, strides, 0))


def _strides_of(sizes: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in sizes[dim + 1 :]) for dim in range(len(sizes))]


class CellView(torch.Tensor):
    """A tensor with a shape, strides and a dtype, and no data. `Handle` adds the behaviour."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _id: torch.Tensor
    _cell: Cell
    # The tensor's own metadata again: asking PyTorch for it goes through __torch_function__.
    _sizes: tuple[int, ...]
    _strides: tuple[int, ...]
    _offset: int
    _dtype: torch.dtype

    @classmethod
    def make(
        cls,
        id_tensor: torch.Tensor,
        cell: Cell,
        sizes: Sequence[int],
        strides: Sequence[int],
        offset: int,
        dtype: torch.dtype,
    ) -> Self:
        # An inference tensor could not be a view of a parameter.
        with torch.inference_mode(False):
            view: Self = torch.Tensor._make_wrapper_subclass(
                cls, sizes, strides=strides, storage_offset=offset, dtype=dtype, device=cell.device
            )
        # Native code that asks for the address then gets an error, where it would get a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(view)
        view.__dict__.update(
            _id=id_tensor, _cell=cell, _sizes=tuple(sizes), _strides=tuple(strides), _offset=offset, _dtype=dtype
        )
        return view

    @classmethod
    def of_cell(cls, cell: Cell, dtype: torch.dtype) -> Self:
        return cls.make(new_id(cell), cell, cell.shape, _strides_of(cell.shape), 0, dtype)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        """A recurrent layer asks so that it can move its weights into one block for cuDNN. It is told no."""
        if not torch.compiler.is_compiling() and calling_module() == "torch.nn.modules.rnn":
            return False
        return super().is_cuda

    def _viewed(self, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Self:
        view = self.make(self._id, self._cell, sizes, strides, offset, self._dtype)
        if not self._cell.is_traced:  # PyTorch's own kernels tell a view from a copy by its storage.
            torch._functionalize_unsafe_set(view, self)
        return view

    def _forked(self, dtype: torch.dtype) -> Self:
        if self._cell.is_traced:  # Nothing is edited inside a graph.
            return self.make(self._id, self._cell, self._sizes, self._strides, self._offset, dtype)
        cell = self._cell.fork()
        return self.make(new_id(cell), cell, self._sizes, self._strides, self._offset, dtype)

    def _adopting(self, values: torch.Tensor) -> Self:
        """A handle to a copy of `values`, in the same store and under the same name."""
        order = list(range(values.dim()))
        if values.dim() >= 4 and not values.is_contiguous():  # Such as `channels_last`: they rest as they lie.
            order.sort(key=lambda dim: -values.stride()[dim])
        cell = self._cell.successor(values.permute(order))
        strides = [_strides_of(cell.shape)[order.index(dim)] for dim in range(values.dim())]
        return self.make(new_id(cell), cell, values.shape, strides, 0, values.dtype)

    def _on_meta(self) -> torch.Tensor:
        """The same view of a meta tensor. Use it outside the tracer's modes: it is no part of a graph."""
        base = torch.empty(self._cell.shape.numel(), dtype=self._dtype, device="meta")
        return base.as_strided(self._sizes, self._strides, self._offset)

    def _is_whole(self) -> bool:
        in_order = all(
            n == 1 or a == b for n, a, b in zip(self._sizes, self._strides, _strides_of(self._sizes), strict=True)
        )
        return self._sizes == self._cell.shape and self._offset == 0 and in_order

    def _covers_cell(self) -> bool:
        """Whether it shows each value once, in any order of dimensions."""
        return is_dense(self._sizes, self._strides) and math.prod(self._sizes) == self._cell.shape.numel()

    def _holds_exactly(self) -> bool:
        """Whether the dtype that it shows loses nothing of what is stored."""
        if self._cell.is_traced:
            return self._dtype.itemsize >= 4
        return engine.holds_exactly(engine_dtype(self._dtype), self._cell.layout.format)

    def _values(self) -> torch.Tensor:
        """An ordinary tensor with the same values and strides. It is the caller's, and outside the budget."""
        flat = self._cell.read(self._offset, span_of(self._sizes, self._strides), self._dtype)
        return flat.as_strided(self._sizes, self._strides)


def origin_of(tensor: torch.Tensor) -> Origin:
    """The values that a tensor has now."""
    if not isinstance(tensor, CellView):
        return Origin.of_tensor(tensor)
    if tensor._is_whole():
        return tensor._cell.origin()
    origin = Origin.computed(tensor.shape, tensor.dtype, tensor._values)
    if tensor._covers_cell() and tensor._cell.record is not None and not tensor._cell.layout.format.is_plain:
        origin.viewed = Viewed(tensor._cell.origin(), tensor._strides)
    return origin
