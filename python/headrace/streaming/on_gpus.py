"""Functions of PyTorch's that need help on a GPU before autograd sees them, which is earlier than dispatch."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace.streaming.leases import handles_in
from headrace.streaming.views import CellView


class _CudnnSwitch:
    """PyTorch has one switch for all threads, so it stays off until the last that needs it off has finished."""

    def __init__(self) -> None:
        self._lock, self._users, self._was_enabled = threading.Lock(), 0, True

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._was_enabled = torch._C._get_cudnn_enabled()
                torch._C._set_cudnn_enabled(False)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    torch._C._set_cudnn_enabled(self._was_enabled)


_cudnn = _CudnnSwitch()


def _device_of_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    return next(handles_in((args, tuple(kwargs.values()))))._cell.device


def _without_cudnn(func: Any, *args: Any, **kwargs: Any) -> Any:
    """cuDNN would copy all the layers' weights into one block, outside the budget. PyTorch's own cells stream them."""
    if _device_of_weights(args, kwargs).type == "cpu":
        return func(*args, **kwargs)
    with _cudnn.off():
        return func(*args, **kwargs)


def _with_indices_beside(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A look-up takes indices from the host, but autograd saves them for a kernel that does not."""
    device = _device_of_weights(args, kwargs)
    if device.type == "cpu" or not torch.is_grad_enabled():
        return func(*args, **kwargs)

    def moved(value: Any) -> Any:
        is_index = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
        return value.to(device) if is_index and not isinstance(value, CellView) and value.is_cpu else value

    return func(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})


ON_GPUS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _without_cudnn),
    **dict.fromkeys(
        (torch.nn.functional.embedding, torch.embedding, torch.index_select, torch.Tensor.index_select),
        _with_indices_beside,
    ),
}
