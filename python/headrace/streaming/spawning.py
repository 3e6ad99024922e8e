"""Giving a streamed model to a process that is being spawned, which streams it from the same files.

Pickle sends each store, cell and file once, so the child has the same ties and one budget of the same size. The values
of weights that rest in no file travel in the pickle.
"""

import os
import weakref
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine, engine_dtype, torch_dtype
from headrace.budget import Budget
from headrace.errors import CheckpointError
from headrace.origins import Origin, Record, is_quantized
from headrace.streaming.cells import Cell, new_id
from headrace.streaming.pipeline import Pipeline
from headrace.streaming.placing import ModelStore
from headrace.streaming.views import CellView


def is_starting_a_process() -> bool:
    return context.get_spawning_popen() is not None


def _identity(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _open_file(path: Path, identity: tuple[int, ...]) -> engine.File:
    file = engine.File.open(path)
    if _identity(path) != identity:
        raise CheckpointError(f"{engine.printable(str(path))} changed while a process was starting. Start it again.")
    return file


def _reduce_file(file: engine.File) -> Any:
    file.check_unchanged()
    return _open_file, (file.path.absolute(), _identity(file.path))


_budgets_being_sent: weakref.WeakSet[engine.Budget] = weakref.WeakSet()


def _sent_once(budget: engine.Budget) -> engine.Budget:
    """The binding may have several equal objects for one budget, and pickle would send each as a budget of its own."""
    first = next((each for each in _budgets_being_sent if each == budget), budget)
    _budgets_being_sent.add(first)
    return first


def _reduce_budget(budget: Budget) -> Any:
    return _rebuild_budget, (_sent_once(budget._on_host), dict(budget._on_devices))


def _rebuild_budget(on_host: engine.Budget, on_devices: dict[torch.device, Pipeline]) -> Budget:
    budget = Budget(on_host.bytes)
    budget._on_host = on_host
    budget._on_devices.update(on_devices)
    return budget


def _reduce_store(store: engine.WeightStore) -> Any:
    budget = _sent_once(store.shared_budget) if store.shared_budget else store.stats().budget_bytes
    options = (store.io, store.offload_dir if store.offload_dir.parts else None, store.exact)
    if isinstance(store, ModelStore):
        return _rebuild_store, (budget, store.on_devices, options, dict(store.pipelines))
    return engine.WeightStore, (budget, *options)


def _rebuild_store(on_host: Any, on_devices: Any, options: Any, pipelines: dict[torch.device, Pipeline]) -> ModelStore:
    store = ModelStore(on_host, on_devices, *options)
    store.pipelines.update(pipelines)
    return store


def _reduce_format(format: engine.StorageFormat) -> Any:
    if not is_quantized(format):
        return engine.StorageFormat, (format.dtype, format.scaled)
    return _format_named, (format.name,)


def _format_named(name: str) -> engine.StorageFormat:
    return engine.StorageFormat.named(name)


def _file_extent(file: engine.File, offset: int, size: int) -> engine.Extent:
    return engine.file_extent(file, offset, size)


def can_be_sent(record: Record) -> bool:
    """Whether another process can open all the files."""
    files = {extent.file for part in record for extent in part.planes}
    return all(file is not None and not file.is_replaced() and file.path.exists() for file in files)


def _rebuild_cell(
    store: engine.WeightStore, pipeline: Pipeline | None, described: tuple[Any, ...], source: Record | bytes
) -> Cell:
    *fields, lost_scales = described
    layout = engine.WeightLayout(*fields)
    if isinstance(source, list):
        return Cell(store, engine.Cell.create(store, layout, store.add(layout, source), lost_scales), source, pipeline)
    flat = torch.frombuffer(bytearray(source), dtype=torch.uint8) if source else torch.empty(0, dtype=torch.uint8)
    origin = Origin.of_tensor(flat.view(torch_dtype(layout.format.dtype)).view(layout.shape))
    weight, _ = store.add_converted(layout, origin.open(), torch.get_num_threads())
    return Cell(store, engine.Cell.create(store, layout, weight, lost_scales), None, pipeline)


def _reduce_cell(cell: Cell) -> Any:
    layout, format = cell.layout, cell.layout.format
    source: Record | bytes | None = cell.record if cell.record and can_be_sent(cell.record) else None
    if source is None:
        values = cell.origin().read()
        source, format = (
            values.view(-1).view(torch.uint8).numpy().tobytes(),
            engine.StorageFormat(engine_dtype(values.dtype)),
        )
    lost_scales = cell.lost_scales or format != layout.format
    described = (layout.name, layout.shape, format, layout.use, layout.compute_dtype, lost_scales)
    return _rebuild_cell, (cell.store, cell.pipeline, described, source), (None, {"mark": cell.mark})


def _rebuild_handle(
    kind: type[CellView], cell: Cell, view: tuple[Any, ...], requires_grad: bool, attributes: dict[str, Any]
) -> torch.Tensor:
    handle = kind.make(new_id(cell), cell, *view).requires_grad_(requires_grad)
    handle.__dict__.update(attributes)
    return handle


def reduce_handle(handle: CellView, kind: type[CellView], attributes: dict[str, Any]) -> Any:
    """The child gets a `kind` with these attributes."""
    cell = handle._cell.fork() if handle._cell.source else handle._cell
    view = (handle._sizes, handle._strides, handle._offset, handle._dtype)
    return _rebuild_handle, (kind, cell, view, handle.requires_grad, attributes)


reduction.ForkingPickler.register(Cell, _reduce_cell)
reduction.ForkingPickler.register(Pipeline, lambda pipeline: (Pipeline, (pipeline.device, pipeline.budget_bytes)))
reduction.ForkingPickler.register(engine.File, _reduce_file)
reduction.ForkingPickler.register(engine.Extent, lambda x: (_file_extent, (x.file, x.offset, x.bytes)))
reduction.ForkingPickler.register(engine.StorageFormat, _reduce_format)
reduction.ForkingPickler.register(engine.StoredRows, lambda x: (engine.StoredRows, (x.format, x.rows, x.planes)))
reduction.ForkingPickler.register(engine.Budget, lambda budget: (engine.Budget, (budget.bytes,)))
reduction.ForkingPickler.register(Budget, _reduce_budget)
reduction.ForkingPickler.register(engine.WeightStore, _reduce_store)
reduction.ForkingPickler.register(ModelStore, _reduce_store)
