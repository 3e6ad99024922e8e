"""Operations that run on a weight's stored bytes. Each returns None for arguments that it does not take."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace._native import engine
from headrace.streaming import blas
from headrace.streaming.cells import ACTIVATION_DTYPES
from headrace.streaming.device_experts import multiply_experts
from headrace.streaming.tiles import snapshot
from headrace.streaming.views import CellView

aten = torch.ops.aten

kernels = engine.HandleKernels(torch, CellView, blas)


def is_ordinary(tensor: torch.Tensor, weight: CellView) -> bool:
    is_beside = tensor.device == weight._cell.device
    return is_beside and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_neg()


def multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, transposed: bool = False) -> Any:
    """x @ weight + bias, or with the weight's transpose."""
    if (product := kernels.multiply(x, weight, bias, transposed)) is not None:
        return product
    if not isinstance(weight, CellView) or isinstance(x, CellView) or len(weight._sizes) != 2:
        return None
    sizes, strides = (weight._sizes[::-1], weight._strides[::-1]) if transposed else (weight._sizes, weight._strides)
    dtype = weight._dtype
    if dtype not in ACTIVATION_DTYPES or x.dtype != dtype or not is_ordinary(x, weight):
        return None
    if x.shape[-1:] != sizes[:1]:
        return None
    if bias is not None and (bias.shape != sizes[1:] or bias.dtype != dtype or not is_ordinary(bias, weight)):
        return None
    if not weight._cell.is_traced and x.numel() == 0:
        return x.new_empty((*x.shape[:-1], sizes[1])) if sizes[0] else None
    return weight._cell.multiply(sizes, strides, weight._offset, x, bias)


def _entry(stack: CellView, index: int) -> CellView:
    return stack._viewed(stack._sizes[1:], stack._strides[1:], stack._offset + index * stack._strides[0])


def _each(inputs: Sequence[torch.Tensor], stack: CellView) -> list[torch.Tensor] | None:
    """Each input times its own entry of the stack. An entry with no rows to multiply is not read."""
    products, stack = [], snapshot(stack)
    for index, x in enumerate(inputs):
        product = multiply(x, _entry(stack, index)) if x.shape[0] else x.new_empty((0, stack._sizes[2]))
        if product is None:
            return None
        products.append(product)
    return products


def bmm(a: torch.Tensor, b: torch.Tensor) -> Any:
    if not isinstance(b, CellView) or a.dim() != 3 or len(b._sizes) != 3 or not a.shape[0] == b._sizes[0] > 0:
        return None
    if b._strides[0] == 0:  # `linear` expands its weight when the input is not contiguous.
        return multiply(a, _entry(b, 0))
    products = _each([a[index] for index in range(b._sizes[0])], b)
    return None if products is None else torch.stack(products)


def grouped_mm(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if not isinstance(b, CellView) or offs is None or bias is not None or out_dtype not in (None, a.dtype):
        return None
    if a.dim() != 2 or len(b._sizes) != 3 or offs.shape != b._sizes[:1]:
        return None
    if b._cell.is_traced:
        return b._cell.multiply_groups(b, a, offs)  # type: ignore[attr-defined]
    if (product := kernels.multiply_groups(a, b, offs)) is not None:
        return product
    ends = offs.cpu().tolist()
    if b._cell.pipeline and b._dtype in ACTIVATION_DTYPES and not isinstance(a, CellView):
        counts = [end - first for first, end in itertools.pairwise([0, *ends])]
        if min(counts, default=-1) >= 0 and ends[-1] <= len(a):
            return multiply_experts(a, b, enumerate(counts))
    *groups, unrouted = a.tensor_split(ends)
    products = _each(groups, b)
    return None if products is None else torch.cat([*products, a.new_zeros((unrouted.shape[0], b._sizes[2]))])


def _transposed(stack: CellView) -> CellView:
    (count, rows, columns), (step, down, across) = stack._sizes, stack._strides
    return stack._viewed((count, columns, rows), (step, across, down), stack._offset)


def rows(table: torch.Tensor, indices: torch.Tensor) -> Any:
    if not isinstance(table, CellView) or isinstance(indices, CellView) or not table._sizes:
        return None
    if not table._is_whole():
        # A stack may show the transposes of the matrices that it stores.
        stored = _transposed(table) if len(table._sizes) == 3 else table
        found = rows(stored, indices) if stored._is_whole() else None
        return None if found is None else found.mT
    if indices.dtype not in (torch.int32, torch.int64) or not (indices.is_cpu or is_ordinary(indices, table)):
        return None
    return table._cell.gather(indices, table._dtype)


def _embedding(table: torch.Tensor, indices: torch.Tensor, *_for_backward: Any) -> Any:
    return rows(table, indices) if table.dim() == 2 else None


def _index_select(table: torch.Tensor, dim: int, indices: torch.Tensor) -> Any:
    return rows(table, indices.view(-1)) if dim in (0, -table.dim()) and indices.dim() <= 1 else None


def _index(table: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    first = indices[0] if len(indices) == 1 else None
    if first is None or table.dim() == 0 or first.dtype not in (torch.int32, torch.int64):
        return None
    count = table.shape[0]
    return rows(table, torch.where((first < 0) & (first >= -count), first + count, first))


FUSED: dict[Any, Callable[..., Any]] = {
    aten._grouped_mm.default: grouped_mm,
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
}
