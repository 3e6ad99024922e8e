"""Operators on lists of tensors, which would otherwise need all their weights at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace.streaming import reductions
from headrace.streaming.elementwise import elementwise, is_elementwise
from headrace.streaming.leases import replace_handles
from headrace.streaming.tiles import is_strided, snapshot, tile_values, values_of
from headrace.streaming.views import CellView

aten = torch.ops.aten

_PREFIXES = ("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd", "aten::_fused_adagrad", "aten::_amp_foreach_")


def treats_each_alone(func: Any) -> bool:
    name: str = func.name()
    return name.startswith(_PREFIXES) and len(func._schema.returns) <= 1


def _route_for_one(func: Any) -> Callable[..., Any]:
    if func is aten._foreach_max.default:
        return lambda tensors: _listed(reductions.reduce(aten.max.default, tensors[0]))
    if func is aten._foreach_norm.Scalar:
        norm = aten.linalg_vector_norm.default
        return lambda tensors, ord=2, dtype=None: _listed(reductions.reduce(norm, tensors[0], ord, dtype=dtype))
    if func.name().startswith("aten::_fused_") and is_elementwise(func):
        return functools.partial(_fused_step, func)
    return functools.partial(elementwise, func) if is_elementwise(func) else lambda *_, **__: None


def _fused_step(func: Any, weights: Any, gradients: Any, *state: Any, **options: Any) -> Any:
    """Only one handle can be edited in parts, so a gradient and a state that rest on a disk are stepped as copies."""
    copies: list[tuple[CellView, torch.Tensor]] = []

    def copied(handle: CellView) -> torch.Tensor:
        copies.append((handle, values_of(handle)))
        return copies[-1][1]

    result = elementwise(func, weights, *replace_handles((gradients, *state), copied), **options)
    for handle, values in () if result is None else copies:
        if handle is not gradients[0] or options.get("grad_scale") is not None:  # A gradient is only ever unscaled.
            handle.copy_(values)
    return result


def _listed(result: torch.Tensor | None) -> list[torch.Tensor] | None:
    return None if result is None else [result]


def one_at_a_time(func: Any) -> Callable[..., Any]:
    """The route for an operator that treats each position in its lists alone."""
    for_one, names = _route_for_one(func), [each.name for each in func._schema.arguments]

    def route(*args: Any, **kwargs: Any) -> Any:
        count = len(args[0])
        if count == 1:
            return for_one(*args, **kwargs)
        # A list that an optimizer does not use is empty. `scalars` may be a tensor with one entry for each position.
        named = dict(zip(names, args, strict=False)) | kwargs
        lists = {name for name, value in named.items() if isinstance(value, list) or name == "scalars"}
        if any(len(named[name]) not in (0, count) for name in lists):
            return None
        results: list[torch.Tensor] = []
        for index in range(count):
            one = {name: value[index : index + 1] if name in lists else value for name, value in named.items()}
            results += func(**one) or ()
        return results

    return route


def concatenate(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
    rank = max(each.dim() for each in tensors)
    if tile_values(tensors) is None or not -rank <= dim < rank:
        return None
    tensors = [each for each in tensors if each.shape != (0,) or rank == 1]  # PyTorch skips these, whatever the rank.
    if not all(is_strided(each) and each.dim() == rank for each in tensors):
        return None

    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty([0 if each == dim % rank else size for each, size in enumerate(tensor.shape)])

    # Without any values, PyTorch itself checks the shapes and chooses the dtype.
    example, sizes = torch.cat(list(map(hollow, tensors)), dim), [each.shape[dim] for each in tensors]
    shape = list(example.shape)
    shape[dim] = sum(sizes)
    result = example.new_empty(shape)
    for part, tensor in zip(result.split(sizes, dim), snapshot(tensors), strict=True):
        part.copy_(tensor)
    return result


def stack(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
    if tile_values(tensors) is None or any(each.shape != tensors[0].shape for each in tensors):
        return None
    return concatenate([each.unsqueeze(dim) for each in tensors], dim)
