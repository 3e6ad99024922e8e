"""Sending tensors between ranks. Each call begins its transfers, and returns a function that waits for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from headrace.errors import HeadraceError, describe
from headrace.training.process_group import timeout

Transfers = Sequence[tuple[int, memoryview]]
Silence = tuple[int, bool]  # A rank that did not answer, and whether that was for too long or because it is gone.
Parts = Sequence[tuple[int, torch.Tensor]]

_TAGS = 1 << 30
# Newer releases of PyTorch warn of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class HostLinks:
    """A private Gloo group, so that the user's own collectives cannot pair up with the engine's."""

    def __init__(self) -> None:
        size, self._timeout = dist.get_world_size(), timeout()
        self._group: Any = dist.new_group(backend="gloo", timeout=self._timeout) if size > 1 else None
        self._received, self._sent = [0] * size, [0] * size  # The tag of the last transfer from each rank, and to it.

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], Silence | None]:
        """For the engine's `Collective`. Gloo's own thread moves the bytes."""
        works = []
        for transfers, begin, tags in (
            (receives, self._group.recv, self._received),
            (sends, self._group.send, self._sent),
        ):
            for peer, memory in transfers:
                tags[peer] = (tags[peer] + 1) % _TAGS
                try:
                    works.append((peer, begin([torch.frombuffer(memory, dtype=torch.uint8)], peer, tags[peer])))
                except RuntimeError as error:
                    silence = peer, "Timed out" in str(error)
                    return lambda: silence
        return lambda: self._wait(works)

    def _wait(self, works: list[tuple[int, Any]]) -> Silence | None:
        """Each transfer is waited for by itself, so that a failure names its rank."""
        for peer, work in works:
            try:
                work.wait(self._timeout)
            except RuntimeError as error:
                return peer, "Timed out" in str(error)
        return None


def _bytes_of(flat: torch.Tensor) -> torch.Tensor:
    """The libraries do not take every dtype. A contiguous tensor of one value may have any stride."""
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


class DeviceLinks:
    """A private group for flat tensors on a device: NCCL on CUDA. Without such a library they go through the host.

    With NCCL, waiting only holds back the current stream. Its collectives also let the allocator reuse their memory
    from that moment, where its sends and receives keep it until the device has caught up with the host.
    """

    def __init__(self, device: torch.device) -> None:
        backend = dist.Backend.default_device_backend_map.get(device.type)
        self._is_direct = backend is not None and dist.is_backend_available(backend)
        if dist.get_world_size() > 1:
            self._group: Any = dist.new_group(backend=backend if self._is_direct else "gloo", timeout=timeout())
            # NCCL needs every rank in a group's first call.
            dist.all_reduce(torch.zeros(1, device=device if self._is_direct else "cpu"), group=self._group)

    def _outgoing(self, tensor: torch.Tensor) -> torch.Tensor:
        return _bytes_of(tensor if self._is_direct else tensor.cpu())

    def _incoming(self, tensor: torch.Tensor) -> torch.Tensor:
        return _bytes_of(tensor) if self._is_direct else torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")

    def _waiting_for(self, works: list[Any], arrivals: list[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
        def wait() -> None:
            try:
                for work in works:
                    work.wait()
            except RuntimeError as error:
                raise HeadraceError(
                    f"Rank {dist.get_rank()} lost a transfer between devices ({describe(error)}). Look for another "
                    "rank's own error."
                ) from error
            for tensor, carried in () if self._is_direct else arrivals:
                tensor.copy_(carried.view(tensor.dtype))

        return wait

    def exchange(self, sends: Parts, receives: Parts) -> Callable[[], None]:
        """Only the ranks that are named take part."""
        batch = []
        arrivals = [(peer, tensor, self._incoming(tensor)) for peer, tensor in receives if tensor.numel()]
        batch += [dist.P2POp(dist.irecv, carried, peer, self._group) for peer, _, carried in arrivals]
        batch += [dist.P2POp(dist.isend, self._outgoing(t), peer, self._group) for peer, t in sends if t.numel()]
        return self._waiting_for(dist.batch_isend_irecv(batch) if batch else [], [each[1:] for each in arrivals])

    def all_gather(self, whole: torch.Tensor, own: torch.Tensor) -> Callable[[], None]:
        """Collective: `whole` gets every rank's `own`, which are of one size, in rank order."""
        carried = self._incoming(whole)
        work = _all_gather(carried, self._outgoing(own), self._group, async_op=True)
        return self._waiting_for([work], [(whole, carried)])

    def all_to_all(self, parts: torch.Tensor, whole: torch.Tensor, sizes: list[int]) -> Callable[[], None]:
        """Collective: each rank's `whole` is cut into pieces of these sizes, and `parts` gets this rank's of each."""
        carried, cuts = self._incoming(parts), [size * whole.itemsize for size in sizes]
        own_cuts = [cuts[dist.get_rank()]] * len(cuts)
        work = dist.all_to_all_single(carried, self._outgoing(whole), own_cuts, cuts, self._group, async_op=True)
        return self._waiting_for([work], [(parts, carried)] if parts.numel() else [])
