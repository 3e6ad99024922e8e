"""The tensor subclass that stands for a weight."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.functional import linear

import headrace
from headrace._native import keep_from_dynamo
from headrace.errors import ArgumentError
from headrace.streaming import fused
from headrace.streaming.cells import Cell, CellView, cell_of
from headrace.streaming.dispatch import dispatch

_OWN_FIELDS = ("_id", "_cell", "_sizes", "_strides", "_offset", "_dtype")


def _linear_alone(x: Any, weight: Any, bias: Any = None) -> Any:
    """`linear` without the dispatcher's four trips into Python, where nothing else wants to see those."""
    if type(x) is not torch.Tensor or not (bias is None or type(bias) in (Handle, torch.Tensor)):
        return None
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (x, weight, bias)):
        return None
    if (
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return None
    return fused.multiply(x, weight, bias, transposed=True)


class Handle(CellView):
    """A weight with its true shape and compute dtype, whose values are fetched by each operation that needs them."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is linear and not kwargs and not torch.compiler.is_compiling():
                result = _linear_alone(*args)
                if result is not None:
                    return result
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_id"], (self._dtype, self._offset, self._cell.shape)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Any, sizes: Any, strides: Any) -> "Handle":
        id_tensor, (dtype, offset, shape) = inner["_id"], context
        if type(id_tensor) is torch.Tensor and not id_tensor.is_meta and not torch._is_functional_tensor(id_tensor):
            return Handle.make(id_tensor, cell_of(id_tensor), sizes, strides, offset, dtype)
        from headrace.streaming.traced import TracedCell

        traced: Any = TracedCell(id_tensor, shape)
        return Handle.make(id_tensor, traced, list(map(int, sizes)), list(map(int, strides)), offset, dtype)

    def _stable_hash_for_caching(self) -> str:
        """The compiler's cache knows nothing of the code that dispatches, so the version stands for it."""
        return repr((headrace.__version__, self._sizes, self._strides, self.requires_grad, self.__tensor_flatten__()))

    @property
    def data(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if self._cell.takes_in_place(values):
            self.detach().copy_(values.detach())
            return
        if not isinstance(values, Handle):
            if values.device.type != "cpu":
                raise ArgumentError(
                    f"The streamed weight {self._cell.layout.name!r} computes on the CPU, and cannot move to "
                    f"{values.device}. Load the model without headrace to use that device."
                )
            values = self._adopting(values)
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.__dict__.update({name: values.__dict__[name] for name in _OWN_FIELDS})

    def _as_ordinary(self) -> torch.Tensor:
        values = self._values()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        twin = memo[id(self)] = self._forked(self._dtype).requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        twin.__dict__.update({k: copy.deepcopy(v, memo) for k, v in self.__dict__.items() if k not in _OWN_FIELDS})
        return twin  # type: ignore[return-value]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_ordinary()) if isinstance(self._cell, Cell) else f"Handle({self._sizes}, {self._dtype})"

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self._as_ordinary().numpy(force=force)
        # Writing to this copy could not reach the weight.
        values.flags.writeable = force
        return values

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self._as_ordinary().__array__(dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._as_ordinary().__dlpack__(**options)

    def data_ptr(self) -> int:
        raise ArgumentError(
            f"The streamed weight {self._cell.layout.name!r} has no address. Use .clone() for a copy that has one, "
            "or headrace.save to write the model."
        )


keep_from_dynamo(Handle.__torch_function__, Handle.__torch_dispatch__)
