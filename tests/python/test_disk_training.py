"""Training from the disk, in one process. on_ranks.py has the cases for several."""

import contextlib
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import headrace
from support.models import assert_agrees, mlp, streamed_twin

X = torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
ADAM = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
CONFIG = {"optimizer": {"type": "AdamW", "params": ADAM}, "gradient_clipping": 0}


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def train(engine, steps):
    for _ in range(steps):
        engine.backward(engine(X).square().mean())
        engine.step()


def reference(steps):
    model = mlp(256)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for _ in range(steps):
        model(X).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def test_a_streamed_model_keeps_its_budget_and_its_checkpoint(tmp_path):
    _, model = streamed_twin(lambda: mlp(256), tmp_path, budget="200KB")
    source = (tmp_path / "model.safetensors").read_bytes()
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "disk")}
    config = CONFIG | {"zero_optimization": {"stage": 3, "offload_param": nvme, "offload_optimizer": nvme}}
    engine, optimizer, _, _ = headrace.initialize(model=model, config=config)
    train(engine, 3)
    plain, plain_optimizer = reference(3)
    assert_agrees(engine(X), plain(X))
    ours, theirs = (each.state_dict()["state"][0] for each in (optimizer, plain_optimizer))
    assert ours["step"] == 3
    assert_agrees(ours["exp_avg_sq"], theirs["exp_avg_sq"].flatten())
    stats = headrace.stats(model)
    assert stats.peak_bytes <= stats.budget_bytes == 200_000
    assert stats.bytes_written == (1 + 3 * 4) * 4 * sum(p.numel() for p in plain.parameters())
    assert (tmp_path / "model.safetensors").read_bytes() == source


def test_an_optimizer_that_has_stepped_goes_on_from_the_disk():
    model, optimizer = reference(2)
    engine = headrace.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0}, budget="25%")[0]
    train(engine, 2)
    assert_agrees(engine(X), reference(4)[0](X))


def test_too_small_a_budget_names_one_that_works():
    model = nn.Sequential(nn.LayerNorm(40_000, bias=False))
    with pytest.raises(headrace.BudgetError, match=r"'0\.weight'") as caught:
        headrace.initialize(model=model, config=CONFIG, budget="110KB")
    least = int(str(caught.value).rpartition("(")[2].split()[0])
    engine = headrace.initialize(model=model, config=CONFIG, budget=least)[0]
    engine.backward(engine(torch.randn(3, 40_000)).sum())
    engine.step()
    assert headrace.stats(engine).peak_bytes <= least


def test_too_little_disk_space_is_found_before_the_model_changes(tmp_path):
    model = mlp(256)
    with files_of_at_most(2 << 20), pytest.raises(headrace.CheckpointError, match=r"3\.\d+ MB of space.*another disk"):
        headrace.initialize(model=model, config=CONFIG, budget="200KB", offload_dir=tmp_path)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert_agrees(model(X), mlp(256)(X), 0)


@pytest.mark.parametrize("fails_in", ["backward", "step", "save"])
def test_a_disk_that_fills_later_leaves_the_last_checkpoint_whole(fails_in, tmp_path):
    engine = headrace.initialize(model=mlp(256), config=CONFIG, budget="200KB", offload_dir=tmp_path)[0]
    train(engine, 1)
    engine.save_checkpoint(tmp_path / "run", "only")
    loss = engine(X).square().mean()
    if fails_in != "backward":
        engine.backward(loss)
        engine._offload.settle()
    actions = {"backward": lambda: (engine.backward(loss), engine.step()), "step": engine.step}
    with files_of_at_most(1 << 20), pytest.raises(headrace.CheckpointError, match="Free some disk space"):
        actions.get(fails_in, lambda: engine.save_checkpoint(tmp_path / "run", "only"))()
    if fails_in != "save":
        with pytest.raises(headrace.CheckpointError, match="resume with load_checkpoint"):
            engine.save_checkpoint(tmp_path / "run", "only")
    engine.load_checkpoint(tmp_path / "run")
    train(engine, 2)
    assert_agrees(engine(X), reference(3)[0](X))


def test_killed_runs_resume_to_the_weights_of_an_unbroken_one_that_shares_their_folder(tmp_path):
    def start(name):
        command = [sys.executable, Path(__file__).with_name("disk_run.py"), tmp_path / name, tmp_path / "disk", "40"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    delays, first_steps = random.Random(0), []
    with start("unbroken") as unbroken:
        for _ in range(3):
            with start("killed") as killed:
                lines = [killed.stdout.readline() for _ in range(3)]
                first_steps.append(int(lines[0].split()[1]))
                time.sleep(delays.random() * 0.05)
                killed.kill()
        with start("killed") as last:
            last.communicate()
        unbroken.communicate()
    assert (unbroken.returncode, last.returncode) == (0, 0)
    assert first_steps == sorted(set(first_steps))
    results = [headrace.load_state_dict(tmp_path / name / "final") for name in ("killed", "unbroken")]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert list((tmp_path / "disk").iterdir()) == []


def test_a_layer_that_thaws_after_initialize_is_named():
    model = mlp(256)
    model[1].requires_grad_(False)
    engine = headrace.initialize(model=model, config=CONFIG, budget="2MB")[0]
    model.requires_grad_(True)
    with pytest.warns(UserWarning, match="'1.0.weight', '1.0.bias': frozen at initialize"):
        train(engine, 1)
