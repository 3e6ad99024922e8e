"""torch.distributed under DeepSpeed's names."""

import datetime
import os

import torch.distributed as dist
from torch.distributed import (
    ReduceOp,
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    barrier,
    broadcast,
    destroy_process_group,
    is_initialized,
    new_group,
    recv,
    reduce,
    send,
)

from headrace.training import process_group

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "is_initialized",
    "new_group",
    "recv",
    "reduce",
    "send",
]


def init_distributed(
    dist_backend: str | None = None, *, distributed_port: int = 29500, timeout: datetime.timedelta | None = None
) -> None:
    process_group.start(distributed_port, dist_backend or "gloo", timeout)


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else process_group.world_size()


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))
