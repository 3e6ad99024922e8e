"""Where a tensor's values rest before a store has them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from headrace._native import buffer, engine, engine_dtype, memory_of, torch_dtype
from headrace.errors import CheckpointError

_PART_VALUES = 1 << 20

# The places of a weight's rows, in order.
Record = list[engine.StoredRows]


def is_quantized(format: engine.StorageFormat) -> bool:
    """Whether only a codec of blocks or groups reads it. Scaled fp8 does not count."""
    return not (format.is_plain or format.scaled)


def extent_in_memory(tensor: torch.Tensor) -> engine.Extent:
    return engine.memory_extent(memory_of(tensor))


class Viewed(NamedTuple):
    """Values that rest in another order or shape, and the strides that show them as they are wanted."""

    stored: "Origin"
    strides: Sequence[int]


class Decoded(NamedTuple):
    """Tells which weight of a quantized safetensors checkpoint some values are."""

    checkpoint: Path
    name: str


@dataclasses.dataclass(eq=False)
class Origin:
    shape: torch.Size
    format: engine.StorageFormat
    # Set if a store can use the bytes where they are, for as long as it likes.
    record: Record | None
    open: Callable[[], engine.Weight]
    info: engine.TensorInfo | None = None  # Set if it is one tensor of a safetensors file.
    # Set if making the values takes memory. It opens them as `open` does, but heeds the budget of the given store.
    open_within: Callable[[engine.WeightStore], engine.Weight] | None = None
    viewed: Viewed | None = None  # Set if a handle can show the values where they rest.
    decoded: Decoded | None = None
    tensor: torch.Tensor | None = None  # Set if it is an ordinary tensor's values.

    @staticmethod
    def in_place(shape: Sequence[int], format: engine.StorageFormat, extents: list[engine.Extent]) -> "Origin":
        return Origin.of_record(shape, format, engine.record_of(shape, format, extents))

    @staticmethod
    def of_record(shape: Sequence[int], format: engine.StorageFormat, record: Record) -> "Origin":
        return Origin(torch.Size(shape), format, record, lambda: engine.standalone_record(shape, format, record))

    @staticmethod
    def of_stored(weight: engine.StoredWeight) -> "Origin":
        origin = Origin.of_record(weight.shape, weight.format, weight.parts)
        if weight.shown_strides is None:
            return origin
        shown = Origin.in_parts(weight.shown_shape, torch_dtype(weight.dtype), weight.shown_values)
        return dataclasses.replace(shown, viewed=Viewed(origin, weight.shown_strides))

    @staticmethod
    def of_file(tensor: engine.TensorInfo) -> "Origin":
        shape = tensor.shape
        if tensor.format.dtype == engine.DType.float4_e2m1fn_x2:  # PyTorch counts pairs, and the format single values.
            if shape[-1] % 2:
                raise CheckpointError(
                    f"{tensor.name!r} has rows of {shape[-1]} 4-bit values. PyTorch needs pairs: save it from there."
                )
            shape[-1] //= 2
        origin = Origin.in_place(shape, tensor.format, [engine.extent_of(tensor)])
        origin.info = tensor
        return origin

    @staticmethod
    def of_weight(weight: engine.Weight, record: Record | None = None) -> "Origin":
        layout = weight.layout
        return Origin(torch.Size(layout.shape), layout.format, record, lambda: weight)

    @staticmethod
    def of_tensor(tensor: torch.Tensor) -> "Origin":
        return dataclasses.replace(Origin.computed(tensor.shape, tensor.dtype, lambda: tensor), tensor=tensor)

    @staticmethod
    def computed(shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], torch.Tensor]) -> "Origin":
        format = engine.StorageFormat(engine_dtype(dtype))

        def open() -> engine.Weight:
            values = compute()
            return engine.standalone_weight(shape, format, [extent_in_memory(values)] if values.numel() else [])

        return Origin(torch.Size(shape), format, None, open)

    @staticmethod
    def in_parts(
        shape: Sequence[int], dtype: torch.dtype, open_within: Callable[[engine.WeightStore | None], engine.Weight]
    ) -> "Origin":
        """Values that are made a part at a time. The parts follow a store's budget, and are smallest without one."""
        format = engine.StorageFormat(engine_dtype(dtype))
        return Origin(torch.Size(shape), format, None, lambda: open_within(None), open_within=open_within)

    def open_for(self, store: engine.WeightStore) -> engine.Weight:
        """Opens values that are on their way into `store` or out of it."""
        return self.open_within(store) if self.open_within else self.open()

    @property
    def dtype(self) -> torch.dtype:
        """One that holds the values exactly."""
        return torch_dtype(self.format.value_dtype)

    @property
    def extents(self) -> list[engine.Extent] | None:
        """The record as plain bytes, if it is rows of one format that lie one after another."""
        return None if self.record is None else engine.extents_of(self.record, self.format)

    @property
    def at_rest(self) -> "Origin":
        """The values in the order and shape that they rest in."""
        return self.viewed.stored if self.viewed else self

    def as_stored(self) -> engine.StoredWeight | None:
        """The reverse of `of_stored`. None if there is no record."""
        rest, view = self.at_rest, engine.View(self.shape, self.viewed.strides, 0) if self.viewed else None
        if rest.record is None:
            return None
        return engine.StoredWeight("", rest.shape, rest.format, rest.record, rest.format.value_dtype, view)

    def reshaped(self, shape: torch.Size) -> "Origin":
        return self if shape == self.shape else Origin.computed(shape, self.dtype, self.read)

    def read(self) -> torch.Tensor:
        return self.read_range(0, math.prod(self.shape)).view(self.shape)

    def read_range(self, first: int, count: int) -> torch.Tensor:
        return self._read(self.open(), first, count)

    def _read(self, weight: engine.Weight, first: int, count: int) -> torch.Tensor:
        values = torch.empty(count, dtype=self.dtype, device="cpu")
        if count:
            weight.read(first, buffer(values), engine_dtype(self.dtype), torch.get_num_threads())
        return values

    def parts(self) -> Iterator[torch.Tensor]:
        """All the values in order, a few megabytes at a time."""
        total, weight = math.prod(self.shape), self.open()
        for first in range(0, total, _PART_VALUES):
            yield self._read(weight, first, min(_PART_VALUES, total - first))

    def equals(self, other: "Origin") -> bool:
        if self is other or self.shape != other.shape:
            return self is other
        for a, b in zip(self.parts(), other.parts(), strict=True):
            if not (torch.equal(a, b) if a.dtype == b.dtype else torch.equal(a.double(), b.double())):
                return False
        return True
