"""Making a weight's cell for the device that computes with it, and moving it to another."""

import weakref
from pathlib import Path

import torch

from headrace._native import engine, warn_of_clamping
from headrace.budget import Budget
from headrace.origins import Origin
from headrace.streaming.cells import Cell, new_id
from headrace.streaming.pipeline import CPU, Pipeline, device_argument, open_pipeline
from headrace.streaming.views import CellView


class ModelStore(engine.WeightStore):
    """The store of a model that was loaded or streamed, which knows what budget it gets on an accelerator."""

    def __init__(
        self,
        on_host: int | engine.Budget,
        on_devices: int | Budget | None,
        io: engine.IoMode,
        offload_dir: Path | None,
        exact: bool,
    ) -> None:
        super().__init__(on_host, io, offload_dir, exact)
        self.on_devices = on_devices
        self.pipelines: weakref.WeakValueDictionary[torch.device, Pipeline] = weakref.WeakValueDictionary()

    def pipeline_on(self, device: torch.device) -> Pipeline | None:
        if device == CPU:
            return None
        return self.pipelines.get(device) or self.pipelines.setdefault(device, open_pipeline(device, self.on_devices))


def new_cell(store: engine.WeightStore, layout: engine.WeightLayout, origin: Origin, pipeline: Pipeline | None) -> Cell:
    if layout.format == origin.format and origin.record is not None:
        return Cell(store, store.add(layout, origin.record), origin.record, pipeline)
    weight, clamped = store.add_converted(layout, origin.open_for(store), torch.get_num_threads())
    warn_of_clamping(layout.name, clamped, layout.format.dtype)
    return Cell(store, weight, None, pipeline)


def moved(handle: CellView, device: torch.device) -> CellView | None:
    """A handle to the same values that computes on `device`. They rest where they did. None for a sharded one."""
    old = handle._cell
    if old.is_traced or not isinstance(old.store, ModelStore) or old.is_bound_to_source:
        return None
    pipeline, twin = old.store.pipeline_on(device_argument(device)), old.fork()
    cell = Cell(old.store, twin.native, twin.record, pipeline)
    cell.mark = twin.mark
    return handle.make(new_id(cell), cell, handle._sizes, handle._strides, handle._offset, handle._dtype)
