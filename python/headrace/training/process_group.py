"""Starting torch.distributed, and sending tensors between ranks."""

import datetime
import ipaddress
import json
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from headrace.errors import ArgumentError, HeadraceError, describe

Transfers = Sequence[tuple[int, torch.Tensor]]


def timeout() -> datetime.timedelta:
    text = os.environ.get("HEADRACE_TIMEOUT", "1800")
    if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
        raise ArgumentError(f"HEADRACE_TIMEOUT is {text!r}. Give a number of seconds.")
    return datetime.timedelta(seconds=float(text))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.IPv4Address(address).is_loopback
    except ValueError:
        return address == "localhost"


def start(port: int = 29500, backend: str = "gloo", patience: datetime.timedelta | None = None) -> None:
    """From a launcher's environment, or alone. It does nothing if torch.distributed has been started."""
    if dist.is_initialized():
        return
    rank, size, patience = int(os.environ.get("RANK", "0")), world_size(), patience or timeout()
    address, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), int(os.environ.get("MASTER_PORT", port))
    if _is_loopback(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store: Store
    try:
        if size == 1:
            store = HashStore()
        else:
            # torchrun keeps the store itself.
            serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server((address, port)).detach() if serves and _is_loopback(address) else None
            shared = TCPStore(address, port, size, serves, patience, False, master_listen_fd=listener)
            store = PrefixStore(f"headrace {os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", shared)
            _await_everyone(store, rank, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    except (OSError, RuntimeError) as error:
        raise HeadraceError(
            f"Rank {rank} cannot join the others at {address}:{port} ({describe(error)}). Check the address and the "
            "port, and that every rank was started."
        ) from error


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
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self._timeout = timeout()
        self._group: Any = dist.new_group(backend="gloo", timeout=self._timeout) if self.others else None
        self.is_broken = False

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Between two ranks, tensors pair up in order. Each is waited for by itself, so a failure names its rank."""
        peer, works = 0, []
        try:
            for transfers, begin in ((receives, "recv"), (sends, "send")):
                tags = [0] * self.size
                for peer, tensor in transfers:
                    if tensor.numel():
                        works.append((peer, getattr(self._group, begin)([tensor.view(torch.uint8)], peer, tags[peer])))
                        tags[peer] += 1
            while works:
                peer, work = works.pop(0)
                work.wait(self._timeout)
        except RuntimeError as error:
            self.is_broken = True
            what = (
                f"has not answered for {self._timeout.total_seconds():g} s" if "Timed out" in str(error) else "is gone"
            )
            raise HeadraceError(
                f"Rank {peer} {what}, and rank {self.rank} was waiting for it. Look for its own error, or for code "
                "that only some ranks run. HEADRACE_TIMEOUT sets how many seconds to wait."
            ) from error

    def all_gather(self, mine: torch.Tensor) -> torch.Tensor:
        everyones = mine.repeat(self.size, 1)
        self.exchange([(rank, mine) for rank in self.others], [(rank, everyones[rank]) for rank in self.others])
        return everyones

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        mine = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = self.all_gather(torch.tensor([len(mine)], device="cpu")).flatten().tolist()
        texts = self.all_gather(torch.nn.functional.pad(mine, (0, max(lengths) - len(mine)), value=ord(" ")))
        return [json.loads(bytes(text.tolist())) for text in texts]
