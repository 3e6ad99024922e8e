"""Building a model without its weights."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

Conversion = Callable[[torch.nn.Parameter], torch.nn.Parameter | None]


class _Registering(threading.local):
    convert: Conversion | None = None
    # So that a parameter that is registered twice stays one.
    converted: WeakIdKeyDictionary


_registering = _Registering()


def _place(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
    if _registering.convert is None or torch.nn.parameter.is_lazy(parameter):
        return None
    if parameter not in _registering.converted and (new := _registering.convert(parameter)) is not None:
        _registering.converted[parameter] = new
    return _registering.converted.get(parameter)  # type: ignore[no-any-return]


def _moved(device: torch.device, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
    if parameter.device == device:
        return None
    kind = type(parameter) if issubclass(type(parameter), torch.nn.Parameter) else torch.nn.Parameter
    moved = torch.Tensor._make_subclass(kind, parameter.detach().to(device), parameter.requires_grad)
    moved.__dict__.update(parameter.__dict__ if kind is type(parameter) else {})
    return moved


@functools.cache
def _watch_registrations() -> None:
    """The hook stays, idle: removing it could break a registration that another thread is in the middle of."""
    module_hooks.register_module_parameter_registration_hook(_place)  # type: ignore[arg-type]


@contextlib.contextmanager
def registering_as(convert: Conversion | None) -> Iterator[None]:
    """Each parameter that this thread gives to a module is replaced by what `convert` makes of it, if anything."""
    if convert is not None:
        _watch_registrations()
    outer = dict(_registering.__dict__)
    _registering.convert, _registering.converted = convert, WeakIdKeyDictionary()
    try:
        yield
    finally:
        _registering.__dict__.clear()
        _registering.__dict__.update(outer)


@contextlib.contextmanager
def init_on_device(device: torch.device | str | int, include_buffers: bool | None = None) -> Iterator[None]:
    """Puts the parameters of modules that this thread builds on `device`, and with `include_buffers` every tensor."""
    target = torch.device(device)
    with registering_as(functools.partial(_moved, target)), target if include_buffers else contextlib.nullcontext():
        yield


def init_empty_weights(include_buffers: bool | None = None) -> contextlib._GeneratorContextManager[None]:
    """Modules that this thread builds inside get parameters that take no memory, for `stream` to fill.

    Buffers are real unless `include_buffers` is set, so computed ones such as rotary frequencies are right.
    """
    return init_on_device("meta", include_buffers)
