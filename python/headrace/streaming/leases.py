"""Operations that need their weights whole: they run on leases, and what they write goes back to the store."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from headrace._native import engine
from headrace.errors import ArgumentError, BudgetError
from headrace.streaming.cells import Cell, Range, with_edit_lock
from headrace.streaming.views import CellView, span_of

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

aten = torch.ops.aten

# While training, these write to the running statistics among their arguments, though their schemas do not say so.
_UPDATE_STATISTICS = {
    aten.native_batch_norm.default: slice(3, 5),
    aten.cudnn_batch_norm.default: slice(3, 5),
    aten.miopen_batch_norm.default: slice(3, 5),
    aten.batch_norm_update_stats.default: slice(1, 3),
}


def handles_in(value: Any) -> Iterator[CellView]:
    """An operator's arguments nest only in lists."""
    if isinstance(value, CellView):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from handles_in(item)


def replace_handles(value: Any, replacement: Callable[[CellView], Any]) -> Any:
    if isinstance(value, CellView):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)([replace_handles(item, replacement) for item in value])
    if type(value) is dict:
        return {key: replace_handles(item, replacement) for key, item in value.items()}
    return value


def call_with(func: Any, args: Arguments, kwargs: Keywords, replacement: Callable[[CellView], Any]) -> Any:
    return func(*replace_handles(args, replacement), **replace_handles(kwargs, replacement))


@functools.cache
def written_places(func: Any) -> list[tuple[int, str]]:
    """The position and the name of each argument that the operator's schema marks as written."""
    return [(place, argument.name) for place, argument in enumerate(func._schema.arguments) if argument.is_write]


def written_arguments(func: Any, args: Arguments, kwargs: Keywords) -> list[Any]:
    written = [args[place] if place < len(args) else kwargs.get(name) for place, name in written_places(func)]
    if func in _UPDATE_STATISTICS and (func is aten.batch_norm_update_stats.default or args[5]):
        written += args[_UPDATE_STATISTICS[func]]
    return written


def written_handles(func: Any, args: Arguments, kwargs: Keywords) -> list[CellView]:
    return list(handles_in(written_arguments(func, args, kwargs)))


def refuse_reshaping(func: Any, handle: CellView) -> NoReturn:
    raise ArgumentError(
        f"{func} would change the shape or strides of the streamed weight {handle._cell.layout.name!r} in place. "
        "Assign a new tensor to its .data instead."
    )


def _involves_an_accelerator(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_involves_an_accelerator, value))
    if isinstance(value, CellView):
        return value._cell.device.type != "cpu"
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _ranges_of(handles: list[CellView], edited: set[Cell]) -> list[Range]:
    """Views that overlap share a range. So do all views of an edited cell, which is written back once."""
    ranges: list[Range] = []
    latest: dict[Cell, int] = {}
    for handle in sorted(handles, key=lambda handle: handle._offset):
        cell, first, end = handle._cell, handle._offset, handle._offset + span_of(handle._sizes, handle._strides)
        if first == end:
            continue
        if cell in edited and cell.source is not None:
            first, end = 0, cell.shape.numel()
        if cell in latest and (cell in edited or first < ranges[latest[cell]].end):
            earlier = ranges[latest[cell]]
            ranges[latest[cell]] = earlier._replace(end=max(end, earlier.end))
        else:
            latest[cell] = len(ranges)
            ranges.append(Range(cell, first, end, handle._dtype, cell in edited))
    return ranges


class LeasedCall:
    """One call of an operator, with leased memory in place of its handles.

    `body` runs in the operator's place if it is given, on the same terms.
    """

    def __init__(self, func: Any, args: Arguments, kwargs: Keywords, body: Callable[..., Any] | None = None) -> None:
        self._func, self._call = func, (body or func, args, kwargs)
        self._written = [] if body else written_handles(func, args, kwargs)
        self._edited = {handle._cell for handle in self._written}
        self._ranges = _ranges_of(list(handles_in((args, tuple(kwargs.values())))), self._edited)
        self._versions: dict[Cell, int] = {}
        self._memory: dict[Range, torch.Tensor] = {}
        self._edited_views: list[tuple[torch.Tensor, CellView]] = []

    def run(self) -> Any:
        try:
            return with_edit_lock(self._edited, self._edit) if self._edited else self._lease_the_rest()
        except BudgetError as error:
            needs = [(each.cell.layout.name, (each.end - each.first) * each.dtype.itemsize) for each in self._ranges]
            raise BudgetError(f"{engine.describe_needs(str(self._func), needs)} {error}") from None
        except RuntimeError as error:
            if self._written and "not resizable" in str(error):  # As for an `out=` that is too small.
                refuse_reshaping(self._func, self._written[0])
            raise

    def _edit(self) -> Any:
        self._versions = {cell: cell.written_cell().version for cell in self._edited}
        return self._lease_the_rest()

    def _lease_the_rest(self) -> Any:
        """Each budget grants its share of the leases at once."""
        try:
            waiting = [each for each in self._ranges if each not in self._memory]
            if not waiting:
                return self._finish(call_with(*self._call, self._view_of))
            group = waiting[0].cell.lease_group()
            share = [each for each in waiting if each.cell.lease_group() == group]
            return share[0].cell.with_leases(share, functools.partial(self._use, share))
        finally:
            # A traceback keeps this object alive, and must not keep the leases.
            self._memory.clear()
            self._edited_views.clear()

    def _use(self, share: list[Range], memories: list[torch.Tensor]) -> Any:
        _, args, kwargs = self._call
        # A budget that also feeds a device is pinned in ranges, and CUDA refuses a copy that crosses the edge of one.
        needs_copies = memories[0].is_cpu and _involves_an_accelerator((args, tuple(kwargs.values())))
        for each in share:
            self._memory[each] = memories.pop(0).clone() if needs_copies else memories.pop(0)
        return self._lease_the_rest()

    def _view_of(self, handle: CellView) -> torch.Tensor:
        cell, offset = handle._cell, handle._offset
        if 0 in handle._sizes:
            view = torch.empty(handle._sizes, dtype=handle._dtype, device=cell.device)
        else:
            own = next(each for each in self._ranges if each.cell is cell and each.first <= offset < each.end)
            view = self._memory[own][offset - own.first :].as_strided(handle._sizes, handle._strides)
        if cell in self._edited:
            self._edited_views.append((view, handle))
        return view

    def _finish(self, result: Any) -> Any:
        if not self._edited:
            return result
        for view, handle in self._edited_views:
            if view.shape != handle._sizes or not _lie_alike(view, handle):
                refuse_reshaping(self._func, handle)
        for each in self._ranges:
            if each.is_written:
                each.cell.write(self._memory[each], each.first, self._versions[each.cell])
        handles = {id(view): handle for view, handle in self._edited_views}
        if isinstance(result, tuple):
            return tuple(handles.get(id(item), item) for item in result)
        return handles.get(id(result), result)


def _lie_alike(view: torch.Tensor, handle: CellView) -> bool:
    """The stride of a dimension with one entry says nothing."""
    pairs = zip(handle._sizes, view.stride(), handle._strides, strict=True)
    return view.numel() == 0 or all(size == 1 or now == before for size, now, before in pairs)
