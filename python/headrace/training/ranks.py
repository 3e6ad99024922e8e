"""This process's part in the ranks' rounds. All its sharded models share one, so they cannot block each other."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from headrace._native import buffer, engine
from headrace.errors import CheckpointError, HeadraceError, describe
from headrace.training import process_group

if TYPE_CHECKING:
    from headrace.training.shards import Shard

Waiting = engine.Waiting


def _machine() -> str:
    """Equal for processes that see the same kernel and the same process numbers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


class Ranks:
    def __init__(self) -> None:
        self.links = process_group.Links()
        self.rank, self.size = self.links.rank, self.links.size
        self.protocol = engine.RoundProtocol(self.rank, self.size)
        self.store = engine.WeightStore()
        self.shares_memory = self._can_share_memory()
        self.gather_bucket = 0
        self.gathered_count = 0
        self._shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()
        self._gathered: list[Shard] = []
        self._gradients: dict[int, torch.Tensor] = {}
        if not self.shares_memory:
            atexit.register(self._serve_until_all_have_ended, os.getpid())

    def _can_share_memory(self) -> bool:
        if self.size == 1:
            return True
        machines = self.links.share(_machine() if os.environ.get("HEADRACE_SHARED_MEMORY") != "0" else "")
        if not all(machine and machine == machines[0] for machine in machines):
            return False
        try:
            self.shared_slices([1] * self.size, torch.uint8)
        except HeadraceError:
            return False
        return True

    def shared_slices(self, counts: list[int], dtype: torch.dtype) -> list[torch.Tensor]:
        """Each rank's slice, in memory that all map. Only its owner may write to one."""
        if self.size == 1:
            return [torch.empty(counts[0], dtype=dtype, device="cpu")]
        sizes = [max(count, 1) * dtype.itemsize for count in counts]
        own = self.together(lambda: engine.SharedMemory(sizes[self.rank]), HeadraceError)
        addresses = self.links.share(own.address())
        memories = self.together(
            lambda: [own if r == self.rank else engine.SharedMemory(addresses[r], sizes[r]) for r in range(self.size)],
            HeadraceError,
        )
        own.stop_offering()
        return [
            torch.frombuffer(memory.memory(), dtype=dtype)[:count]
            for memory, count in zip(memories, counts, strict=True)
        ]

    def together(self, action: Callable[[], Any], kind: type[HeadraceError] = CheckpointError, call: str = "") -> Any:
        """Runs `action` on every rank, and raises on all if it fails on one. With `call`, it may gather weights."""
        result, failure = None, None
        try:
            result = action()
        except Exception as error:
            failure = error
        if call and not self.links.is_broken:
            self.meet(call)
        failures = [] if self.links.is_broken else self.links.share(failure and describe(failure))
        if failure is not None:
            raise failure
        for rank, message in enumerate(failures):
            if message:
                raise kind(f"Rank {rank} failed, so rank {self.rank} cannot go on. {message}.")
        return result

    def on_the_first(self, action: Callable[[], None], call: str) -> None:
        """Collective. The others serve rank 0 the weights that it asks for."""
        self.meet(call)
        self.together(action if self.rank == 0 else lambda: None, call=call)

    def add(self, shard: "Shard") -> int:
        self.meet(f"sharding a tensor of {list(shard.shape)} as {shard.dtype} ({shard.name})")
        unit = self.protocol.add_unit(shard.shape.numel())
        self._shards[unit] = shard
        return unit

    def meet(self, call: str) -> None:
        """Returns once every rank has come to the same call, and raises if some have come to another."""
        self.wait(Waiting.collective, call)

    def wait(self, waiting: engine.Waiting, call: str = "") -> None:
        """Serves the others until they have come as far."""
        self.release()
        while not self._round(waiting, call, []):
            pass

    def release(self) -> None:
        while self._gathered:
            self._gathered.pop().release()

    def gather(self, shard: "Shard") -> None:
        """Fetches it and those expected next, in place of the last ones."""
        self.release()
        expected = [unit for unit in self.protocol.expected_units(self.gather_bucket) if unit in self._shards]
        self._round(Waiting.nothing, "", sorted({shard.unit, *expected}))

    def note_gathered(self, shard: "Shard") -> None:
        self._gathered.append(shard)
        self.gathered_count += 1

    def reduce(self, shard: "Shard", gradient: torch.Tensor, bucket: int) -> None:
        """Sends the gradient to its owners, once enough have come together or at the next round."""
        flat = (gradient.to_dense() if gradient.is_sparse else gradient).detach().reshape(-1).contiguous()
        earlier = self._gradients.get(shard.unit)
        self._gradients[shard.unit] = flat if earlier is None else earlier + flat
        if sum(each.numel() for each in self._gradients.values()) >= bucket:
            self._round(Waiting.nothing, "", [])

    def _round(self, waiting: engine.Waiting, call: str, gathers: list[int]) -> bool:
        gradients, self._gradients = self._gradients, {}
        message = bytearray(self.protocol.post(waiting, call, gathers, list(gradients)))
        decided = self.protocol.decide(buffer(self.links.all_gather(torch.frombuffer(message, dtype=torch.uint8))))
        sends, receives, wholes, parts = [], [], [], []
        for exchange in decided.gathers:
            shard = self._shard(exchange.unit)
            sends += [(rank, shard.own) for rank in exchange.ranks if rank != self.rank]
            if self.rank in exchange.ranks:
                whole = torch.empty(shard.shape.numel(), dtype=shard.dtype, device="cpu")
                shard.part(whole, self.rank).copy_(shard.own)
                receives += [(rank, shard.part(whole, rank)) for rank in self.links.others]
                wholes.append((shard, whole))
        for exchange in decided.reductions:
            shard = self._shard(exchange.unit)
            for rank in exchange.ranks:
                if rank == self.rank:
                    sends += [(owner, shard.part(gradients[shard.unit], owner)) for owner in self.links.others]
                    parts.append((shard, shard.part(gradients[shard.unit], rank)))
                else:
                    parts.append((shard, torch.empty_like(shard.own)))
                    receives.append((rank, parts[-1][1]))
        self.links.exchange(sends, receives)
        for shard, whole in wholes:
            shard.hold(whole)
        for shard, part in parts:
            shard.add_gradient(part)
        return decided.may_go_on

    def _shard(self, unit: int) -> "Shard":
        if unit not in self._shards:
            raise HeadraceError(f"Another rank uses a model that rank {self.rank} has deleted. Keep it on every rank.")
        return self._shards[unit]

    def _serve_until_all_have_ended(self, pid: int) -> None:
        failed = hasattr(sys, "last_value") or self.links.is_broken
        if pid == os.getpid() and dist.is_initialized() and not failed:
            try:
                self.wait(Waiting.exit)
            except HeadraceError:  # The ranks that are still at work report it.
                return


@functools.lru_cache(1)
def _ranks_of(world: object) -> Ranks:
    return Ranks()


def the_ranks(port: int = 29500) -> Ranks:
    process_group.start(port)
    return _ranks_of(dist.group.WORLD)


def serve_until_all_are_here() -> None:
    """Before a collective of the user's, inside which this rank could not serve one that is still computing."""
    if _ranks_of.cache_info().currsize and not (ranks := the_ranks()).shares_memory:
        ranks.wait(Waiting.backward)
