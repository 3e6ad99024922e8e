"""Chooses how each operator runs on handles: as a view, fused, from metadata alone, or on leases."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from headrace.errors import ArgumentError
from headrace.streaming import fused
from headrace.streaming.cells import Cell, CellView
from headrace.streaming.edits import edit_in_panels, is_pointwise_edit
from headrace.streaming.leases import Arguments, Keywords, LeasedCall, call_with, handles_in, written_handles

aten = torch.ops.aten

# A route returns None for arguments that it does not take, and the operator then runs on leases.
Route = Callable[..., Any]

_CASTABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_NEED_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
# Their results would need more than sizes and strides to describe.
_REINTERPRETING_VIEWS = {
    *(aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default),
    *(aten._conj.default, aten._neg_view.default),
}


def _unwatched() -> Any:
    """For work on meta tensors, which a tracer must not record."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def _same_view(handle: CellView) -> CellView:
    return handle._viewed(handle._sizes, handle._strides, handle._offset)


def _transposed(handle: CellView) -> CellView | None:
    return handle._viewed(handle._sizes[::-1], handle._strides[::-1], handle._offset) if handle.dim() <= 2 else None


def _view(func: Any, handle: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(handle, CellView):
        return None
    with _unwatched():
        result = call_with(func, (handle, *args), kwargs, CellView._stand_in)
    if isinstance(result, torch.Tensor):
        return handle._viewed(result.shape, result.stride(), int(result.storage_offset()))
    return [handle._viewed(part.shape, part.stride(), part.storage_offset()) for part in result]


def _without_values(func: Any, handle: CellView, *args: Any, **kwargs: Any) -> Any:
    like = torch.empty_strided(
        handle._sizes,
        handle._strides,
        dtype=handle._dtype,
        device="meta" if isinstance(handle._cell, Cell) else handle.device,
    )
    return func(like, *args, **(kwargs | {"device": kwargs.get("device") or handle.device}))


def _on_a_copy(func: Any, *args: Any, **kwargs: Any) -> Any:
    """For results that are as large as the weight, and the caller's anyway."""
    return call_with(func, args, kwargs, CellView._values)


def _clone(handle: CellView, memory_format: torch.memory_format | None = None) -> torch.Tensor:
    with _unwatched():
        wanted = aten.clone(handle._stand_in(), memory_format=memory_format)
    values = handle._values()
    return values if values.stride() == wanted.stride() else aten.clone(values, memory_format=memory_format)


def _to_copy(handle: CellView, **options: Any) -> torch.Tensor:
    with _unwatched():
        wanted = aten._to_copy(handle._stand_in(), **(options | {"device": "meta", "pin_memory": False}))
    device = options.get("device") or handle.device
    if device.type == "meta":
        return wanted  # type: ignore[no-any-return]
    moves = device.type != handle.device.type or device.index not in (None, handle.device.index or 0)
    if moves or options.get("pin_memory") or wanted.dtype not in _CASTABLE:
        return aten._to_copy(handle._values(), **options)  # type: ignore[no-any-return]
    if handle._dtype in _CASTABLE and wanted.stride() == handle._strides and handle._holds_exactly():
        return handle._forked(wanted.dtype)
    values: torch.Tensor = aten._to_copy(handle._values(), **options)
    return handle._adopting(values) if isinstance(handle._cell, Cell) and handle._covers_cell() else values


def _copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor | None:
    if not isinstance(target, CellView):
        return target.copy_(source._values())
    if not (isinstance(target._cell, Cell) and target._is_whole()):
        return edit_in_panels(aten.copy_.default, target, source)
    # The old values are not needed, so the weight need not fit in the budget.
    values = source._values() if isinstance(source, CellView) else source
    target._cell.write(values.to(target._dtype).expand(target._sizes))
    return target


def _one_at_a_time(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A `_foreach` operator would otherwise need all its weights at once."""
    count = len(args[0])
    if count < 2 or any(isinstance(value, torch.Tensor) and value.dim() for value in args) or "out" in kwargs:
        return None
    parts = [
        func(*(value[index : index + 1] if isinstance(value, list) else value for value in args), **kwargs)
        for index in range(count)
    ]
    return [tensor for part in parts for tensor in part or ()]


def _decomposed(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_SPECIAL: dict[Any, Route] = {
    aten.detach.default: _same_view,
    aten.alias.default: _same_view,
    aten.t.default: _transposed,
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_,
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
    **fused.FUSED,
}


@functools.cache
def route_of(func: Any) -> Route | None:
    name = func.name()
    if func in _SPECIAL:
        return _SPECIAL[func]
    if name == "transformers::grouped_mm_fallback":
        return fused.grouped_mm
    if func.overloadpacket in _NEED_NO_VALUES and not func._schema.is_mutable:
        return functools.partial(_without_values, func)
    # Under inference_mode these arrive whole.
    if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
        return functools.partial(_decomposed, func)
    if func in _REINTERPRETING_VIEWS:
        return functools.partial(_on_a_copy, func)
    if (func.is_view and func.namespace == "aten") or func is aten._unsafe_view.default:
        return functools.partial(_view, func)
    if name.startswith("aten::_foreach_"):
        return functools.partial(_one_at_a_time, func)
    if func._schema.is_mutable and is_pointwise_edit(func):
        return functools.partial(edit_in_panels, func)
    return None


def _in_a_graph(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    from headrace.streaming.traced import fetched

    if written_handles(func, args, kwargs):
        raise ArgumentError(f"{func} edits a streamed weight, which compiled code cannot do. Do it outside that code.")
    after = next((value for value in args if isinstance(value, torch.Tensor) and not isinstance(value, CellView)), None)
    return call_with(func, args, kwargs, lambda handle: fetched(handle, after))


def dispatch(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    route = route_of(func)
    result = None if route is None else route(*args, **kwargs)
    if result is None and getattr(route, "func", None) is not _decomposed:
        if isinstance(next(handles_in((args, tuple(kwargs.values()))))._cell, Cell):
            return LeasedCall(func, args, kwargs).run()
        return _in_a_graph(func, args, kwargs)
    return result if func._schema.returns else None
