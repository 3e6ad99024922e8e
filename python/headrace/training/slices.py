"""The engine's slices of training state, as tensors."""

import torch

from headrace._native import engine, torch_dtype
from headrace.errors import ArgumentError
from headrace.origins import Origin
from headrace.streaming.cells import Cell
from headrace.streaming.handle import Handle
from headrace.streaming.sources import Source


class _DiskSlice(Source):
    """A slice on the disk, for reading."""

    def __init__(self, store: engine.WeightStore, name: str, values: engine.Slice) -> None:
        format = engine.StorageFormat(values.dtype)
        super().__init__(store, engine.WeightLayout(name, [values.size], format, engine.WeightUse.lookup, values.dtype))
        self._record = engine.record_of([values.size], format, [values.extent()])

    def weight(self) -> engine.Weight:
        return self.store.add(self.layout, self._record)

    def origin(self) -> Origin:
        return Origin(
            self.shape, self.layout.format, None, Origin.of_record(self.shape, self.layout.format, self._record).open
        )

    def write(self, values: torch.Tensor) -> None:
        raise ArgumentError(
            f"{self.layout.name} is on the disk, where only the engine writes. Edit the parameter itself."
        )


def tensor_of(values: engine.Slice, name: str, store: engine.WeightStore) -> torch.Tensor:
    """The slice's own memory, or a handle if it is on the disk."""
    dtype, memory = torch_dtype(values.dtype), values.memory()
    if memory is None:
        return Handle.of_cell(Cell.of_source(_DiskSlice(store, f"The state of {name!r}", values)), dtype)
    return torch.frombuffer(memory, dtype=dtype) if values.size else torch.empty(0, dtype=dtype, device="cpu")


class HostState:
    """One rank's slice of a parameter in host memory or on the disk, with what the optimizer needs for it."""

    def __init__(self, native: engine.SliceState, layout: engine.ShardLayout, store: engine.WeightStore) -> None:
        self.native, name = native, layout.name
        self.values = tensor_of(native.values, name, store)
        self.master = tensor_of(native.master, name, store) if native.has_own_master else self.values
        if layout.is_trained:
            self.gradient, self.first_moments, self.second_moments = (
                tensor_of(each, name, store) for each in (native.gradient, native.first_moments, native.second_moments)
            )

    @property
    def has_gradient(self) -> bool:
        return self.native.has_gradient

    def gradient_squares(self) -> float:
        return self.native.gradient_squares()

    def discard_gradient(self) -> None:
        self.native.discard_gradient()

    def set(self, source: engine.Weight, first: int = 0) -> None:
        self.native.set(source, first, torch.get_num_threads())

    def set_gradient(self, source: engine.Weight, factor: float = 1) -> None:
        self.native.set_gradient(source, factor, torch.get_num_threads())

    def follow_edits(self) -> None:
        self.native.follow_edits(torch.get_num_threads())

    def follow_master(self) -> None:
        self.native.follow_master(torch.get_num_threads())
