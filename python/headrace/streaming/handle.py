"""The tensor subclass that stands for a weight."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from headrace._native import engine, keep_from_dynamo
from headrace._source_digest import source_digest
from headrace.errors import ArgumentError
from headrace.streaming import spawning
from headrace.streaming.assignment import own_copies, watch_assignments
from headrace.streaming.callers import called_from, calling_functions, calling_module
from headrace.streaming.cells import cell_of
from headrace.streaming.dispatch import dispatch
from headrace.streaming.exports import guard_exports, refuse_export
from headrace.streaming.leases import handles_in
from headrace.streaming.moves import GROUP_OFFLOADING, OF_ACCELERATE, follow_group
from headrace.streaming.shortcuts import SHORTCUTS, native_shortcut
from headrace.streaming.storages import (
    SAFETENSORS,
    EmptyStorage,
    NoMemoryError,
    Room,
    no_memory,
    owning_pointer,
    reduce_for_torch_save,
)
from headrace.streaming.tiles import values_of
from headrace.streaming.undispatched import ON_COPIES
from headrace.streaming.views import CellView

_Key, _exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard

_OWN_FIELDS = ("_id", "_cell", "_sizes", "_strides", "_offset", "_dtype")


def _unflatten(inner: dict[str, torch.Tensor], context: Any, sizes: Any, strides: Any) -> "Handle":
    id_tensor, (dtype, offset, shape, device) = inner["_id"], context
    if type(id_tensor) is torch.Tensor and not id_tensor.is_meta and not torch._is_functional_tensor(id_tensor):
        return Handle.make(id_tensor, cell_of(id_tensor), sizes, strides, offset, dtype)
    from headrace.streaming.traced import TracedCell

    traced: Any = TracedCell(id_tensor, shape, device)
    return Handle.make(id_tensor, traced, list(map(int, sizes)), list(map(int, strides)), offset, dtype)


def _only_compares_addresses(module: str) -> bool:
    """These find tied weights by their addresses. They get something that compares alike, and is no pointer."""
    return module.startswith("peft.") or module in (*OF_ACCELERATE, "transformers.trainer")


class _ForTheCompiler:
    """A static method that `Module.to` does not see. That would otherwise swap the parameter for another, which drops
    its hooks and attributes, and fails while a graph refers to it. As it is, it assigns to `.data`."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None and called_from(torch.nn.Module._apply, 3):
            raise AttributeError("__tensor_unflatten__")
        return _unflatten


class Handle(CellView):
    """A weight with its true shape and compute dtype, whose values are fetched by each operation that needs them."""

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **_: Any) -> Any:
        """accelerate makes a parameter again by calling its type, with its attributes. Handles come from `make`."""
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not is_dynamo_compiling() and (result := native_shortcut(func, args, kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            if not is_compiling() and (shortcut := SHORTCUTS.get(func)) is not None:
                result = shortcut(func, args, kwargs)
                if result is not None:
                    return result
            if func is torch.Tensor.detach and called_from(torch.nn.Module._save_to_state_dict, 1):
                return StateEntry.of(func(*args))
            if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():  # type: ignore[attr-defined]
                refuse_export("ONNX", next(handles_in((args, tuple((kwargs or {}).values())))))
            if func in _OVERRIDDEN:
                return getattr(args[0], _OVERRIDDEN[func])(*args[1:], **(kwargs or {}))
            if func in ON_COPIES:
                return ON_COPIES[func](func, *args, **(kwargs or {}))
            # Below torch.func's transforms, nothing shows any more that a gradient is being taken.
            if not is_compiling() and torch._C._are_functorch_transforms_active():
                return engine.call_exactly(lambda: func(*args, **(kwargs or {})))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # PyTorch has turned these two keys off, and a kernel that conjugates a tensor of its own needs them.
        with torch._C.DisableTorchFunctionSubclass(), _exclude(_Key.Conjugate, False), _exclude(_Key.Negative, False):
            return dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # To lower an exported program, PyTorch makes a parameter of the id, which means nothing in another process.
        if calling_module() == "torch._functorch._aot_autograd.subclass_parametrization":
            refuse_export("A decomposed program", self)
        return ["_id"], (self._dtype, self._offset, self._cell.shape, self._cell.device)

    __tensor_unflatten__ = _ForTheCompiler()

    def _stable_hash_for_caching(self) -> str:
        return repr((source_digest(), self._sizes, self._strides, self.requires_grad, self.__tensor_flatten__()))

    @property
    def data(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            alias: Handle = torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]
        if is_compiling() or calling_module() != GROUP_OFFLOADING:
            return alias
        # Its file must hold the true values, for runs without headrace. Its copies in memory need none.
        is_saved = any(name == "_offload_to_disk" for _, name in calling_functions(2))
        return StateEntry.of(alias) if is_saved else alias.new_empty(0)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if calling_module() == GROUP_OFFLOADING:
            values = follow_group(self, values)
        if values is self:
            return
        if self._cell.source and self._cell.source.takes_assignment(self, values):
            return
        if values.device != self._cell.device and not isinstance(values, Handle):
            raise ArgumentError(
                f"The streamed weight {self._cell.layout.name!r} computes on {self._cell.device}, and cannot take "
                f"values on {values.device}. Move the whole model there first, with .to('{values.device}')."
            )
        if not isinstance(values, Handle):
            values = self._adopting(values)
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.__dict__.update({name: values.__dict__[name] for name in _OWN_FIELDS})

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this tensor."""
        return {name: value for name, value in self.__dict__.items() if name not in (*_OWN_FIELDS, "_room")}

    def _in_memory(self) -> torch.Tensor | None:
        """An ordinary tensor that shares its values, if it stands for a gradient or a moment. A weight has none."""
        cell = self._cell
        flat = cell.source.memory(cell) if cell.source else None
        if flat is None or flat.dtype != self._dtype:
            return None
        return flat.as_strided(self._sizes, self._strides, self._offset)

    def _as_ordinary(self) -> torch.Tensor:
        values = values_of(self)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._cell.is_traced:  # PyTorch 2.11 pickles a graph's inputs to make the key of its cache.
            return str, (self._stable_hash_for_caching(),)
        if spawning.is_starting_a_process():
            return spawning.reduce_handle(self, Handle, self._attributes())
        if called_from(torch.serialization._save, 2) and (late := reduce_for_torch_save(self)) is not None:
            return late
        return self._as_ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        twin = memo[id(self)] = self._forked(self._dtype).requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        twin.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return twin  # type: ignore[return-value]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Handle({self._sizes}, {self._dtype})" if self._cell.is_traced else repr(self._as_ordinary())

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if (shared := self._in_memory()) is not None:
            return shared.numpy(force=force)
        values = self._as_ordinary().numpy(force=force)
        if not force:  # Writing to this copy could not reach the weight.
            values.flags.writeable = False
        return values

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        shared = None if copy else self._in_memory()
        return (self._as_ordinary() if shared is None else shared).__array__(dtype)

    def __dlpack__(self, **options: Any) -> Any:
        shared = self._in_memory()
        return (self._as_ordinary() if shared is None else shared).__dlpack__(**options)

    def data_ptr(self) -> int:
        if (caller := calling_module()) == SAFETENSORS:
            return owning_pointer(self)  # type: ignore[no-any-return]
        if _only_compares_addresses(caller):
            return (self._cell.number, self._offset)  # type: ignore[return-value]
        if (shared := self._in_memory()) is not None:
            return shared.data_ptr()
        raise no_memory(self._cell, "has no address")

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> Any:
        only_compares = calling_module().startswith((SAFETENSORS, "torch."))
        shared = None if only_compares else self._in_memory()
        return EmptyStorage.of(self) if shared is None else shared.untyped_storage()

    def storage(self) -> Any:
        return EmptyStorage(self, self._dtype.itemsize)

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        raise NoMemoryError(
            f"The streamed weight {self._cell.layout.name!r} has no memory that processes could share. Leave this "
            "call out: a process that is given the model streams it too, though it does not see later edits."
        )

    def as_subclass(self, cls: Any) -> Any:
        if isinstance(self, cls) and cls is not torch.nn.Parameter:
            return self.view_as(self)
        raise no_memory(self._cell, f"has no memory that a {cls.__name__} could share")


class StateEntry(Handle):
    """A handle in a state dict. Code that saves one asks for its address, so it is read then, into memory that lasts as
    long as the entry does. Writing there does not reach the weight."""

    @staticmethod
    def of(handle: Handle) -> Handle:
        if not handle._cell.is_traced:
            handle.__class__ = StateEntry
        return handle

    @property
    def __tensor_flatten__(self) -> Any:
        """Savers would take the id for the data."""
        raise AttributeError("__tensor_flatten__")

    def clone(self, **options: Any) -> torch.Tensor:
        values = super().clone(**options)
        own_copies.add(values.untyped_storage())
        return values

    def untyped_storage(self) -> Any:
        self._room = Room.of(self)
        return self._room.storage()

    def data_ptr(self) -> int:
        if calling_module() in OF_ACCELERATE:
            return (self._cell.number, self._offset)  # type: ignore[return-value]
        room = self._room = Room.of(self)
        if self._cell.device.type == "cpu":  # Savers move any other to the CPU first, and only compare its address.
            room.fill()
        return room.data_ptr() + self._offset * self._dtype.itemsize


# PyTorch's own versions of these reach for the memory, past dispatch. They may be called on the class, as in
# `torch.Tensor.tolist(weight)`.
_OVERRIDDEN = {
    getattr(torch.Tensor, name): name
    for name in (
        *("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr"),
        *("storage", "untyped_storage", "is_shared", "share_memory_"),
    )
    if hasattr(torch.Tensor, name)
}

keep_from_dynamo(Handle.__torch_function__, Handle.__torch_dispatch__)
watch_assignments()
guard_exports()
