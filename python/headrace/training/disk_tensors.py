"""A streamed parameter's values, gradient and moments on the disk, as tensors that any code can use."""

import contextlib
import functools
import numbers
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from headrace._native import buffer, engine, engine_dtype, memory_of, torch_dtype
from headrace.errors import CheckpointError
from headrace.origins import Origin
from headrace.streaming.cells import Cell
from headrace.streaming.handle import Handle
from headrace.streaming.sources import Source, TensorSource
from headrace.streaming.tiles import is_strided
from headrace.streaming.views import CellView, origin_of

aten, Part = torch.ops.aten, engine.Part
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# An addend that others may change is copied up to this size, so that its write need not be waited for.
_MOST_COPIED_BYTES = 32 << 20

# The engine's disk takes one thread at a time, and a reader must not make a weight of values that are about to change.
_lock = threading.RLock()
_alive: "weakref.WeakSet[DiskTensors]" = weakref.WeakSet()


def _before_fork() -> None:
    """The child has none of the threads that write to the disk, so they finish first."""
    _lock.acquire()
    for tensors in list(_alive):
        with contextlib.suppress(CheckpointError):  # The disk keeps its failure, and both processes get it later.
            tensors.flush()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)


def _locked(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(method)
    def locked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _lock:
            return method(*args, **kwargs)

    return locked


class _Disk:
    """The disk that a store's parameters share. It gives its buffers back to the budget with the last of them.

    A forked child only reads its parent's disk, and opens its own to train on.
    """

    _of_stores: "weakref.WeakValueDictionary[tuple[int, int], _Disk]" = weakref.WeakValueDictionary()

    def __init__(self, store: engine.WeightStore) -> None:
        self._store = store  # Its id is in use for as long as this is.
        self.offload = engine.open_disk_beside(store)
        self.weights, self._process = self.offload.store, os.getpid()

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    @classmethod
    def beside(cls, store: engine.WeightStore) -> "_Disk":
        key = os.getpid(), id(store)
        return cls._of_stores.get(key) or cls._of_stores.setdefault(key, cls(store))


class _Resting(Source):
    """One part of a parameter on the disk."""

    def __init__(self, native: engine.DiskParameter, part: engine.Part, disk: _Disk, like: CellView) -> None:
        cell, dtype = like._cell, engine_dtype(like._dtype)
        name = cell.layout.name if part is Part.values else f"{cell.layout.name} ({part.name.replace('_', ' ')})"
        layout = engine.WeightLayout(name, cell.shape, engine.StorageFormat(dtype), cell.layout.use, dtype)
        super().__init__(cell.store, layout, cell.pipeline, cell.device)
        self.native, self.part, self._disk = native, part, disk

    @_locked
    def _record(self) -> list[engine.StoredRows]:
        return engine.record_of(self.shape, self.layout.format, [self.native.extent(self.part)])

    def meter(self) -> engine.Offload:
        return self._disk.offload

    @_locked
    def write(self, values: torch.Tensor) -> None:
        self.native.set(self.part, origin_of(values).open())


class _Values(_Resting):
    """A parameter's values, which stream as any weight does."""

    is_left_by_edits = True
    _weight: engine.Weight | None = None

    @_locked
    def weight(self) -> engine.Weight:
        if self._weight is None:
            self._weight = self._disk.weights.add(self.layout, self._record())
        else:
            self.native.note_use()
        return self._weight

    def forget(self) -> None:
        """Drops what has been read of them, before they change."""
        self._weight = None

    @_locked
    def write(self, values: torch.Tensor) -> None:
        self.forget()
        super().write(values)


class _InMemory(TensorSource):
    """A gradient or a moment whose memory the program has asked for, and may go on using."""

    def __init__(self, like: Source, flat: torch.Tensor) -> None:
        super().__init__(like.store, like.layout, like.pipeline, like.device)
        self._flat = flat

    def memory(self, cell: Cell) -> torch.Tensor:
        return self._flat

    def weight(self) -> engine.Weight:
        return Origin.of_tensor(self._flat.view(self.shape)).open()

    def values(self, first: int, end: int, dtype: torch.dtype, copy: bool) -> torch.Tensor:
        return self._flat[first:end].to(dtype, copy=copy)

    def write(self, values: torch.Tensor) -> None:
        self._flat.view(self.shape).copy_(values)


def is_in_memory(tensor: Any) -> bool:
    """Whether it has left the disk for good, because the program asked for its memory."""
    return isinstance(tensor, CellView) and isinstance(tensor._cell.source, _InMemory)


class _Copied(_Resting, TensorSource):
    """An operator gets a copy in ordinary memory, where PyTorch itself would have kept all of it."""

    @property
    def is_left_by_edits(self) -> bool:  # type: ignore[override]
        return self._disk.is_inherited

    @_locked
    def memory(self, cell: Cell) -> torch.Tensor:
        with torch.inference_mode(False):
            flat = self.values(0, self.shape.numel(), torch_dtype(self.layout.format.dtype), copy=True)
        cell.join_source(_InMemory(self, flat))
        return flat

    def weight(self) -> engine.Weight:
        return engine.standalone_record(self.shape, self.layout.format, self._record())

    @_locked
    def values(self, first: int, end: int, dtype: torch.dtype, copy: bool) -> torch.Tensor:
        flat = torch.empty(end - first, dtype=torch_dtype(self.layout.format.dtype), device="cpu")
        if end > first:
            self.native.read(self.part, first, buffer(flat))
        return flat.to(self.device, dtype)


def _number(value: Any) -> float | None:
    """What multiplies every value alike. None for anything else."""
    value = value[0] if type(value) is list and len(value) == 1 else value
    if type(value) is torch.Tensor and value.numel() == 1 and value.dim() <= 1 and not value.is_complex():
        return float(value)
    return float(value) if isinstance(value, numbers.Real) else None


class _Gradient(_Copied):
    """A gradient, which is accumulated, clipped and zeroed where it rests."""

    @_locked
    def add(self, addend: torch.Tensor, is_given_up: bool = False) -> None:
        """It is read in the background if nothing else can change it."""
        is_copied = not is_given_up and addend.nbytes <= _MOST_COPIED_BYTES
        self.native.add_gradient(memory_of(addend.to("cpu", copy=True) if is_copied else addend))
        if not (is_given_up or is_copied):
            self.native.settle()

    @_locked
    def shortcut(self, func: Any, handle: CellView, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator, other = func.overloadpacket, args[0] if args else None
        is_usual = handle._is_whole() and len(args) <= 1 and all(x is None for x in kwargs.values())
        if not is_usual or self._disk.is_inherited:
            return None
        if operator in (aten.linalg_vector_norm, aten.norm, aten._foreach_norm) and other in (None, 2):
            norm = torch.tensor(self.native.gradient_norm(), dtype=handle._dtype, device=self.device)
            return [norm] if operator is aten._foreach_norm else norm
        is_alike = type(other) is torch.Tensor and is_strided(other) and other.shape == self.shape
        if operator in (aten.zero_, aten._foreach_zero_):
            self.native.clear_gradient()
        elif operator in (aten.mul_, aten._foreach_mul_) and (factor := _number(other)) is not None:
            self.native.scale_gradient(factor)
        elif operator in (aten.div_, aten._foreach_div_) and (divisor := _number(other)):
            self.native.scale_gradient(1 / divisor)
        elif operator in (aten.add_, aten.copy_) and is_alike and other.dtype == handle._dtype:  # type: ignore[union-attr]
            if operator is aten.copy_:
                self.native.clear_gradient()
            self.add(other)  # type: ignore[arg-type]
        else:
            return None
        return handle


def can_rest_on_disk(parameter: torch.Tensor) -> bool:
    """It is streamed, not sharded, and rests in the order that it shows."""
    if not isinstance(parameter, CellView) or not isinstance(parameter._cell.source, _Values | None):
        return False
    is_real = parameter._dtype in (torch.float32, torch.bfloat16, torch.float16)
    return is_real and parameter._is_whole() and parameter._cell.shape.numel() > 0


class DiskTensors:
    """Each part has one place on the disk. A tensor that shows a part gets a copy before another takes that place."""

    @_locked
    def __init__(self, parameter: CellView) -> None:
        """Throws if the budget or the disk has no room."""
        disk = _Disk.beside(parameter._cell.store)
        self.native = engine.DiskParameter(disk.offload, engine_dtype(parameter._dtype), parameter._cell.shape.numel())
        self.native.claim(Part.gradient)
        self._kind = self._kind_of(parameter)
        self._values = _Values(self.native, Part.values, disk, parameter)
        self._gradient = _Gradient(self.native, Part.gradient, disk, parameter)
        moments = (_Copied(self.native, part, disk, parameter) for part in (Part.first_moments, Part.second_moments))
        self._sources = {source.part: source for source in (self._values, self._gradient, *moments)}
        self._shown: weakref.WeakValueDictionary[engine.Part, Cell] = weakref.WeakValueDictionary()
        _alive.add(self)

    @staticmethod
    def _kind_of(parameter: CellView) -> object:
        return os.getpid(), parameter._cell.store, parameter._cell.pipeline, parameter._sizes, parameter._dtype

    def suits(self, parameter: CellView) -> bool:
        """False once the parameter has been cast, resized or moved, and in a forked child."""
        return self._kind == self._kind_of(parameter)

    @_locked
    def claim(self, part: engine.Part) -> None:
        """Throws if the disk has no room."""
        self.native.claim(part)

    def flush(self) -> None:
        """Ends the writes that are under way, and those that have been put off for a gradient that is still in use."""
        self.native.flush() if Part.gradient in self._shown else self.native.settle()

    def _shows(self, part: engine.Part, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, CellView) and tensor._cell.source is self._sources[part] and tensor._is_whole()

    def _vacate(self, part: engine.Part) -> None:
        cell = self._shown.pop(part, None)
        if cell is not None and cell.source is self._sources[part]:
            cell.leave_source()

    def blank(self, part: engine.Part) -> torch.Tensor:
        """A new tensor for a part, which the caller is about to write."""
        self._vacate(part)
        source = self._sources[part]
        cell = self._shown[part] = Cell.of_source(source)
        return Handle.of_cell(cell, torch_dtype(source.layout.format.dtype))

    @_locked
    def resting(self, part: engine.Part, tensor: torch.Tensor, is_given_up: bool = False) -> torch.Tensor:
        """The tensor itself if it shows this gradient or these moments, and otherwise its values in their place."""
        if self._shows(part, tensor):
            return tensor
        shown = self.blank(part)
        if part is Part.gradient and type(tensor) is torch.Tensor:
            self.native.clear_gradient()
            self._gradient.add(tensor, is_given_up)
        else:
            self._sources[part].write(tensor)
        return shown

    @_locked
    def begin_step(
        self, parameter: CellView, settings: engine.AdamSettings, step: int, factor: float, has_moments: bool
    ) -> None:
        """The gradient must be resting, and so must the moments if there are any."""
        if not self._shows(Part.values, parameter):
            self._vacate(Part.values)
            self._values.write(parameter)
            parameter._cell.join_source(self._values)
            self._shown[Part.values] = parameter._cell
        self._values.forget()
        self.native.step(settings, step, factor, has_moments)

    def end_step(self) -> None:
        """The store can read ahead only the weights that it has been given."""
        self._values.weight()
