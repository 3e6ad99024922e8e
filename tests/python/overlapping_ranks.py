"""Run by test_overlap.py on two ranks that share no memory: `overlapping_ranks.py FOLDER CASE...`."""

import os

import pytest
import torch
from on_ranks import ADAM, RANK, SIZE, assert_same, config, run, start
from torch import nn

import headrace
from headrace.training.links import DeviceLinks, HostLinks

LAYERS, WIDTH = 6, 32
on_their_way, ways = [], []  # The transfers that nobody has waited for yet, and the methods that have begun any.


def watch(kind, name):
    begin = getattr(kind, name)

    def watched(*arguments):
        wait = begin(*arguments)
        on_their_way.append(wait)
        ways.append(name)
        return lambda: (on_their_way.remove(wait), wait())[1]

    setattr(kind, name, watched)


watch(HostLinks, "start")
for method in ("exchange", "all_gather", "all_to_all"):
    watch(DeviceLinks, method)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def sample(rank):
    return torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(rank))


def transfers_go_on_behind_both_passes():
    plain = layers()
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    for _ in range(2):
        (sum(plain(sample(rank)).sum() for rank in range(SIZE)) / SIZE).backward()
        optimizer.step()
        optimizer.zero_grad()
    for stage in (3, 2, 0):
        engine = start(layers(), config=config(stage, gradient_accumulation_steps=1, gradient_clipping=0))
        for _ in range(2):
            forward, backward, x = [], [], sample(RANK).to(engine.device)
            ways.clear()
            for layer in engine.module:
                x = layer(x)
                forward.append(bool(on_their_way))
                x.register_hook(lambda _, seen=backward: seen.append(bool(on_their_way)))
            engine.backward(x.sum())
            assert not on_their_way
            engine.step()
        assert forward[:-1] == [stage == 3] * (LAYERS - 1)
        assert all(backward[1:])
        if engine.device.type != "cpu":
            assert set(ways) == {"start", "all_gather", *(["all_to_all"] if stage else [])}
        assert_same(engine.module, plain, 1e-4)


def buckets_are_capped_on_the_host_alone():
    settings = config()
    settings["zero_optimization"] |= {"reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": 4e8}
    engine = start(layers(), config=settings)
    expected = (1 << 23, 1 << 23) if engine.device.type == "cpu" else (5e8, 4e8)
    assert (engine._ranks.reduce_bucket, engine._ranks.gather_bucket) == expected


def a_rank_that_ends_with_transfers_on_their_way():
    engine = start(layers())
    x = sample(RANK).to(engine.device)
    engine.backward(engine(x).sum())
    if RANK == 1:
        print(f"rank {RANK} passed by ending", flush=True)
        engine.module[2].register_forward_hook(lambda *_: os._exit(0))
    for _ in range(2):
        with pytest.raises(headrace.HeadraceError, match=r"Rank 1 is gone|lost a transfer"):
            engine(x)


run(globals())
