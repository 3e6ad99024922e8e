"""Building a model without its weights."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary


class _Placement(threading.local):
    device: torch.device | None = None
    # So that a parameter that is registered twice stays one.
    moved: WeakIdKeyDictionary


_placement = _Placement()


def _place(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
    device = _placement.device
    if device is None or parameter.device == device or torch.nn.parameter.is_lazy(parameter):
        return None
    if parameter not in _placement.moved:
        kind = type(parameter) if issubclass(type(parameter), torch.nn.Parameter) else torch.nn.Parameter
        moved = torch.Tensor._make_subclass(kind, parameter.detach().to(device), parameter.requires_grad)
        moved.__dict__.update(parameter.__dict__ if kind is type(parameter) else {})
        _placement.moved[parameter] = moved
    return _placement.moved[parameter]  # type: ignore[no-any-return]


@functools.cache
def _watch_registrations() -> None:
    """The hook stays, idle: removing it could break a registration that another thread is in the middle of."""
    module_hooks.register_module_parameter_registration_hook(_place)  # type: ignore[arg-type]


@contextlib.contextmanager
def init_on_device(device: torch.device | str | int, include_buffers: bool | None = None) -> Iterator[None]:
    """Puts the parameters of modules that this thread builds on `device`, and with `include_buffers` every tensor."""
    _watch_registrations()
    outer = dict(_placement.__dict__)
    _placement.device, _placement.moved = torch.device(device), WeakIdKeyDictionary()
    try:
        with torch.device(device) if include_buffers else contextlib.nullcontext():
            yield
    finally:
        _placement.__dict__.clear()
        _placement.__dict__.update(outer)


def init_empty_weights(include_buffers: bool | None = None) -> contextlib._GeneratorContextManager[None]:
    """Modules that this thread builds inside get parameters that take no memory, for `stream` to fill.

    Buffers are real unless `include_buffers` is set, so computed ones such as rotary frequencies are right.
    """
    return init_on_device("meta", include_buffers)
