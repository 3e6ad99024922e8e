"""What a handle gives in place of its storage, whose null pointer must not reach PyTorch's native code."""

import collections
import ctypes
import weakref
from typing import Any, Self

import torch

from headrace._native import buffer, engine, engine_dtype
from headrace.errors import ArgumentError
from headrace.streaming.callers import calling_module
from headrace.streaming.cells import Cell
from headrace.streaming.tiles import snapshot, values_of
from headrace.streaming.views import CellView

SAFETENSORS = "safetensors.torch"


class NoMemoryError(ArgumentError, RuntimeError):
    """Libraries that probe a tensor for its memory expect a RuntimeError if it has none."""


def no_memory(cell: Cell, problem: str) -> NoMemoryError:
    return NoMemoryError(
        f"The streamed weight {cell.layout.name!r} {problem}. Use .clone() for a copy in ordinary memory, or "
        "headrace.save to write the model."
    )


def owning_pointer(handle: CellView) -> Any:
    """A copy of its values for a caller that passes an address to `ctypes.cast`, whose result keeps the copy alive."""
    values = values_of(handle).detach().contiguous()
    pointer: Any = (ctypes.c_ubyte * values.nbytes).from_address(values.data_ptr())
    pointer.values = values
    return pointer


_storages: weakref.WeakValueDictionary[tuple[type, Cell, torch.dtype], Any] = weakref.WeakValueDictionary()


class EmptyStorage:
    """It tells its size and device, and is the same object for all views of a weight. It refuses everything else."""

    def __init__(self, handle: CellView, element_size: int = 1) -> None:
        self._cell, self._element_size, self.device = handle._cell, element_size, handle._cell.device
        self._nbytes = self._cell.shape.numel() * handle._dtype.itemsize
        with torch._C.DisableTorchFunctionSubclass():
            own = torch.Tensor.untyped_storage(handle)
        # PyTorch's own code tells storages apart by these.
        self._cdata, self._weak_ref = own._cdata, own._weak_ref

    @classmethod
    def of(cls, handle: CellView) -> Self:
        found: Self = _storages.setdefault((cls, handle._cell, handle._dtype), cls(handle))
        return found

    def data_ptr(self) -> int:
        """safetensors takes 0 for a tensor that shares no memory with others."""
        return 0 if calling_module() == SAFETENSORS else self._refuse()

    def nbytes(self) -> int:
        return self._nbytes

    def element_size(self) -> int:
        return self._element_size

    def size(self) -> int:
        return self._nbytes // self._element_size

    __len__ = size

    def is_shared(self) -> bool:
        return False

    def _refuse(self, *_: Any) -> Any:
        raise no_memory(self._cell, "has no storage that could be read, written or shared")

    __getitem__ = __setitem__ = __iter__ = __reduce_ex__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.UntypedStorage, name):
            raise AttributeError(name)
        return self._refuse()


class Room(EmptyStorage):
    """Memory for a weight's values, which takes up none until they are read into it."""

    def __init__(self, handle: CellView) -> None:
        super().__init__(handle)
        self._values = torch.empty(self._cell.shape.numel(), dtype=handle._dtype, device="cpu")
        self._filled_from: engine.Weight | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def data_ptr(self) -> int:
        return self._values.data_ptr()

    def fill(self) -> None:
        weight = self._cell.current_weight()
        if self._filled_from is not weight and self._nbytes:
            weight.read(0, buffer(self._values), engine_dtype(self._values.dtype), torch.get_num_threads())
            self._filled_from = weight

    def storage(self) -> Any:
        """A real one if it holds the weight's present values, and otherwise itself."""
        is_filled = self._filled_from is not None and self._filled_from is self._cell.current_weight()
        return self._values.untyped_storage() if is_filled else self


class _LateStorage(torch.UntypedStorage):
    """`torch.save` keeps every storage until its end, but has only one at a time on the CPU if they lie elsewhere."""

    handle: CellView

    def cpu(self) -> torch.UntypedStorage:
        return values_of(self.handle).cpu().contiguous().untyped_storage()


def reduce_for_torch_save(handle: CellView) -> Any:
    """What an ordinary tensor of its values would be pickled as, with those read only when they are written out."""
    if handle._dtype not in (torch.float32, torch.bfloat16, torch.float16) or not handle.is_contiguous():
        return None
    hooks: dict[int, Any] = collections.OrderedDict()
    if isinstance(handle, torch.nn.Parameter):
        return torch._utils._rebuild_parameter, (handle.detach(), handle.requires_grad, hooks)
    late = _LateStorage(handle.nbytes, device="meta")
    late.handle = snapshot(handle.detach())
    storage = torch.storage.TypedStorage(wrap_storage=late, dtype=handle._dtype, _internal=True)
    storage._fake_device = handle._cell.device
    strides = torch.empty(handle._sizes, device="meta").stride()
    view = (0, handle._sizes, strides, handle.requires_grad, hooks)
    return torch._utils._rebuild_tensor_v2, (storage, *view)
