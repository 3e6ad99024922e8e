"""Operations that need their weights whole: they run on leases, and what they write goes back to the store."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace.errors import ArgumentError
from headrace.streaming.cells import Cell, CellView, Range, span_of

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def handles_in(value: Any) -> Iterator[CellView]:
    """An operator's arguments nest only in lists."""
    if isinstance(value, CellView):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from handles_in(item)


def _replaced(value: Any, replacement: Callable[[CellView], Any]) -> Any:
    if isinstance(value, CellView):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, replacement) for item in value])
    return value


def call_with(func: Any, args: Arguments, kwargs: Keywords, replacement: Callable[[CellView], Any]) -> Any:
    return func(*_replaced(args, replacement), **{key: _replaced(value, replacement) for key, value in kwargs.items()})


@functools.cache
def _written_places(func: Any) -> list[tuple[int, str]]:
    return [(place, argument.name) for place, argument in enumerate(func._schema.arguments) if argument.is_write]


def written_handles(func: Any, args: Arguments, kwargs: Keywords) -> list[CellView]:
    written = [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_places(func)]
    return list(handles_in(written))


def _write_back(cell: Cell, first: int, values: torch.Tensor) -> None:
    def copy(at: int, part: torch.Tensor) -> None:
        part.copy_(values[at - first : at - first + len(part)])

    if len(values) == cell.shape.numel():
        cell.write(values.view(cell.shape))
    else:
        cell.edit(first, first + len(values), values.dtype, copy)


class LeasedCall:
    """One call of an operator, with leased memory in place of its handles."""

    def __init__(self, func: Any, args: Arguments, kwargs: Keywords) -> None:
        self._call = (func, args, kwargs)
        self._edited = {handle._cell for handle in written_handles(func, args, kwargs)}
        # Of each cell, one range that covers all its views.
        self._ranges: dict[Cell, tuple[int, int, torch.dtype]] = {}
        self._memory: dict[Cell, torch.Tensor] = {}
        self._edited_views: list[tuple[torch.Tensor, CellView]] = []
        for handle in handles_in((args, tuple(kwargs.values()))):
            cell, first = handle._cell, handle._offset
            end = first + span_of(handle._sizes, handle._strides)
            if first < end:
                first, end = (
                    (0, cell.shape.numel()) if cell in self._edited and type(cell) is not Cell else (first, end)
                )
                least, most, _ = self._ranges.get(cell, (first, end, None))
                self._ranges[cell] = (min(first, least), max(end, most), handle._dtype)

    def run(self) -> Any:
        """Each store grants its share of the leases at once."""
        try:
            waiting = [cell for cell in self._ranges if cell not in self._memory]
            if not waiting:
                return self._finish(call_with(*self._call, self._view_of))
            cells = [cell for cell in waiting if cell.lessor() is waiting[0].lessor()]
            ranges = [Range(cell, *self._ranges[cell], cell in self._edited) for cell in cells]
            return cells[0].with_leases(ranges, functools.partial(self._use, cells))
        finally:
            # A traceback keeps this object alive, and must not keep the leases.
            self._memory.clear()
            self._edited_views.clear()

    def _use(self, cells: list[Cell], memories: list[torch.Tensor]) -> Any:
        for cell in cells:
            self._memory[cell] = memories.pop(0)
        return self.run()

    def _view_of(self, handle: CellView) -> torch.Tensor:
        cell = handle._cell
        if 0 in handle._sizes:
            view = torch.empty(handle._sizes, dtype=handle._dtype, device=cell.device)
        else:
            view = self._memory[cell][handle._offset - self._ranges[cell][0] :].as_strided(
                handle._sizes, handle._strides
            )
        if cell in self._edited:
            self._edited_views.append((view, handle))
        return view

    def _finish(self, result: Any) -> Any:
        if not self._edited:
            return result
        for view, handle in self._edited_views:
            if view.shape != handle._sizes or (view.numel() and view.stride() != handle._strides):
                raise ArgumentError(
                    f"{self._call[0]} would change the shape or strides of the streamed weight "
                    f"{handle._cell.layout.name!r} in place. Assign a new tensor to its .data instead."
                )
        for cell in filter(self._edited.__contains__, self._memory):
            _write_back(cell, self._ranges[cell][0], self._memory[cell])
        handles = {id(view): handle for view, handle in self._edited_views}
        if isinstance(result, tuple):
            return tuple(handles.get(id(item), item) for item in result)
        return handles.get(id(result), result)
