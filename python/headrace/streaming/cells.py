"""A cell names the current weight of one tensor and its views."""

import abc
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from headrace._native import buffer, engine, engine_dtype, memory_of
from headrace.origins import Origin, Record
from headrace.streaming import blas
from headrace.streaming.pipeline import CPU, Pipeline, open_pipeline
from headrace.streaming.sources import Source, TensorSource

ACTIVATION_DTYPES = {dtype: engine_dtype(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)}

_cells: weakref.WeakValueDictionary[int, "Cell"] = weakref.WeakValueDictionary()


class Range(NamedTuple):
    """Values of a cell that an operation needs at once."""

    cell: "Cell"
    first: int
    end: int
    dtype: torch.dtype
    is_written: bool


class BaseCell(abc.ABC):
    """What a handle can ask of its cell anywhere, even inside a graph that is being traced."""

    shape: torch.Size
    device: torch.device
    is_traced: bool  # It then has no values, and records what is asked of it.
    source: Source | None = None
    on_host: engine.Cell | None = None  # The engine's cell, if that can run operations with no help from Python.
    on_device: Pipeline | None = None  # Its pipeline, if the engine's cell has the weight that it computes with.

    @abc.abstractmethod
    def read(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat copy of some values."""

    @abc.abstractmethod
    def gather(self, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Entries of the first dimension."""

    @abc.abstractmethod
    def multiply(
        self, sizes: Sequence[int], strides: Sequence[int], offset: int, x: torch.Tensor, bias: Any
    ) -> torch.Tensor | None:
        """x @ view + bias, for any number of leading dimensions. None if the engine does not take the view."""


class _Described(NamedTuple):
    """One version of the engine's cell, as Python objects."""

    version: int
    weight: engine.Weight
    layout: engine.WeightLayout
    record: Record | None
    mark: str | None = None


class Cell(BaseCell):
    """The current values of one tensor and its views: the weight in the engine's cell, or those of a source."""

    is_traced = False

    def __init__(
        self,
        store: engine.WeightStore,
        values: engine.Weight | engine.Cell,
        record: Record | None,
        pipeline: Pipeline | None,
    ) -> None:
        """`record` is where the weight rests, if that is outside the store. A pipeline computes on its device."""
        self.store = store
        self.native = values if isinstance(values, engine.Cell) else engine.Cell.create(store, values.layout, values)
        self.number, self.shape = self.native.id, torch.Size(self.native.shape)
        self.row_length = engine.row_length(self.shape)
        self._place(None, pipeline)
        self._described: _Described | None = None
        version, weight = self.native.versioned_weight()
        if weight is not None:
            self._describe(version, values if isinstance(values, engine.Weight) else weight, record)
        _cells[self.number] = self

    @staticmethod
    def of_source(source: Source) -> "Cell":
        cell = Cell(source.store, engine.Cell.create(source.store, source.layout, None), None, None)
        cell._place(source, source.pipeline)
        return cell

    def _place(self, source: Source | None, pipeline: Pipeline | None) -> None:
        self.source, self.pipeline = source, pipeline
        self.device = source.device if source else pipeline.device if pipeline else CPU
        self.on_host = None if source or pipeline else self.native
        self.on_device = None if source else pipeline
        self._tensors = source if isinstance(source, TensorSource) else None

    def _describe(self, version: int, weight: engine.Weight, record: Record | None) -> _Described:
        if self.pipeline:
            self.pipeline.store.add(weight)
        described = self._described = _Described(version, weight, weight.layout, record)
        return described

    def _current(self) -> _Described:
        """For a cell with no source. An edit ends with this call, so that the old weight is let go of."""
        described = self._described
        if described is not None and described.version == self.native.version:
            return described
        version, weight = self.native.versioned_weight()
        assert weight is not None
        return self._describe(version, weight, None)

    @property
    def is_bound_to_source(self) -> bool:
        """Whether its values are bound to their source, and cannot go on as an ordinary streamed weight's."""
        return self.source is not None and not self.source.is_left_by_edits

    @property
    def layout(self) -> engine.WeightLayout:
        return self.source.layout if self.source else self._current().layout

    @property
    def record(self) -> Record | None:
        return None if self.source else self._current().record

    @property
    def mark(self) -> str | None:
        """A name for its present values. Forks and spawned processes keep it, and any edit takes it away."""
        return None if self.source else self._current().mark

    @mark.setter
    def mark(self, mark: str | None) -> None:
        self._described = self._current()._replace(mark=mark)

    @property
    def lost_scales(self) -> bool:
        """Whether an edit has widened it from a format with scales."""
        return self.native.lost_scales

    def current_weight(self) -> engine.Weight:
        return self.source.weight() if self.source else self._current().weight

    def origin(self) -> Origin:
        if self.source:
            return self.source.origin()
        current = self._current()
        return Origin.of_weight(current.weight, current.record)

    def meter(self) -> engine.WeightStore | engine.Offload:
        """The object whose statistics count this weight."""
        return self.source.meter() if self.source else self.store

    def read(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        if self._tensors:
            return self._tensors.values(offset, offset + count, dtype, copy=True)
        if self.pipeline and 0 < 16 * count * dtype.itemsize <= self.pipeline.budget_bytes:  # It may be there already.
            return self.with_leases([Range(self, offset, offset + count, dtype, False)], lambda lent: lent[0].clone())  # type: ignore[no-any-return]
        flat = torch.empty(count, dtype=dtype, device=CPU)
        if count:
            self.current_weight().read(offset, buffer(flat), engine_dtype(dtype), torch.get_num_threads())
        return flat.to(self.device) if self.pipeline else flat

    def gather(self, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self._tensors and (found := self._tensors.rows(indices, dtype)) is not None:
            return found
        if self.pipeline:
            return self.pipeline.gather(self.current_weight(), self.layout, indices, dtype)
        rows = torch.empty((*indices.shape, *self.shape[1:]), dtype=dtype, device=CPU)
        if rows.numel():
            numbers = buffer(indices.cpu().long().contiguous())
            self.current_weight().gather(numbers, buffer(rows), engine_dtype(dtype), torch.get_num_threads())
        return rows

    def multiply(
        self, sizes: Sequence[int], strides: Sequence[int], offset: int, x: torch.Tensor, bias: Any
    ) -> torch.Tensor | None:
        if self._tensors:
            return None
        weight, view = self.current_weight(), engine.View(sizes, strides, offset)
        if not weight.can_multiply(view):
            return None
        if hasattr(bias, "_cell"):  # It is a handle.
            bias = bias._values()
        if self.pipeline:
            return self.pipeline.multiply(weight, view, x, sizes[1], bias)
        x = x.contiguous()
        y = x.new_empty((*x.shape[:-1], sizes[1]))
        addend = None if bias is None else buffer(bias.contiguous())
        weight.multiply(buffer(x), view, addend, buffer(y), ACTIVATION_DTYPES[x.dtype], torch.get_num_threads(), blas)
        return y

    def tile_bytes(self) -> int:
        """How much of its weights an operator should take at once, if it can work in parts."""
        return engine.tile_bytes(self.pipeline.budget_bytes if self.pipeline else self.store.stats().budget_bytes)

    def lease_group(self) -> object:
        """Cells whose groups are equal are leased together."""
        return self._tensors or self.pipeline or self.store.shared_budget or self.store

    def with_leases(self, ranges: list[Range], use: Callable[[list[torch.Tensor]], Any]) -> Any:
        if self._tensors:
            return use([self._tensors.values(r.first, r.end, r.dtype, copy=r.is_written) for r in ranges])
        weights = {cell: cell.current_weight() for cell in dict.fromkeys(r.cell for r in ranges)}
        requests = [(weights[r.cell], engine_dtype(r.dtype), r.first, r.end - r.first, r.is_written) for r in ranges]
        if self.pipeline:
            return self.pipeline.with_leases(requests, use)

        def on_memories(memories: list[memoryview]) -> Any:
            return use([torch.frombuffer(memories.pop(0), dtype=each.dtype) for each in ranges])

        return self.store.with_leases(requests, torch.get_num_threads(), on_memories)

    def fork(self) -> "Cell":
        """A cell with the same values, which later edits do not share. Only a source's values are copied for it."""
        if self.source is None:
            described = self._current()  # This comes first, so that it is of no later version than the twin.
            twin = Cell(self.store, self.native.fork(), None, self.pipeline)
            twin._described = described
            return twin
        copy, _ = self.store.add_converted(self.layout, self.origin().open(), torch.get_num_threads())
        pipeline = self.pipeline
        if pipeline is None and self.device != CPU:
            pipeline = open_pipeline(self.device, None)
        return Cell(self.store, copy, None, pipeline)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cell":
        """Some savers copy a tensor's attributes along with its values."""
        return self.fork()

    def successor(self, values: torch.Tensor) -> "Cell":
        """A cell of this name with a copy of `values`, which may have another shape."""
        dtype, threads = engine_dtype(values.dtype), torch.get_num_threads()
        native = self.native.successor(values.shape, memory_of(values), dtype, threads)
        return Cell(self.store, native, None, self.pipeline)

    def leave_source(self) -> None:
        """From now on it has a copy of its source's values. Handles and compiled graphs go on referring to it."""
        twin = self.fork()
        self.native.replace(twin.current_weight())
        self._place(None, twin.pipeline)

    def join_source(self, source: Source) -> None:
        """From now on it has the values of a source of the same budget and shape, and none of its own."""
        self._place(source, source.pipeline)
        self.native.replace(None)
        self._described = None

    def written_cell(self) -> engine.Cell:
        """The engine's cell that an edit of this one locks."""
        return (self.source and self.source.written_cell()) or self.native

    def write(self, values: torch.Tensor, first: int = 0, made_from: int | None = None) -> None:
        """Copies `values` over those from `first` on. A source takes only all of its values at once.

        `made_from` is the version of `written_cell()` that the values were computed from, under `with_edit_lock`.
        """
        if self.source is None:
            self.native.write(first, memory_of(values), engine_dtype(values.dtype), made_from, torch.get_num_threads())
            self._current()
            return
        if made_from is not None:
            self.written_cell().check_version(made_from)
        self.source.write(values.view(self.shape))

    def write_entries(self, entries: torch.Tensor, values: torch.Tensor, made_from: int) -> None:
        """As `write`, for increasing entries of the first dimension. It is for a cell with no source."""
        dtype, threads = engine_dtype(values.dtype), torch.get_num_threads()
        self.native.write_entries(entries.tolist(), memory_of(values), dtype, made_from, threads)
        self._current()

    def edit(self, first: int, end: int, dtype: torch.dtype, change: Callable[[int, torch.Tensor], None]) -> None:
        """`change` gets the values in [first, end) a few rows at a time, after the number of the first."""

        def on_memory(at: int, memory: memoryview) -> None:
            change(at, torch.frombuffer(memory, dtype=dtype))

        self.native.edit(first, end, engine_dtype(dtype), on_memory, torch.get_num_threads())
        self._current()

    def follow(self, twin: "Cell") -> None:
        """Takes over the edits of a twin on another device."""
        if (weight := twin.current_weight()) is not self.current_weight():
            self.native.replace(weight)
            self._current()


def with_edit_lock(cells: Iterable[Cell], run: Callable[[], Any]) -> Any:
    """No other thread edits these cells during `run`. It must come before any lease that the operation takes."""
    return engine.with_edit_lock([cell.written_cell().id for cell in cells], run)


def cell_of(id_tensor: torch.Tensor) -> Cell:
    return id_tensor.__dict__.get("_cell") or _cells[int(id_tensor)]


def new_id(cell: Cell) -> torch.Tensor:
    with torch.inference_mode(False):
        id_tensor = torch.tensor(cell.number, device="cpu")
    # Compiled graphs save the id alone for their backward pass.
    id_tensor.__dict__["_cell"] = cell
    return id_tensor
