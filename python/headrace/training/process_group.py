"""Starting torch.distributed."""

import datetime
import os
import socket

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from headrace._native import engine
from headrace.errors import HeadraceError, describe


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
