"""The functions that a model calls for every token, without the dispatcher's several trips into Python.

A shortcut gives what the dispatcher would have given, or None. It applies only when no gradient is needed and nothing
else in PyTorch wants to see the operators. `native_shortcut` has those that need no Python at all: products,
arithmetic with small vectors, and calls whose weights a device holds whole. Those in `SHORTCUTS` run with
`__torch_function__` turned off.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from headrace._native import engine
from headrace.streaming import fused
from headrace.streaming.callers import calling_module, calling_object
from headrace.streaming.cells import ACTIVATION_DTYPES
from headrace.streaming.device_experts import ChosenExperts
from headrace.streaming.leases import Arguments, Keywords
from headrace.streaming.views import CellView

# These neither write to their arguments nor return views of them.
_READ_ONLY = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("add", "sub", "mul", "div")),
    *(Tensor.__add__, Tensor.__radd__, Tensor.__sub__, Tensor.__mul__, Tensor.__rmul__, Tensor.__truediv__),
    *(getattr(owner, name) for owner in (torch, functional) for name in ("layer_norm", "rms_norm", "group_norm")),
    *(getattr(functional, f"{kind}{n}d") for kind in ("conv", "conv_transpose") for n in (1, 2, 3)),
    *(functional.linear, torch.addmm, torch._grouped_mm),
}
# Each asks whether some part of PyTorch wants to see operators, and has beside it the answer when none does.
_PROBES: list[tuple[Callable[[], Any], Any]] = [
    (torch._C._is_any_autocast_enabled, False),
    (torch._C._len_torch_dispatch_stack, 0),
    (partial(torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch), False),
    (torch._C._are_functorch_transforms_active, False),
    (torch._C._is_tracing, False),
    (partial(getattr, forward_ad, "_current_level"), -1),
]

_shortcuts = engine.Shortcuts(fused.kernels, torch, _READ_ONLY, _PROBES)
native_shortcut, _is_watched = _shortcuts.call, _shortcuts.is_watched
# Autocast does nothing to a look-up.
_look_ups = engine.Shortcuts(fused.kernels, torch, {torch.index_select}, _PROBES[1:])
_is_watched_but_for_autocast = _look_ups.is_watched


def _has_own_weight(handle: CellView) -> bool:
    """It is neither sharded nor traced."""
    return handle._cell.on_host is not None or handle._cell.on_device is not None


def _linear(func: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    """For a weight that is sharded, or that computes on a device."""
    x, bias = args[0] if args else None, args[2] if len(args) > 2 else None
    if kwargs or type(x) is not Tensor or _is_watched(args):
        return None
    if bias is None or type(bias) is Tensor or isinstance(bias, CellView):
        return fused.multiply(x, args[1], bias, True)
    return None


def _embedding(func: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    indices, table = args
    if not kwargs or kwargs.get("max_norm") is not None or type(indices) is not Tensor or _is_watched((indices,)):
        return None
    if len(table._sizes) != 2 or not fused.is_ordinary(indices, table):
        return None
    padding, count = kwargs.get("padding_idx"), table._sizes[0]
    if padding is not None and not -count <= padding < count:
        return None
    if not _is_watched(args):
        return fused.rows(table, indices) if _has_own_weight(table) else None
    is_usual = isinstance(table, torch.nn.Parameter) and not (kwargs.get("sparse") or kwargs.get("scale_grad_by_freq"))
    source = table._cell.source if is_usual else None
    return source and source.look_up(table, indices, -1 if padding is None else padding % count)


def _chosen_experts(func: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    """On an accelerator, transformers decodes with `torch.bmm(stack[ids], x)`."""
    stack, ids = args
    if not isinstance(stack, CellView) or not isinstance(ids, Tensor) or isinstance(ids, CellView):
        return None
    pipeline = stack._cell.on_device
    if pipeline is None or calling_module(2) != "transformers.integrations.moe" or _is_watched_but_for_autocast(args):
        return None
    if ids.dim() != 1 or ids.dtype is not torch.int64 or stack._dtype not in ACTIVATION_DTYPES or not stack._sizes:
        return None
    # With room to spare, the copies cost less than waiting for the router's choice does.
    if len(stack._sizes) < 3 or 16 * len(ids) * stack._strides[0] * stack._dtype.itemsize <= pipeline.budget_bytes:
        gathered = _look_ups.call(torch.index_select, (stack, 0, ids.to(pipeline.device)), None)
        if gathered is not None:
            return gathered
    return (
        ChosenExperts(stack, ids, _is_watched_but_for_autocast)
        if len(stack._sizes) == 3 and stack._is_whole()
        else None
    )


def _cast(func: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    """The result is a handle, as it is by the dispatcher: that is how `Module.to` keeps a model streamed."""
    if kwargs or len(args) != (2 if func is Tensor.to else 1):
        return None
    handle, dtype = args[0], args[1] if func is Tensor.to else torch.float32
    if type(dtype) is not torch.dtype or not _has_own_weight(handle) or _is_watched(args):
        return None
    if dtype is handle._dtype:
        return handle
    can_cast = dtype in ACTIVATION_DTYPES and handle._dtype in ACTIVATION_DTYPES
    return handle._forked(dtype) if can_cast and handle._strides == (1,) and handle._holds_exactly() else None


def _attribute(func: Any, args: Arguments, kwargs: Keywords | None) -> Any:
    return None if torch._C._is_tracing() else func(args[0])


# Each is told of an optimizer, and of a handle that it is being given.
optimizer_watchers: set[Callable[[torch.optim.Optimizer, CellView], None]] = set()
_ADD_GROUP = inspect.unwrap(torch.optim.Optimizer.add_param_group)


def _is_leaf(func: Any, args: Arguments, kwargs: Keywords | None) -> None:
    """An optimizer asks this of each parameter that it takes, and there is no other sign of that."""
    if (optimizer := calling_object(_ADD_GROUP, 4)) is not None:
        for watcher in optimizer_watchers:
            watcher(optimizer, args[0])


_ATTRIBUTES = (getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device", "ndim", "requires_grad"))

SHORTCUTS: dict[Any, Callable[[Any, Arguments, Keywords | None], Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    Tensor.__getitem__: _chosen_experts,
    Tensor.is_leaf.__get__: _is_leaf,  # type: ignore[attr-defined]
    Tensor.to: _cast,
    Tensor.float: _cast,
    **dict.fromkeys(_ATTRIBUTES, _attribute),
}
