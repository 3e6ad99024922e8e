"""One parameter, as one rank has it."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import cast

import torch

from headrace._native import buffer, engine, engine_dtype
from headrace.errors import ArgumentError
from headrace.origins import Origin
from headrace.streaming.cells import Cell, CellView
from headrace.streaming.handle import Handle
from headrace.streaming.install import hook_carrier, put
from headrace.training.ranks import Ranks


class Shard:
    """This rank's slice of a parameter's values, of their float32 master, and of their summed gradient.

    At stage 0 every rank's slice is the whole. Making one is collective.
    """

    def __init__(
        self, ranks: Ranks, name: str, shape: torch.Size, dtype: torch.dtype, stage: int, stays_whole: bool
    ) -> None:
        self.ranks, self.name, self.shape, self.dtype = ranks, name, shape, dtype
        self.stage = stage
        self._ranges = [
            engine.owned_range(shape, *((0, 1) if stage == 0 else (r, ranks.size))) for r in range(ranks.size)
        ]
        self.first, self.end = self._ranges[ranks.rank]
        self.unit = ranks.add(self)
        self.whole: torch.Tensor | None = None  # Flat. The parameter's own memory, if it stays whole on every rank.
        self.slices: list[torch.Tensor] = []  # Every rank's, if they share memory.
        if stays_whole:
            self.whole = torch.empty(shape.numel(), dtype=dtype, device="cpu")
            self.own = self.part(self.whole, ranks.rank)
        elif ranks.shares_memory:
            self.slices = ranks.shared_slices([end - first for first, end in self._ranges], dtype)
            self.own = self.slices[ranks.rank]
        else:
            self.own = torch.empty(self.end - self.first, dtype=dtype, device="cpu")
        self.master = self.own
        self.gradient: torch.Tensor | None = None
        self.has_gradient = False
        self.weight: engine.Weight | None = None  # While it is gathered.
        self.private: torch.Tensor | None = None  # Inside GatheredParameters.
        self.layout = engine.WeightLayout(
            name, shape, engine.StorageFormat(engine_dtype(dtype)), engine.WeightUse.product, engine_dtype(dtype)
        )

    def part(self, flat: torch.Tensor, rank: int) -> torch.Tensor:
        return flat[self._ranges[rank][0] : self._ranges[rank][1]]

    def hold(self, *pieces: torch.Tensor) -> None:
        self.weight = self._weight_of(pieces)
        self.ranks.note_gathered(self)

    def _weight_of(self, pieces: Sequence[torch.Tensor]) -> engine.Weight:
        return self.ranks.store.add(
            self.layout, [engine.memory_extent(buffer(each)) for each in pieces if each.numel()]
        )

    def release(self) -> None:
        self.weight = None

    def gathered(self) -> engine.Weight:
        if self.private is not None:
            return self._weight_of([self.private])
        if self.slices:  # The others' slices are read where they are.
            if self.weight is None:
                self.hold(*self.slices)
        else:
            self.ranks.protocol.note_use(self.unit)
            if self.weight is None:
                self.ranks.gather(self)
        assert self.weight is not None
        return self.weight

    def add_gradient(self, part: torch.Tensor) -> None:
        if self.gradient is None:
            self.gradient = torch.zeros_like(self.master)
        self.gradient.add_(part)
        self.has_gradient = True

    def received_from(self, values: torch.Tensor, source: int) -> torch.Tensor:
        """Collective: this rank's slice of what rank `source` passes, in that dtype."""
        links, flat = self.ranks.links, values.detach().reshape(-1).contiguous()
        if links.rank == source:
            links.exchange([(rank, self.part(flat, rank)) for rank in links.others], [])
            return self.part(flat, source)
        mine = torch.empty_like(self.own, dtype=flat.dtype)
        links.exchange([], [(source, mine)])
        return mine

    def assign(self, values: torch.Tensor, source: int = 0) -> None:
        """Collective: every rank takes what rank `source` passes."""
        self.ranks.meet(f"an edit of {self.name} (number {self.unit})")
        self.own.copy_(self.received_from(values, source))
        self.follow_edits()
        publish(self.ranks, [self])

    def follow_edits(self) -> None:
        """The master keeps its extra bits wherever the narrow value is still its rounding."""
        if self.master is not self.own:
            self.master.copy_(torch.where(self.master.to(self.dtype) == self.own, self.master, self.own))

    def as_parameter(self, requires_grad: bool) -> torch.nn.Parameter:
        values = Handle.of_cell(ShardedCell(self), self.dtype) if self.whole is None else self.whole.view(self.shape)
        parameter = torch.nn.Parameter(values, requires_grad)
        if self.whole is None:
            parameter.__dict__.update(
                ds_id=self.unit, ds_shape=self.shape, ds_numel=self.shape.numel(), ds_tensor=self.own
            )
        else:
            _whole_shards[parameter.data_ptr()] = self
        return parameter


_whole_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


def shard_of(tensor: torch.Tensor) -> Shard | None:
    if isinstance(tensor, CellView):
        return tensor._cell.shard if isinstance(tensor._cell, ShardedCell) else None
    return _whole_shards.get(tensor.data_ptr()) if type(tensor) is torch.nn.Parameter and tensor.numel() else None


def publish(ranks: Ranks, shards: Sequence[Shard]) -> None:
    """Collective: makes the slices that their owners have just written what every rank sees."""
    wholes = [(shard, shard.whole) for shard in shards if shard.whole is not None and shard.stage > 0]
    ranks.links.exchange(
        [(rank, shard.own) for shard, _ in wholes for rank in ranks.links.others],
        [(rank, shard.part(whole, rank)) for shard, whole in wholes for rank in ranks.links.others],
    )
    ranks.meet("publishing new weights")


class ShardedCell(Cell):
    """Its weight is gathered whenever an operation asks for it."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.store, self.extents = shard, shard.ranks.store, None
        self.layout, self.shape, self.stored_dtype = shard.layout, shard.shape, shard.dtype
        self._register()

    @property
    def weight(self) -> engine.Weight:  # type: ignore[override]
        return self.shard.gathered()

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

    def fork(self) -> Cell:
        """A copy, since the slices change with each step."""
        values = self.read(0, self.shape.numel(), self.stored_dtype)
        extents = [engine.memory_extent(buffer(values))]
        return Cell(self.store, self.store.add(self.layout, extents), extents)

    def origin(self) -> Origin:
        return Origin(self.shape, self.layout.format, None, lambda: self.weight)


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


def shard_parameter(
    ranks: Ranks, name: str, old: torch.Tensor, dtype: torch.dtype, stage: int, stays_whole: bool, is_trained: bool
) -> Shard:
    """Collective. The values are rank 0's, unless they are sharded or streamed already and so the same everywhere."""
    if old.is_meta:
        raise ArgumentError(f"{name!r} is on the meta device. Load it with headrace.stream, or build under zero.Init.")
    shard, earlier = Shard(ranks, name, old.shape, dtype, stage, stays_whole), shard_of(old)
    if earlier is not None and (earlier.first, earlier.end) == (shard.first, shard.end):
        values = earlier.master
    elif isinstance(old, CellView) and old._is_whole():
        values = old._cell.read(shard.first, shard.end - shard.first, old._dtype)
    else:
        values = shard.received_from(old._values() if isinstance(old, CellView) else old.cpu(), 0)
    shard.own.copy_(values)
    if is_trained and dtype != torch.float32:
        shard.master = values.to(torch.float32, copy=True)
    # Over a network, a rank that is still reading an earlier shard needs the others.
    ranks.meet(f"sharding {name}")
    publish(ranks, [shard])
    return shard
