"""Functions of PyTorch's that reach a tensor's values without the dispatcher. They get copies in place of handles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace.streaming.leases import call_with
from headrace.streaming.on_gpus import ON_GPUS
from headrace.streaming.tiles import values_of
from headrace.streaming.views import CellView


def _mapped(func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`apply_`, `map_` and `map2_`, which call a Python function for each value."""

    def ordinary(handle: CellView) -> Tensor:
        return values_of(handle).requires_grad_(handle.requires_grad)

    result: Tensor = call_with(func, (target, *args), kwargs, ordinary)
    return target.copy_(result) if isinstance(target, CellView) else result


def _number(func: Any, handle: CellView) -> Any:
    """`torch.tensor` turns a subclass's dispatch off while it reads the numbers of a list."""
    return func(handle._values() if handle.numel() == 1 else handle)


def _split(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`tensor_split` reads the places to split at straight from their memory."""
    places = {key: value if key == "input" else values_of(value) for key, value in kwargs.items()}
    return func(*args[:1], *map(values_of, args[1:]), **places)


def _rank(func: Any, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """`matrix_rank` leaves `out` unwritten if its matrix is of any subclass."""
    rank = func(*args, **kwargs)
    return rank if out is None else out.resize_(rank.shape).copy_(rank)


ON_COPIES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), _mapped),
    **dict.fromkeys((Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__, Tensor.__complex__), _number),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _split),
    torch.linalg.matrix_rank: _rank,
    **ON_GPUS,
}
