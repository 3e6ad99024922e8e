"""Run by test_device_training.py on every rank of a job that has accelerators: `device_ranks.py FOLDER CASE...`."""

import functools
import os
from unittest import mock

import pytest
import torch
from on_ranks import ADAM, FOLDER, RANK, SIZE, assert_same, batch, build, config, on_disk, reference, run, start, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import headrace
from headrace.compat import deepspeed
from headrace.training import staging

IS_REAL = os.environ["HEADRACE_TEST_DEVICE"] == "real"


class Operators(TorchDispatchMode):
    """Notes the operators' names, and how each copy between the host and a device is made."""

    def __init__(self):
        super().__init__()
        self.names, self.copies = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.add(name := func.overloadpacket.__name__)
        source = args[1] if name == "copy_" else args[0] if name == "_to_copy" else None
        if type(source) is torch.Tensor and source.is_cpu != result.is_cpu and source.numel():
            host, there = (source, result) if source.is_cpu else (result, source)
            is_queued = name == "copy_" and args[2:] == (True,) and host.is_pinned()
            self.copies.append((source.is_cpu, is_queued, torch.accelerator.current_stream(there.device)))
        return result


def resuming_optimizers_that_count_on_the_device():
    makers = [
        functools.partial(torch.optim.AdamW, fused=True, **ADAM),
        functools.partial(torch.optim.ASGD, foreach=True),
    ]
    if IS_REAL:
        makers += [functools.partial(kind, capturable=True, **ADAM) for kind in (torch.optim.Adam, torch.optim.NAdam)]
    for make in makers:
        first, second = (start(optimizer=make) for _ in range(2))
        train(first, range(2))
        first.save_checkpoint(FOLDER / "counting")
        second.load_checkpoint(FOLDER / "counting")
        places = [
            {(i, key): value.device for i, state in states.items() for key, value in state.items()}
            for states in (engine.optimizer.state_dict()["state"] for engine in (first, second))
        ]
        assert places[0] == places[1]
        assert set(places[1].values()) == {second.device}
        train(second, range(2, 6))
        plain = {key: value for key, value in make.keywords.items() if key in ADAM}
        assert_same(second.module, reference(6, functools.partial(make.func, **plain)), 1e-4)


def the_engines_adam_is_fused():
    for decouples, kind in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):
        engine = start(config=config(optimizer={"type": "Adam", "params": ADAM | {"adam_w_mode": decouples}}))
        train(engine, range(5))
        engine.backward(engine([(ids.to(engine.device), route) for ids, route in batch(5)[RANK::SIZE]]))
        with Operators() as seen:
            engine.step()
        assert f"_fused_{kind.__name__.lower()}_" in seen.names
        assert not seen.names & {"sqrt", "_foreach_sqrt"}
        assert_same(engine.module, reference(6, functools.partial(kind, **ADAM)), 1e-4)


def offloading(place, **keys):
    settings = config()
    settings["zero_optimization"][place] = {"device": "cpu", **keys}
    return settings


def offloaded_values_cross_in_pinned_memory():
    """Alone, a rank has no other copies: several on the stand-in exchange their tensors through the host."""
    for keys in ({}, {"pin_memory": False}):
        engine = start(
            nn.Sequential(nn.Linear(40, 50), nn.Linear(50, 3)), config=offloading("offload_optimizer", **keys)
        )
        x, computing = torch.ones(2, 40, device=engine.device), torch.accelerator.current_stream(engine.device)
        with Operators() as seen:
            for _ in range(2):
                engine.backward(engine(x).sum())
                engine.step()
        queued = [is_upload for is_upload, is_queued, stream in seen.copies if is_queued and stream != computing]
        assert (queued.count(False), queued.count(True) >= 4) == ((0, False) if keys else (8, True)), seen.copies
        assert SIZE > 1 or len(seen.copies) == (12 if keys else len(queued)), seen.copies


def gradients_that_exceed_the_staging_memory():
    """The larger matrices do not fit into this ring, and the smaller ones go round it."""
    ways = [offloading("offload_optimizer"), offloading("offload_param"), on_disk("none"), on_disk()]
    for settings in (*ways, offloading("offload_optimizer", pin_memory=False)):
        with mock.patch.object(staging, "MOST_BYTES", 1024 if SIZE == 1 else 512):
            engine = start(config=settings)
        train(engine, range(6))
        assert_same(engine.module, reference(6), 1e-4)
    engine = start(config=offloading("offload_optimizer") | {"bf16": {"enabled": True}})
    train(engine, range(4))
    assert_same(engine.module, reference(4), 0.03)


def gradients_on_their_way_are_read_and_discarded():
    for place in ("offload_optimizer", "offload_param"):
        engine, plain = start(config=offloading(place)), build()
        train(engine, [1])
        engine.zero_grad()
        engine.backward(engine([(ids.to(engine.device), route) for ids, route in batch(0)[RANK::SIZE]]))
        (plain(batch(0)) / 2).backward()
        for ours, theirs in zip(engine.blocks[0].up.parameters(), plain.blocks[0].up.parameters(), strict=True):
            torch.testing.assert_close(deepspeed.utils.safe_get_full_grad(ours).cpu(), theirs.grad, rtol=0, atol=1e-5)


def offloaded_parameters_keep_to_the_live_limit():
    for live, expected in ((5e5, 2_000_000), (0, 1 << 20), (None, 4e9)):
        settings = offloading("offload_param")
        settings["zero_optimization"] |= {} if live is None else {"stage3_max_live_parameters": live}
        engine = start(config=settings)
        train(engine, range(2))
        assert_same(engine.module, reference(2), 1e-4)
        free = torch.accelerator.get_memory_info(engine.device)[0]
        assert headrace.stats(engine).budget_bytes == pytest.approx(min(expected, 0.8 * free), rel=0.01)


run(globals())
