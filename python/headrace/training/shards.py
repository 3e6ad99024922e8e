"""One parameter, as one rank has it."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import cast

import torch

from headrace._native import buffer, engine, engine_dtype, torch_dtype
from headrace.errors import ArgumentError
from headrace.origins import Origin
from headrace.streaming.cells import CellView, ChangingCell, origin_of
from headrace.streaming.handle import Handle
from headrace.streaming.install import hook_carrier, put
from headrace.training.slices import HostState, tensor_of


class Shard:
    """This rank's slice of a parameter, and the way to the rest. Making one is collective."""

    def __init__(self, ranks: engine.Ranks, layout: engine.ShardLayout, offload: engine.Offload | None) -> None:
        self.ranks, self.layout, self.offload = ranks, layout, offload
        self.name, self.shape, self.dtype = layout.name, torch.Size(layout.shape), torch_dtype(layout.dtype)
        self.first, self.end = layout.range(ranks.rank, ranks.size)
        self.private: torch.Tensor | None = None  # Inside GatheredParameters.
        self.native = engine.Shard.create(ranks, layout, offload)
        self.unit = self.native.unit
        self.state = HostState(self.native.state, layout, ranks.store)
        # Flat. The parameter's own memory, if it stays whole on every rank.
        self.whole = tensor_of(self.native.whole, self.name, ranks.store) if layout.stays_whole else None

    def scatter(self, values: torch.Tensor, source: int, is_edit: bool) -> None:
        """Collective: every rank takes its slice of what rank `source` passes."""
        weight = origin_of(values).open() if self.ranks.rank == source else None
        self.native.scatter(weight, engine_dtype(values.dtype), source, is_edit, torch.get_num_threads())

    def assign(self, values: torch.Tensor, source: int = 0) -> None:
        """Collective: an edit."""
        self.ranks.meet(f"an edit of {self.name} (number {self.unit})")
        self.scatter(values, source, True)
        publish(self.ranks, [self])

    def reduce(self, gradient: torch.Tensor) -> None:
        self.native.reduce(buffer(gradient), torch.get_num_threads())

    def as_parameter(self, requires_grad: bool) -> torch.nn.Parameter:
        values = Handle.of_cell(ShardedCell(self), self.dtype) if self.whole is None else self.whole.view(self.shape)
        parameter = torch.nn.Parameter(values, requires_grad)
        if self.whole is None:
            parameter.__dict__.update(
                ds_id=self.unit, ds_shape=self.shape, ds_numel=self.shape.numel(), ds_tensor=self.state.values
            )
        else:
            _whole_shards[parameter.data_ptr()] = self
        return parameter


_whole_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


def shard_of(tensor: torch.Tensor) -> Shard | None:
    if isinstance(tensor, CellView):
        return tensor._cell.shard if isinstance(tensor._cell, ShardedCell) else None
    return _whole_shards.get(tensor.data_ptr()) if type(tensor) is torch.nn.Parameter and tensor.numel() else None


def publish(ranks: engine.Ranks, shards: Sequence[Shard]) -> None:
    """Collective: makes the slices that their owners have just written what every rank sees."""
    engine.publish(ranks, [shard.native for shard in shards])


class ShardedCell(ChangingCell):
    """Its weight is gathered whenever an operation asks for it."""

    def __init__(self, shard: Shard) -> None:
        own = shard.layout
        layout = engine.WeightLayout(own.name, own.shape, engine.StorageFormat(own.dtype), own.use, own.dtype)
        super().__init__(shard.native.store, layout)
        self.shard = shard

    def current_weight(self) -> engine.Weight:
        if self.shard.private is None:
            return self.shard.native.gathered()
        return self.store.add(self.layout, [engine.memory_extent(buffer(self.shard.private))])

    def origin(self) -> Origin:
        return Origin(self.shape, self.layout.format, None, self.current_weight)

    def meter(self) -> engine.WeightStore | engine.Offload:
        return self.shard.offload or self.store

    def write(self, values: torch.Tensor) -> None:
        if self.shard.private is None:
            self.shard.assign(values)
        else:
            self.shard.private.copy_(values.reshape(-1))

    def takes_in_place(self, values: torch.Tensor) -> bool:
        if (values.shape, values.dtype, values.device.type) != (self.shape, self.stored_dtype, "cpu"):
            raise ArgumentError(
                f"The sharded parameter {self.shard.name!r} cannot change its shape, dtype or device. "
                "Replace it before initialize."
            )
        return True


def become(old: torch.Tensor, new: torch.nn.Parameter) -> torch.nn.Parameter:
    """Where PyTorch allows it `old` itself turns into `new`, so that every reference to it stays good, and none keeps
    the whole. Otherwise the result is `new`."""
    new.__dict__.update({} if isinstance(old, CellView) else old.__dict__ | new.__dict__)
    carry_hooks_to, old.grad = hook_carrier(old), None
    with contextlib.suppress(RuntimeError):
        torch.utils.swap_tensors(old, new)
        new = cast(torch.nn.Parameter, old)
    carry_hooks_to(new)
    return new


def replace(model: torch.nn.Module, names: list[str], old: torch.Tensor, new: torch.nn.Parameter) -> torch.Tensor:
    put(model, names, new := become(old, new))
    return new


def fill(shard: Shard, old: torch.Tensor) -> Shard:
    """Collective. The values are rank 0's, unless they are sharded or streamed already and so the same everywhere."""
    earlier = shard_of(old)
    if earlier is not None and (earlier.first, earlier.end) == (shard.first, shard.end):
        earlier.state.follow_edits()
        shard.state.set(origin_of(earlier.state.master).open())
    elif isinstance(old, CellView):
        shard.state.set(origin_of(old).open(), shard.first)
    else:
        shard.scatter(old, 0, False)
    # Over a network, a rank that is still reading an earlier shard needs the others.
    shard.ranks.meet(f"sharding {shard.name}")
    publish(shard.ranks, [shard])
    return shard
