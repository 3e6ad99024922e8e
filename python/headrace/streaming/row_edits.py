"""Edits of rows that are chosen by their numbers, as of a few tokens' embeddings. The weight need not fit.

The operator runs on a copy of those rows alone, which is then written back.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from headrace._native import engine
from headrace.streaming.cells import with_edit_lock
from headrace.streaming.leases import call_with, handles_in
from headrace.streaming.tiles import is_strided, tensors_in, tile_values, values_of
from headrace.streaming.views import CellView

aten = torch.ops.aten

_NUMBERS = (torch.int32, torch.int64)


def _edit_rows(
    func: Any, table: Any, numbers: Any, wraps: bool, arguments: Callable[[Any], tuple[Any, ...]], **options: Any
) -> Any:
    """`arguments` gives those that follow the table, for other numbers. Negative numbers count from the end if `wraps`.

    None leaves the call to PyTorch, and so do all the cases in which that has an error to raise.
    """
    tile = tile_values([table])
    if tile is None or table._cell.source or not table._is_whole():
        return None
    operands = list(tensors_in(arguments(numbers)))
    if not all(map(is_strided, operands)) or any(each._cell is table._cell for each in handles_in(operands)):
        return None
    if numbers.dtype not in _NUMBERS:
        return None
    largest = max((each.numel() for each in operands if not isinstance(each, CellView)), default=0)
    chosen = engine.choose_rows(table._sizes, values_of(numbers).flatten().tolist(), wraps, tile, largest)
    if chosen is None:
        return None
    rows = torch.tensor(chosen.rows, device="cpu")
    places = torch.tensor(chosen.places, dtype=numbers.dtype, device=numbers.device).view(numbers.shape)

    def edit() -> None:
        version, values = table._cell.native.version, table._cell.gather(rows, table._dtype)
        call_with(func, (values, *arguments(places)), options, values_of)
        table._cell.write_entries(rows, values, version)

    with_edit_lock([table._cell], edit)
    return table


def _along_rows(func: Any, wraps: bool, table: Any, dim: int, index: torch.Tensor, values: Any, **options: Any) -> Any:
    if dim not in (0, -table.dim()):
        return None
    return _edit_rows(func, table, index, wraps, lambda numbers: (dim, numbers, values), **options)


def _index_put(table: Any, indices: list[Any], *rest: Any) -> Any:
    if not isinstance(table, CellView) or table._cell.is_traced or not indices or (first := indices[0]) is None:
        return None
    if first.dtype is torch.bool and first.dim() == 1 and first.shape == table.shape[:1]:
        first = values_of(first).nonzero()[:, 0]
    return _edit_rows(aten.index_put_.default, table, first, True, lambda numbers: ([numbers, *indices[1:]], *rest))


def _renorm(table: Any, indices: torch.Tensor, *rest: Any) -> Any:
    return _edit_rows(aten.embedding_renorm_.default, table, indices, False, lambda numbers: (numbers, *rest))


ROW_EDITS: dict[Any, Callable[..., Any]] = {
    aten.index_put_.default: _index_put,
    aten.embedding_renorm_.default: _renorm,
    **{f: functools.partial(_along_rows, f, True) for f in (aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor)},
    **{f: functools.partial(_along_rows, f, False) for f in (aten.index_add_.default, aten.index_copy_.default)},
}
