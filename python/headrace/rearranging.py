"""Stand-ins for tensors, on which code that only moves values around runs without reading any."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace._native import engine, engine_dtype
from headrace.origins import Origin

aten = torch.ops.aten
_numbers = itertools.count()


class NeedsValuesError(Exception):
    """An operator does more with a stand-in than move its values."""


@dataclasses.dataclass
class StandInSource:
    """What a stand-in takes values from."""

    origin: Origin
    dtype: torch.dtype  # The dtype in which its values are read.
    handle: torch.Tensor | None = None  # Set if it is a streamed weight.
    # Its stand-ins may show any floating-point dtype, and an operator that needs their values gets them.
    may_be_read: bool = False


class StandIn(torch.Tensor):
    """Its views, copies, joins and selections are stand-ins too. Any other operator raises NeedsValuesError."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    arrangement: engine.Arrangement
    sources: dict[int, StandInSource]  # By their numbers in the arrangement.
    blank: torch.Tensor  # A meta tensor with the same sizes, strides and offset.

    @staticmethod
    def of(source: StandInSource, dtype: torch.dtype) -> "StandIn":
        """A stand-in for the whole source, which shows `dtype`."""
        number = next(_numbers)
        return _contiguous(engine.Arrangement.of_source(number, source.origin.shape), {number: source}, dtype)

    def origin(self) -> Origin:
        """The values stay where they rest if they are stored rows, and are otherwise put together as they are read."""
        dtypes = {source.dtype for source in self.sources.values()} or {self.dtype}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float64 if torch.float64 in dtypes else torch.float32
        origins = {number: source.origin for number, source in self.sources.items()}
        if origins and all(origin.extents is not None for origin in origins.values()):
            extents = engine.extents_in_place(self.arrangement, _opened(origins))
            if extents is not None:
                return Origin.in_place(self.shape, next(iter(origins.values())).format, extents)
        stored = {number: weight for number, origin in origins.items() if (weight := origin.as_stored()) is not None}
        if len(stored) == len(origins) and (weight := engine.stored_in_place(self.arrangement, stored)) is not None:
            return Origin.of_stored(weight)
        arrangement, own = self.arrangement, engine_dtype(dtype)
        return Origin.in_parts(
            self.shape, dtype, lambda store: engine.rearranged(arrangement, _opened(origins), own, store)
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return _moved(func, args, kwargs)
        except NeedsValuesError:
            stand_ins = [x for x in tree_leaves((args, kwargs)) if isinstance(x, StandIn)]
            # An edit of the values that were read would not reach the stand-in.
            is_edited = func._schema.is_mutable and (isinstance(args[0], StandIn) or "out" in kwargs)
            if is_edited or not all(x.may_be_read for x in stand_ins):
                raise
        args, kwargs = tree_map_only(StandIn, lambda x: x.origin().read().to(x.dtype), (args, kwargs))
        return func(*args, **kwargs)

    @property
    def may_be_read(self) -> bool:
        return any(source.may_be_read for source in self.sources.values())


def _moved(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (move := _MOVES.get(func)) is not None:
        return move(*args, **kwargs)
    if (func.is_view or func in _UNDECLARED_VIEWS) and isinstance(args[0], StandIn):
        blanks = func(args[0].blank, *args[1:], **kwargs)
        if isinstance(blanks, torch.Tensor):
            return _view(args[0], blanks)
        return [_view(args[0], blank) for blank in blanks]
    raise NeedsValuesError(str(func))


def _opened(origins: dict[int, Origin]) -> dict[int, engine.ArrangedSource]:
    return {
        number: engine.ArrangedSource(x.shape, x.format, x.extents or [], x.open() if x.extents is None else None)
        for number, x in origins.items()
    }


def _make(arrangement: engine.Arrangement, sources: dict[int, StandInSource], blank: torch.Tensor) -> StandIn:
    made: StandIn = torch.Tensor._make_wrapper_subclass(
        StandIn, blank.shape, blank.stride(), blank.storage_offset(), dtype=blank.dtype, device=torch.device("cpu")
    )
    # Native code that asks for the address then gets an error, where it would get a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(made)
    made.arrangement, made.sources, made.blank = arrangement, sources, blank
    return made


def _contiguous(arrangement: engine.Arrangement, sources: dict[int, StandInSource], dtype: torch.dtype) -> StandIn:
    return _make(arrangement, sources, torch.empty(arrangement.shape, dtype=dtype, device="meta"))


def _view(base: StandIn, blank: torch.Tensor) -> StandIn:
    if blank.dtype != base.dtype or blank.is_conj() or blank.is_neg():
        raise NeedsValuesError("a view that changes values")
    view = engine.View(blank.shape, blank.stride(), int(blank.storage_offset()))
    return _make(base.arrangement.viewed(view), base.sources, blank)


def _copy(tensor: StandIn, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> StandIn:
    dtype = dtype or tensor.dtype
    can_show = dtype == tensor.dtype or (tensor.may_be_read and dtype.is_floating_point and tensor.is_floating_point())
    if not can_show or device not in (None, tensor.device):
        raise NeedsValuesError("a cast")
    return _contiguous(tensor.arrangement.contiguous(), tensor.sources, dtype)


def _join(join: Callable[..., engine.Arrangement], new_dims: int, tensors: Sequence[Any], dim: int = 0) -> StandIn:
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        raise NeedsValuesError("a cast")
    parts = [
        x if isinstance(x, StandIn) else StandIn.of(StandInSource(Origin.of_tensor(x), x.dtype), x.dtype)
        for x in tensors
    ]
    arrangement = join([part.arrangement for part in parts], dim + parts[0].dim() + new_dims if dim < 0 else dim)
    return _contiguous(arrangement, {n: each for part in parts for n, each in part.sources.items()}, parts[0].dtype)


def _index_select(tensor: Any, dim: int, indices: torch.Tensor) -> StandIn:
    if isinstance(indices, StandIn) or indices.dim() != 1 or indices.dtype not in (torch.int64, torch.int32):
        raise NeedsValuesError("indexing with anything but a list of numbers")
    arrangement = tensor.arrangement.index_select(dim + tensor.dim() if dim < 0 else dim, indices.tolist())
    return _contiguous(arrangement, tensor.sources, tensor.dtype)


def _index(tensor: Any, indices: Sequence[torch.Tensor | None]) -> StandIn:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) != 1:
        raise NeedsValuesError("indexing several dimensions at once")
    return _index_select(tensor, *given[0])


def _new_zeros(tensor: StandIn, shape: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> StandIn:
    return _contiguous(engine.Arrangement.zeros(shape), {}, dtype or tensor.dtype)


_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_MOVES: dict[Any, Callable[..., StandIn]] = {
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.cat.default: functools.partial(_join, engine.Arrangement.concatenate, 0),
    aten.stack.default: functools.partial(_join, engine.Arrangement.stack, 1),
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.new_zeros.default: _new_zeros,
}
