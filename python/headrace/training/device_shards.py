"""Shards that rest on an accelerator. The engine's rounds say what to exchange, and the device's library does it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from headrace._native import buffer, engine
from headrace.origins import Origin
from headrace.streaming.sources import TensorSource
from headrace.streaming.views import CellView, origin_of
from headrace.training import signals
from headrace.training.links import DeviceLinks
from headrace.training.ranks import keep_serving
from headrace.training.shards import Shard, ShardedSource
from headrace.training.slices import HostState
from headrace.training.staging import Staging


@functools.lru_cache(1)
def _links(ranks: engine.Ranks, device: torch.device) -> DeviceLinks:
    keep_serving(ranks)
    return DeviceLinks(device)


class DeviceState:
    """As `HostState`, for an optimizer on the device."""

    def __init__(self, values: torch.Tensor, is_trained: bool) -> None:
        self.values, self.has_gradient = values, False
        self.master = values.float() if is_trained else values
        self.gradient = torch.zeros_like(self.master) if is_trained else self.master[:0]

    def add_gradient(self, total: torch.Tensor) -> None:
        self.gradient.add_(total) if self.has_gradient else self.gradient.copy_(total)
        self.has_gradient = True

    def gradient_squares(self) -> Any:
        """It stays on the device until all have been summed."""
        return torch.linalg.vector_norm(self.gradient).square()

    def discard_gradient(self) -> None:
        self.has_gradient = False

    def set(self, source: engine.Weight, first: int = 0) -> None:
        self.master.copy_(Origin.of_weight(source).read_range(first, len(self.master)))
        self.follow_master()

    def set_gradient(self, source: engine.Weight, factor: float = 1) -> None:
        self.gradient.copy_(Origin.of_weight(source).read_range(0, len(self.gradient))).mul_(factor)
        self.has_gradient = True

    def follow_edits(self) -> None:
        if self.master is not self.values:
            self.master.copy_(torch.where(self.master.to(self.values.dtype) == self.values, self.master, self.values))

    def follow_master(self) -> None:
        if self.master is not self.values:
            self.values.copy_(self.master)


class StagedState(HostState):
    """A device's slice whose optimizer is on the host. Its gradients may still be on their way there."""

    def __init__(
        self, native: engine.SliceState, layout: engine.ShardLayout, store: engine.WeightStore, staging: Staging
    ) -> None:
        super().__init__(native, layout, store)
        self.staging = staging

    def add_gradient(self, total: torch.Tensor) -> None:
        native, threads = self.native, torch.get_num_threads()
        is_on_disk = isinstance(self.gradient, CellView)
        self.staging.download(total, lambda values: native.add_gradient([buffer(values)], threads), keeps=is_on_disk)

    @property
    def has_gradient(self) -> bool:
        self.staging.settle()
        return super().has_gradient

    def discard_gradient(self) -> None:
        self.staging.settle()
        super().discard_gradient()

    def set_gradient(self, source: engine.Weight, factor: float = 1) -> None:
        self.staging.settle()
        super().set_gradient(source, factor)


class DeviceShard(Shard):
    state: DeviceState | StagedState

    def __init__(
        self,
        ranks: engine.Ranks,
        layout: engine.ShardLayout,
        offload: engine.Offload | None,
        device: torch.device,
        staging: Staging | None,
    ) -> None:
        """With `staging`, the optimizer's state is the engine's on the host, with a float32 master."""
        super().__init__(ranks, layout, offload, device)
        self._gathered: torch.Tensor | None = None
        self._gradient: torch.Tensor | None = None
        this: Any = weakref.proxy(self)
        self._unit = engine.ForeignUnit.create(
            ranks,
            layout,
            lambda to: this._serve_gather(to),
            lambda of: this._serve_reduction(of),
            lambda: this._release(),
        )
        self.unit, self._links = self._unit.number, _links(ranks, device)
        self._sizes = [end - first for first, end in (layout.range(rank, ranks.size) for rank in range(ranks.size))]
        size = self.shape.numel() if layout.stays_whole else self.end - self.first
        memory = torch.empty(size, dtype=self.dtype, device=device)
        self.whole, self.own = (memory, self._part(memory, ranks.rank)) if layout.stays_whole else (None, memory)
        if staging and layout.is_trained:
            size_on_host = engine.SliceSize(engine.DType.float32, len(self.own), True, True)
            self.state = StagedState(engine.SliceState(size_on_host, offload), layout, ranks.store, staging)
        else:
            self.state = DeviceState(self.own, layout.is_trained)

    def _part(self, flat: torch.Tensor, rank: int) -> torch.Tensor:
        return flat[slice(*self.layout.range(rank, self.ranks.size))]

    def _others(self) -> list[int]:
        return [rank for rank in range(self.ranks.size) if rank != self.ranks.rank]

    def gathered(self) -> torch.Tensor:
        if self.private is not None or self.ranks.size == 1:
            return self.own if self.private is None else self.private
        self.ranks.note_use(self.unit)
        if not self.ranks.is_ready(self.unit):
            with signals.deferred():
                self.ranks.gather(self.unit)
        assert self._gathered is not None
        return self._gathered

    def _release(self) -> None:
        self._gathered = None

    def _is_everyone(self, ranks: list[int]) -> bool:
        return len(ranks) == self.ranks.size > 1 and self.shape.numel() > 0

    def _start_gather(self, whole: torch.Tensor | None, ranks: list[int]) -> Callable[[], None]:
        """These ranks, which pass their `whole`, get every rank's slice."""
        if whole is not None and self._is_everyone(ranks) and len(set(self._sizes)) == 1:
            return self._links.all_gather(whole, self.own)
        receives = [] if whole is None else [(rank, self._part(whole, rank)) for rank in self._others()]
        if whole is not None and whole is not self.whole:
            self._part(whole, self.ranks.rank).copy_(self.own)
        return self._links.exchange([(rank, self.own) for rank in ranks if rank != self.ranks.rank], receives)

    def _serve_gather(self, ranks: list[int]) -> Callable[[], None]:
        whole = self.own.new_empty(self.shape.numel()) if self.ranks.rank in ranks else None
        wait = self._start_gather(whole, ranks)

        def end() -> None:
            wait()
            if whole is not None:
                self._gathered = whole
                self.ranks.note_gathered(self.unit)

        return end

    def reduce(self, gradient: torch.Tensor) -> None:
        if self._gradient is not None:
            self.ranks.flush()
        self._gradient = gradient
        self.ranks.reduce(self.unit)

    def discard_gradient(self) -> None:
        self.ranks.cancel_reduction(self.unit)
        self._gradient = None
        self.state.discard_gradient()

    def _start_reduction(
        self, mine: torch.Tensor | None, ranks: list[int]
    ) -> tuple[list[torch.Tensor], Callable[[], None]]:
        """Returns the places for this rank's slice of each of their gradients."""
        if mine is not None and self._is_everyone(ranks):
            # A reduce-scatter would move as many bytes, but add in the parameter's dtype and in an order of its own.
            parts = self.own.new_empty((len(ranks), len(self.own)))
            if self.layout.stage == 0:
                return list(parts), self._links.all_gather(parts.view(-1), mine)
            return list(parts), self._links.all_to_all(parts.view(-1), mine, self._sizes)
        places = {rank: torch.empty_like(self.own) for rank in ranks if rank != self.ranks.rank}
        sends = [] if mine is None else [(rank, self._part(mine, rank)) for rank in self._others()]
        wait = self._links.exchange(sends, list(places.items()))
        places |= {} if mine is None else {self.ranks.rank: self._part(mine, self.ranks.rank)}
        return [places[rank] for rank in ranks], wait

    def _serve_reduction(self, ranks: list[int]) -> Callable[[], None]:
        mine, self._gradient = self._gradient, None
        parts, wait = self._start_reduction(mine, ranks)

        def end() -> None:
            wait()
            self.state.add_gradient(functools.reduce(torch.add, (part.float() for part in parts)))

        return end

    def scatter(self, values: torch.Tensor, source: int, is_edit: bool) -> None:
        if self.ranks.rank == source:
            flat = (values._values() if isinstance(values, CellView) else values.detach()).reshape(-1).to(self.device)
            self._links.exchange([(rank, self._part(flat, rank)) for rank in self._others()], [])()
            own = self._part(flat, source)
        else:
            own = torch.empty_like(self.own, dtype=values.dtype)
            self._links.exchange([], [(source, own)])()
        if is_edit and isinstance(self.state, DeviceState):
            self.own.copy_(own)
            self.state.follow_edits()
        else:
            self.state.set(origin_of(own).open())

    def send_own(self) -> None:
        """Collective: this shard's part in `publish`."""
        if isinstance(self.state, StagedState):
            self.state.staging.upload(self.own, self.state.values)
        if self.whole is not None and self.layout.stage > 0:
            self._start_gather(self.whole, list(range(self.ranks.size)))()

    def source(self) -> ShardedSource:
        return _GatheredSource(self, self.ranks.store, None)


class _GatheredSource(ShardedSource, TensorSource):
    """Operations run on the gathered tensor as PyTorch would run them."""

    shard: DeviceShard

    def values(self, first: int, end: int, dtype: torch.dtype, copy: bool) -> torch.Tensor:
        return self.shard.gathered()[first:end].to(dtype, copy=copy)

    def rows(self, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        rows = self.shard.gathered().view(self.shape).index_select(0, indices.reshape(-1).to(self.device))
        return rows.view(*indices.shape, *self.shape[1:]).to(dtype)

    def weight(self) -> engine.Weight:
        return Origin.of_tensor(self.shard.gathered().view(self.shape)).open()
