"""This process's part in the ranks' rounds. All its sharded models share one, so they cannot block each other."""

import atexit
import functools
import os
import sys
from collections.abc import Callable

import torch.distributed as dist

from headrace._native import engine
from headrace.errors import HeadraceError
from headrace.training import process_group
from headrace.training.links import HostLinks

_serving: list[engine.Ranks] = []


def _serve_until_all_have_ended(ranks: engine.Ranks, pid: int) -> None:
    failed = hasattr(sys, "last_value") or ranks.is_broken
    if pid == os.getpid() and dist.is_initialized() and not failed:
        try:
            ranks.wait(engine.Waiting.exit)
        except HeadraceError:  # The ranks that are still at work report it.
            return


@functools.lru_cache(1)
def _ranks_of(world: object) -> engine.Ranks:
    # With a group of their own, a round's short messages do not wait behind parameters and gradients.
    ranks = engine.Ranks(dist.get_rank(), dist.get_world_size(), HostLinks().start, HostLinks().start)
    if not ranks.shares_memory:
        keep_serving(ranks)
    return ranks


def keep_serving(ranks: engine.Ranks) -> None:
    """From now on others may need this rank for a gather, even before a collective of the user's and at its exit."""
    if ranks.size > 1 and ranks not in _serving:
        _serving.append(ranks)
        atexit.register(_serve_until_all_have_ended, ranks, os.getpid())


def the_ranks(port: int = 29500) -> engine.Ranks:
    process_group.start(port)
    return _ranks_of(dist.group.WORLD)


def alone() -> engine.Ranks:
    """A job of this process alone, which needs no torch.distributed."""

    def refuse(*_: object) -> None:
        raise HeadraceError("A rank that is alone has tried to reach another. Please report this.")

    return engine.Ranks(0, 1, refuse, refuse)


def on_rank_zero(ranks: engine.Ranks, action: Callable[[], None], call: str) -> None:
    """Collective. Rank 0 runs `action`, while the others serve it the weights that it asks for."""
    ranks.meet(call)
    ranks.together(action if ranks.rank == 0 else lambda: None, call)


def serve_until_all_are_here() -> None:
    """Call it before a collective of the user's, inside which this rank could not serve those that still compute."""
    if _serving and (ranks := the_ranks()) in _serving:
        ranks.wait(engine.Waiting.backward)
