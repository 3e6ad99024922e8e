"""Starting torch.distributed, and sending tensors between ranks."""

import datetime
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from headrace._native import engine
from headrace.errors import HeadraceError, describe

Transfers = Sequence[tuple[int, memoryview]]


def timeout() -> datetime.timedelta:
    return datetime.timedelta(seconds=engine.rank_timeout_seconds())


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else engine.find_rendezvous().world_size


def local_rank() -> int | None:
    """This rank's number on its machine, if a launcher has given it one."""
    implied = {} if dist.is_initialized() else engine.find_rendezvous().missing_variables
    number = os.environ.get("LOCAL_RANK", implied.get("LOCAL_RANK"))
    return None if number is None else int(number)


def usual_backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


def start(
    port: int = 29500, backend: str | None = None, patience: datetime.timedelta | None = None, finds_mpi: bool = True
) -> None:
    """Starts torch.distributed from a launcher's variables, or as a job of one, unless it has been started."""
    if dist.is_initialized():
        return
    place = engine.find_rendezvous(int(port)) if finds_mpi else engine.find_rendezvous_without_mpi(int(port))
    patience = patience or timeout()
    # Scripts and other libraries read these, whichever launcher has started the job.
    os.environ.update({name: value for name, value in place.missing_variables.items() if not os.environ.get(name)})
    rank, size, address = place.rank, place.world_size, (place.address, place.port)
    if place.interface:
        os.environ["GLOO_SOCKET_IFNAME"] = place.interface
    if place.is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store: Store
    try:
        if size == 1:
            store = HashStore()
        else:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server(address).detach() if place.serves and place.is_loopback else None
            shared = TCPStore(*address, size, place.serves, patience, False, master_listen_fd=listener)
            store = PrefixStore(engine.agree_on_prefix(place, _for_engine(shared), patience.total_seconds()), shared)
            _await_everyone(store, rank, size)
        dist.init_process_group(backend or usual_backend(), store=store, rank=rank, world_size=size, timeout=patience)
    except (OSError, RuntimeError) as error:
        raise HeadraceError(engine.describe_failure_to_join(place, describe(error))) from error


def _for_engine(store: Store) -> engine.RendezvousStore:
    """Each call enters Python, so that an interrupt ends the engine's wait."""
    return engine.RendezvousStore(
        lambda key, amount: store.add(key, amount),
        lambda key, value: store.set(key, value),
        lambda key: store.get(key).decode(),
    )


def _await_everyone(store: Store, rank: int, size: int) -> None:
    store.set(f"rank {rank}", "")
    try:
        store.wait([f"rank {other}" for other in range(size)])
    except RuntimeError as error:
        absent = [other for other in range(size) if not store.check([f"rank {other}"])]
        raise RuntimeError(f"rank {', '.join(map(str, absent))} did not come in time") from error


class Links:
    """A private group, so that the user's own collectives cannot pair up with the engine's."""

    def __init__(self) -> None:
        self._size, self._timeout = dist.get_world_size(), timeout()
        self._group: Any = dist.new_group(backend="gloo", timeout=self._timeout) if self._size > 1 else None

    def exchange_memory(self, sends: Transfers, receives: Transfers) -> tuple[int, bool] | None:
        """The engine's `Collective`. Each transfer is waited for by itself, so that a failure names its rank."""
        peer, works = 0, []
        try:
            for transfers, begin in ((receives, self._group.recv), (sends, self._group.send)):
                tags = [0] * self._size
                for peer, memory in transfers:
                    works.append((peer, begin([torch.frombuffer(memory, dtype=torch.uint8)], peer, tags[peer])))
                    tags[peer] += 1
            while works:
                peer, work = works.pop(0)
                work.wait(self._timeout)
        except RuntimeError as error:
            return peer, "Timed out" in str(error)
        return None


class DeviceLinks:
    """A private group for tensors on a device: NCCL on CUDA. Without such a library they go through the host."""

    def __init__(self, device: torch.device) -> None:
        backend = dist.Backend.default_device_backend_map.get(device.type)
        self._is_direct = backend is not None and dist.is_backend_available(backend)
        if dist.get_world_size() > 1:
            self._group: Any = dist.new_group(backend=backend if self._is_direct else "gloo", timeout=timeout())
            # NCCL needs every rank in a group's first call.
            dist.all_reduce(torch.zeros(1, device=device if self._is_direct else "cpu"), group=self._group)

    def exchange(self, sends: list[tuple[int, torch.Tensor]], receives: list[tuple[int, torch.Tensor]]) -> None:
        """With NCCL this only queues: the current stream waits for it."""
        batch, arrivals = [], []
        for transfers, begin in ((receives, dist.irecv), (sends, dist.isend)):
            for peer, tensor in transfers:
                if tensor.numel():
                    carried = tensor if self._is_direct else tensor.cpu()
                    batch.append(dist.P2POp(begin, carried, peer, self._group))
                    arrivals += [(tensor, carried)] if begin is dist.irecv and carried is not tensor else []
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()
        for tensor, carried in arrivals:
            tensor.copy_(carried)
