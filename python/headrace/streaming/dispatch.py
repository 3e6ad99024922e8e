"""Chooses how each operator runs on handles: as a view, from metadata alone, in parts, or on leases."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from headrace.errors import ArgumentError
from headrace.origins import is_quantized
from headrace.streaming import collectives, fused, lists, products, reductions
from headrace.streaming.callers import called_from
from headrace.streaming.convolutions import CONVOLUTIONS
from headrace.streaming.elementwise import all_agree, elementwise, is_elementwise
from headrace.streaming.leases import (
    Arguments,
    Keywords,
    LeasedCall,
    call_with,
    handles_in,
    refuse_reshaping,
    written_handles,
    written_places,
)
from headrace.streaming.moves import with_its_model
from headrace.streaming.reinterpreted import REINTERPRETING_VIEWS, reinterpret
from headrace.streaming.row_edits import ROW_EDITS
from headrace.streaming.tiles import tensors_in, tile_values, values_of
from headrace.streaming.views import CellView, span_of

aten = torch.ops.aten

# A route returns None for arguments that it does not take, and the operator then runs on leases.
Route = Callable[..., Any]

_CASTABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_NEED_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
# Their arguments count from the start of the whole weight, and not of the view that they are given.
_NEED_THE_STORAGE = {aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias_copy}


def _unwatched() -> Any:
    """For work on meta tensors, which a tracer must not record."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def _same_view(handle: CellView) -> CellView:
    return handle._viewed(handle._sizes, handle._strides, handle._offset)


def _transposed(handle: CellView) -> CellView | None:
    return handle._viewed(handle._sizes[::-1], handle._strides[::-1], handle._offset) if handle.dim() <= 2 else None


def _swapped(handle: CellView, first: int, second: int) -> Any:
    sizes, strides = list(handle._sizes), list(handle._strides)
    if not all(-len(sizes) <= dim < len(sizes) for dim in (first, second)):
        return _view(aten.transpose.int, handle, first, second)
    for each in (sizes, strides):
        each[first], each[second] = each[second], each[first]
    return handle._viewed(sizes, strides, handle._offset)


def _view(func: Any, handle: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(handle, CellView):
        return None
    with _unwatched():
        result = call_with(func, (handle, *args), kwargs, CellView._on_meta)
    if isinstance(result, torch.Tensor):
        return handle._viewed(result.shape, result.stride(), int(result.storage_offset()))
    return [handle._viewed(part.shape, part.stride(), part.storage_offset()) for part in result]


def _without_values(func: Any, handle: CellView, *args: Any, **kwargs: Any) -> Any:
    like = torch.empty_strided(
        handle._sizes,
        handle._strides,
        dtype=handle._dtype,
        device=handle.device if handle._cell.is_traced else "meta",
    )
    return func(like, *args, **(kwargs | {"device": kwargs.get("device") or handle.device}))


def _on_whole_copies(func: Any, *args: Any, **kwargs: Any) -> Any:
    def copy_of(handle: CellView) -> torch.Tensor:
        whole = handle._cell.read(0, handle._cell.shape.numel(), handle._dtype)
        return whole.as_strided(handle._sizes, handle._strides, handle._offset)

    return call_with(func, args, kwargs, copy_of)


def _reshaped_in_place(func: Any, target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A handle's sizes and strides are fixed, so only a call that changes neither is taken."""
    if not isinstance(target, CellView):
        return call_with(func, (target, *args), kwargs, lambda other: other.new_empty(other._sizes))
    with _unwatched():
        like = torch.utils._pytree.tree_map_only(torch.Tensor, lambda other: other.to("meta"), args)
        after = func(target._on_meta(), *like, **kwargs)
    if (after.shape, after.stride(), after.storage_offset()) != (target._sizes, target._strides, target._offset):
        refuse_reshaping(func, target)
    return target


def _set_(*args: Any, **kwargs: Any) -> None:
    raise ArgumentError(
        f"The streamed weight {next(handles_in(args))._cell.layout.name!r} has no memory that set_ could share. "
        "Assign to its .data, or pass its .clone()."
    )


def _is_set_to(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (isinstance(a, CellView) and isinstance(b, CellView)):
        return False
    return (a._cell, a._sizes, a._strides, a._offset) == (b._cell, b._sizes, b._strides, b._offset)


def _clone(handle: CellView, memory_format: torch.memory_format | None = None) -> torch.Tensor:
    with _unwatched():
        wanted = aten.clone(handle._on_meta(), memory_format=memory_format)
    values = values_of(handle)
    return values if values.stride() == wanted.stride() else aten.clone(values, memory_format=memory_format)


def _stays_packed(handle: CellView) -> bool:
    """Whether a quantized weight is being cast along with its whole model.

    A cast of one tensor keeps the rounding of the dtype that it showed. For a model that would dequantize every weight.
    """
    if handle._cell.is_traced or not is_quantized(handle._cell.layout.format):
        return False
    casters = torch.nn.Module._apply, getattr(sys.modules.get("peft"), "prepare_model_for_kbit_training", None)
    return any(caster and called_from(caster, 12) for caster in casters)


def _to_copy(handle: CellView, **options: Any) -> torch.Tensor:
    with _unwatched():
        wanted = aten._to_copy(handle._on_meta(), **(options | {"device": "meta", "pin_memory": False}))
    device = options.get("device") or handle.device
    moves = device.type != handle.device.type or device.index not in (None, handle.device.index or 0)
    if moves and not handle._cell.is_traced and (elsewhere := with_its_model(handle, device)) is not None:
        is_as_wanted = (wanted.dtype, wanted.stride()) == (handle._dtype, handle._strides)
        return elsewhere if is_as_wanted else _to_copy(elsewhere, **(options | {"device": elsewhere.device}))
    if device.type == "meta":
        return wanted  # type: ignore[no-any-return]
    if moves or options.get("pin_memory") or wanted.dtype not in _CASTABLE:
        return aten._to_copy(values_of(handle), **options)  # type: ignore[no-any-return]
    if (
        handle._dtype in _CASTABLE
        and wanted.stride() == handle._strides
        and (handle._holds_exactly() or _stays_packed(handle))
    ):
        return handle._forked(wanted.dtype)
    values: torch.Tensor = aten._to_copy(values_of(handle), **options)
    return handle._adopting(values) if not handle._cell.is_traced and handle._covers_cell() else values


def _copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, CellView):
        in_tiles = elementwise(aten.copy_.default, target, source)
        return target.copy_(values_of(source)) if in_tiles is None else in_tiles
    if target._cell.is_traced or not target._is_whole():
        return elementwise(aten.copy_.default, target, source)
    # Whole values would have to be made outside the budget, if the source is a weight or needs converting.
    source = source if isinstance(source, torch.Tensor) else torch.tensor(source, dtype=target._dtype)
    is_ready = not isinstance(source, CellView) and (source.shape, source.dtype) == (target._sizes, target._dtype)
    if not is_ready and tile_values([target]) and elementwise(aten.copy_.default, target, source) is not None:
        return target
    target._cell.write(values_of(source).to(target._dtype).expand(target._sizes))
    return target


def _functional_form(func: Any) -> Any:
    """The overload that returns what this one writes to its `out=` arguments, or None."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    others = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((each for each in others if not each._schema.is_mutable and inputs(each) == inputs(func)), None)


def _into(route: Route, names: list[str], *args: Any, **kwargs: Any) -> Any:
    """An operator with `out=` takes its functional form's route. Any `out` that needs checking is for PyTorch."""
    outs = [kwargs.pop(name) for name in names]
    if not any(True for _ in handles_in(args)) or (result := route(*args, **kwargs)) is None:
        return None
    pairs = list(zip(outs, tensors_in(result), strict=True))
    for out, values in pairs:
        can_resize = out.numel() == 0 and not isinstance(out, CellView)
        if (out.dtype, out.device) != (values.dtype, values.device) or not (out.shape == values.shape or can_resize):
            return None
    for out, values in pairs:
        (out if out.shape == values.shape else out.resize_(values.shape)).copy_(values)
    return outs[0] if len(outs) == 1 else tuple(outs)


def _decomposed(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_SPECIAL: dict[Any, Route] = {
    aten.detach.default: _same_view,
    aten.alias.default: _same_view,
    aten.t.default: _transposed,
    aten.transpose.int: _swapped,
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy_,
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
    aten.is_set_to.default: _is_set_to,
    aten.is_pinned.default: lambda *_: False,
    aten.equal.default: functools.partial(all_agree, aten.equal.default),
    aten.allclose.default: functools.partial(all_agree, aten.allclose.default),
    aten.cat.default: lists.concatenate,
    aten.stack.default: lists.stack,
    **products.PRODUCTS,
    **fused.FUSED,
    **CONVOLUTIONS,
    **ROW_EDITS,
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
    if func in REINTERPRETING_VIEWS:
        return functools.partial(reinterpret, func)
    if (func.is_view and func.namespace == "aten") or func is aten._unsafe_view.default:
        return functools.partial(_view, func)
    if func.overloadpacket is aten.set_:
        return _set_
    if torch.Tag.inplace_view in func.tags:
        return functools.partial(_reshaped_in_place, func)
    if collectives.is_collective(func):
        return functools.partial(collectives.on_copies, func)
    if lists.treats_each_alone(func):
        return lists.one_at_a_time(func)
    if is_elementwise(func):
        return functools.partial(elementwise, func)
    if reductions.is_reduction(func):
        return functools.partial(reductions.reduce, func)
    if outs := [each.name for each in func._schema.arguments if each.is_out]:
        functional = _functional_form(func)
        route = None if functional is None else route_of(functional)
        return None if route is None else functools.partial(_into, route, outs)
    if func.overloadpacket in _NEED_THE_STORAGE:
        return functools.partial(_on_whole_copies, func)
    return None


def _fetched(handle: CellView, after: torch.Tensor | None) -> torch.Tensor:
    cell: Any = handle._cell
    flat = cell.read(handle._offset, span_of(handle._sizes, handle._strides), handle._dtype, after)
    return flat.as_strided(handle._sizes, handle._strides)  # type: ignore[no-any-return]


def _in_a_graph(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    if written_handles(func, args, kwargs):
        raise ArgumentError(f"{func} edits a streamed weight, which compiled code cannot do. Do it outside that code.")
    after = next((value for value in args if isinstance(value, torch.Tensor) and not isinstance(value, CellView)), None)
    return call_with(func, args, kwargs, lambda handle: _fetched(handle, after))


def _by_a_source(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Also parts the weights that the operator edits from sources that cannot be edited."""
    first: Any = args[0] if args else None
    first = first[0] if type(first) is list and len(first) == 1 else first
    source = first._cell.source if isinstance(first, CellView) else None
    if source is not None and (result := source.shortcut(func, first, args[1:], kwargs)) is not None:
        return result
    for handle in written_handles(func, args, kwargs) if written_places(func) else ():
        if handle._cell.source is not None and handle._cell.source.is_left_by_edits:
            handle._cell.leave_source()
    return None


def dispatch(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    route, result = route_of(func), _by_a_source(func, args, kwargs)
    if result is None and route is not None:
        result = route(*args, **kwargs)
    if result is None and getattr(route, "func", None) is not _decomposed:
        if not next(handles_in((args, tuple(kwargs.values()))))._cell.is_traced:
            return LeasedCall(func, args, kwargs).run()
        return _in_a_graph(func, args, kwargs)
    return result if func._schema.returns else None
