"""One parameter, as one rank has it."""

import abc
import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from headrace._native import buffer, engine, engine_dtype, torch_dtype
from headrace.errors import ArgumentError
from headrace.streaming.cells import Cell
from headrace.streaming.handle import Handle
from headrace.streaming.install import hook_carrier, put
from headrace.streaming.pipeline import CPU, Pipeline
from headrace.streaming.sources import Source
from headrace.streaming.views import CellView, origin_of
from headrace.training import signals
from headrace.training.former_values import assign_to_handle
from headrace.training.lookups import Lookups
from headrace.training.slices import HostState, tensor_of
from headrace.training.staging import Staging

if TYPE_CHECKING:
    from headrace.training.device_shards import DeviceShard, DeviceState


# DeepSpeed's status of a parameter whose values can be used as they are, which here they always can.
AVAILABLE = 1


class Shard(abc.ABC):
    """This rank's slice of a parameter, and the way to the rest. Making one is collective."""

    unit: int
    state: "HostState | DeviceState"
    own: torch.Tensor  # The slice, in the parameter's dtype.
    whole: torch.Tensor | None  # Flat. The parameter's own memory, if it stays whole on every rank.

    def __init__(
        self, ranks: engine.Ranks, layout: engine.ShardLayout, offload: engine.Offload | None, device: torch.device
    ) -> None:
        self.ranks, self.layout, self.offload, self.device = ranks, layout, offload, device
        self.name, self.shape, self.dtype = layout.name, torch.Size(layout.shape), torch_dtype(layout.dtype)
        self.first, self.end = layout.range(ranks.rank, ranks.size)
        self.store = ranks.store  # Where copies of its values go.
        self.private: torch.Tensor | None = None  # Inside GatheredParameters.
        self.lookups = Lookups()
        self.steps: engine.Steps | None = None  # Those of the engine that trains it.

    @abc.abstractmethod
    def scatter(self, values: torch.Tensor, source: int, is_edit: bool) -> None:
        """Collective: every rank takes its slice of what rank `source` passes."""

    @abc.abstractmethod
    def reduce(self, gradient: torch.Tensor) -> None:
        """Sends the flat gradient to its owners, once enough have come together or at the next round."""

    @abc.abstractmethod
    def discard_gradient(self) -> None:
        """Drops this rank's slice of the sum, and a gradient that has not been sent yet."""

    @abc.abstractmethod
    def source(self) -> "ShardedSource": ...

    def assign(self, values: torch.Tensor, source: int = 0, master: engine.Weight | None = None) -> None:
        """Collective: an edit. The extra bits of this rank's `master` are kept wherever it rounds to the new value."""
        with signals.undisturbed():
            call = f"an edit of {self.name} (number {self.unit})"
            signals.meet(self.ranks, call, self.ranks.size > 1 and signals.is_interruption())
            if master is not None:
                self.state.set(master)
            self.scatter(values, source, True)
            publish(self.ranks, [self])

    def as_parameter(self, requires_grad: bool) -> torch.nn.Parameter:
        values = (
            Handle.of_cell(Cell.of_source(self.source()), self.dtype) if self.whole is None else self.view_of_whole()
        )
        parameter = torch.nn.Parameter(values, requires_grad)
        if self.whole is None:
            parameter.__dict__.update(
                ds_id=self.unit, ds_shape=self.shape, ds_numel=self.shape.numel(), ds_tensor=self.own
            )
        else:
            self.claim_storage(parameter)
        if self.layout.stage == 3:
            parameter.__dict__["ds_status"] = AVAILABLE
        return parameter

    def view_of_whole(self) -> torch.Tensor:
        """It has a storage object of its own, which can be parted from the memory without disturbing the engine."""
        assert self.whole is not None
        if type(self.whole) is not torch.Tensor or not self.whole.numel():
            return self.whole.view(self.shape)
        return self.whole.new_empty(0).set_(self.whole.untyped_storage()[:]).view(self.shape)

    def claim_storage(self, parameter: torch.Tensor) -> None:
        """From now on `shard_of` knows the parameter by it."""
        self._storage = parameter.untyped_storage()
        _whole_shards[self._storage._cdata] = self

    def give_up_storage(self) -> torch.UntypedStorage:
        _whole_shards.pop(self._storage._cdata, None)
        return self._storage


class HostShard(Shard):
    """It rests in host memory or on the disk, where the engine does the work. A pipeline streams it to a device."""

    def __init__(
        self,
        ranks: engine.Ranks,
        layout: engine.ShardLayout,
        offload: engine.Offload | None,
        pipeline: Pipeline | None = None,
        staging: Staging | None = None,
    ) -> None:
        super().__init__(ranks, layout, offload, pipeline.device if pipeline else CPU)
        self._staging = staging or Staging()
        self.native, self.pipeline = engine.Shard.create(ranks, layout, offload), pipeline
        self.unit, self.state = self.native.unit, HostState(self.native.state, layout, ranks.store)
        self.own, self.store = self.state.values, self.native.store
        self.whole = tensor_of(self.native.whole, self.name, ranks.store) if layout.stays_whole else None

    def scatter(self, values: torch.Tensor, source: int, is_edit: bool) -> None:
        weight = origin_of(values).open() if self.ranks.rank == source else None
        self.native.scatter(weight, engine_dtype(values.dtype), source, is_edit, torch.get_num_threads())

    def reduce(self, gradient: torch.Tensor) -> None:
        native, threads = self.native, torch.get_num_threads()
        # The engine keeps a gradient until the round that sends it, or until it has reached the disk.
        keeps = self.ranks.size > 1 or self.offload is not None
        self._staging.download(gradient, lambda values: native.reduce(buffer(values), threads), keeps)

    def discard_gradient(self) -> None:
        self._staging.settle()
        self.native.discard_gradient()

    def source(self) -> "ShardedSource":
        return ShardedSource(self, self.store, self.pipeline)


_whole_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


def shard_of(tensor: torch.Tensor) -> Shard | None:
    if isinstance(tensor, CellView):
        return tensor._cell.source.shard if isinstance(tensor._cell.source, ShardedSource) else None
    is_dense = isinstance(tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return _whole_shards.get(tensor.untyped_storage()._cdata) if is_dense else None


def needs_rounds(shard: Shard) -> bool:
    """Whether the other ranks must serve a gather of it."""
    return shard.ranks.size > 1 and not (isinstance(shard, HostShard) and shard.ranks.shares_memory)


def publish(ranks: engine.Ranks, shards: Sequence[Shard]) -> None:
    """Collective: makes the slices that their owners have just written what every rank sees."""
    for shard in shards:
        if not isinstance(shard, HostShard):
            cast("DeviceShard", shard).send_own()
    engine.publish(ranks, [shard.native for shard in shards if isinstance(shard, HostShard)])


class ShardedSource(Source):
    """Its weight is gathered whenever an operation asks for it."""

    def __init__(self, shard: Any, store: engine.WeightStore, pipeline: Pipeline | None) -> None:
        own = shard.layout
        layout = engine.WeightLayout(own.name, own.shape, engine.StorageFormat(own.dtype), own.use, own.dtype)
        super().__init__(store, layout, pipeline, shard.device)
        self.shard = shard

    def weight(self) -> engine.Weight:
        if self.shard.private is not None:
            memory = [engine.memory_extent(buffer(self.shard.private.cpu()))]
            return self.store.add(self.layout, engine.record_of(self.layout.shape, self.layout.format, memory))
        # A handler that saves could not begin its rounds in the middle of this one.
        with signals.deferred() if needs_rounds(self.shard) else contextlib.nullcontext():
            return self.shard.native.gathered()  # type: ignore[no-any-return]

    def meter(self) -> engine.WeightStore | engine.Offload:
        return self.shard.offload or self.store

    def write(self, values: torch.Tensor) -> None:
        if self.shard.private is None:
            self.shard.assign(values)
        else:
            self.shard.private.copy_(values.reshape(-1))

    def look_up(self, table: CellView, indices: torch.Tensor, padding: int) -> torch.Tensor | None:
        is_tied = self.layout.use is not engine.WeightUse.lookup
        return self.shard.lookups.rows_of(table, indices, padding) if is_tied and self.device == CPU else None

    def takes_assignment(self, handle: CellView, values: torch.Tensor) -> bool:
        if (values.shape, values.dtype, values.device) != (self.shape, self.shard.dtype, self.device):
            raise ArgumentError(
                f"The sharded parameter {self.shard.name!r} cannot change its shape, dtype or device. "
                "Replace it before initialize."
            )
        assign_to_handle(self.shard, handle, values)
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
    elif isinstance(old, CellView) and (earlier is None or isinstance(earlier, HostShard)):
        shard.state.set(origin_of(old).open(), shard.first)
    else:
        shard.scatter(old._values() if isinstance(old, CellView) else old, 0, False)
    # Over a network, a rank that is still reading an earlier shard needs the others.
    shard.ranks.meet(f"sharding {shard.name}")
    publish(shard.ranks, [shard])
    return shard
