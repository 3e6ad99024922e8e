"""`deepspeed.ops.adam` and `deepspeed.utils`."""

import copy
import itertools
import logging
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import headrace
from headrace.compat import deepspeed
from headrace.compat.deepspeed import utils
from headrace.compat.deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from headrace.compat.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from support.models import run_program

exhaustive = pytest.mark.exhaustive
X = torch.linspace(-1, 1, 12).view(3, 4)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def train(model, optimizer, steps=3):
    def closure():
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


@pytest.mark.parametrize(
    ("ranks", "extent", "variables"),
    [
        (2, "sample", {}),
        pytest.param(2, "all", {}, marks=exhaustive),
        pytest.param(3, "all", {"HEADRACE_SHARED_MEMORY": "0"}, marks=exhaustive),
        pytest.param(1, "all", {}, marks=exhaustive),
        pytest.param(2, "all", {"HEADRACE_TEST_DEVICE": "toy"}, marks=exhaustive),
    ],
)
def test_accessors_at_every_stage_precision_and_place(ranks, extent, variables, tmp_path):
    script = Path(__file__).with_name("accessors_on_ranks.py")
    done = run_program("launch", "--num-processes", ranks, script, tmp_path, extent, env=os.environ | variables)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("passed") == ranks


def test_accessors_say_what_is_wrong_and_change_nothing():
    config = {"optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 3, "param_persistence_threshold": 0}}
    engine = deepspeed.initialize(model=build(), config=config)[0]
    weight = engine.module[0].weight
    for call, message in (
        (lambda: utils.safe_set_full_fp32_param(weight, torch.ones(3)), "has 20 values, but 3"),
        (lambda: utils.safe_get_full_optimizer_state(weight, "velocity"), "no 'velocity' for '0.weight'"),
        (lambda: utils.safe_set_full_optimizer_state(weight, torch.ones(5, 4), "exp_avg"), "Set it after a step"),
        (lambda: utils.safe_get_local_grad(torch.ones(2)), "Pass the model to initialize"),
    ):
        with pytest.raises(headrace.HeadraceError, match=message):
            call()
    with deepspeed.zero.GatheredParameters(weight), pytest.raises(headrace.HeadraceError, match="Set it after"):
        utils.safe_set_full_fp32_param(weight, torch.ones(5, 4))
    utils.safe_get_full_fp32_param(weight).zero_()
    assert torch.equal(utils.safe_get_full_fp32_param(weight), build()[0].weight)


@pytest.mark.parametrize(("make", "mode"), [(DeepSpeedCPUAdam, "adamw_mode"), (FusedAdam, "adam_w_mode")])
@pytest.mark.parametrize("decouples", [True, False])
def test_the_adam_classes_equal_pytorchs_with_and_without_an_engine(make, mode, decouples, tmp_path):
    settings = {"lr": 0.05, "betas": (0.7, 0.9), "weight_decay": 0.3}
    plain, alone, sharded = build(), build(), build()
    losses = train(plain, (torch.optim.AdamW if decouples else torch.optim.Adam)(plain.parameters(), **settings))
    assert train(alone, make(alone.parameters(), **settings, **{mode: decouples})) == pytest.approx(losses)

    def start(model):
        optimizer, config = make(model.parameters(), **settings, **{mode: decouples}), {"gradient_clipping": 0}
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    # The first step is the optimizer's own, and the last follows a checkpoint.
    optimizer = make(sharded.parameters(), **settings, **{mode: decouples})
    train(sharded, optimizer, 1)
    engine = deepspeed.initialize(model=sharded, optimizer=optimizer, config={"gradient_clipping": 0})[0]
    for tag in "ab":
        engine.backward(engine(X).square().sum())
        engine.step()
        engine.save_checkpoint(tmp_path, tag)
        (engine := start(build())).load_checkpoint(tmp_path, tag)
    for model in (alone, engine.module):
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_without_bias_correction_adam_follows_its_definition():
    weight = nn.Parameter(torch.tensor([1.0]))
    weight.grad = torch.tensor([2.0])
    FusedAdam([weight], lr=0.1, bias_correction=False, betas=(0.5, 0.75), eps=0).step()
    assert weight.item() == pytest.approx(1 - 0.1 * 1 / 1**0.5)
    weight.grad = torch.tensor([4.0])
    DeepSpeedCPUAdam([weight], lr=0.1, bias_correction=False, betas=(0.0, 0.75), eps=0).step()
    assert weight.item() == pytest.approx(0.9 - 0.1 * 4 / 4**0.5)


def test_cpu_adam_keeps_float32_moments_for_narrow_parameters_through_a_state_dict():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    weight.grad = torch.full_like(weight, 3)
    optimizer, resumed = DeepSpeedCPUAdam([weight], lr=0.25), DeepSpeedCPUAdam([weight])
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["param_groups"][0]["adam_w_mode"]  # DeepSpeed's own have none.
    resumed.load_state_dict(saved)
    torch.testing.assert_close(resumed.state[weight]["exp_avg"], torch.full([3], 0.3))
    resumed.step()
    assert weight.tolist() == [0.5] * 3


def test_adam_steps_streamed_weights(tmp_path):
    plain = build()
    headrace.save(plain, tmp_path)
    streamed = headrace.stream(build(), tmp_path, budget="1MB").requires_grad_()
    losses = train(plain, torch.optim.Adam(plain.parameters(), 0.05))
    assert train(streamed, FusedAdam(streamed.parameters(), 0.05)) == pytest.approx(losses, rel=1e-4)


def test_what_the_adam_classes_cannot_do_is_refused():
    class Custom(FusedAdam):
        def step(self):
            super().step()

    model = build()
    with pytest.raises(headrace.HeadraceError, match="no AMSGrad"):
        DeepSpeedCPUAdam(model.parameters(), amsgrad=True)
    with pytest.raises(headrace.HeadraceError, match="Custom is not known to be element-wise"):
        deepspeed.initialize(model=model, optimizer=Custom(model.parameters()), config={})


def test_leaf_modules_are_marked_and_reported():
    model = build()
    assert utils.set_z3_leaf_modules(model, [nn.Tanh, "Linear"]) == list(model)
    assert utils.unset_z3_leaf_modules(model, ["torch.nn.modules.linear.Linear"]) == [model[0], model[2]]
    assert utils.set_z3_leaf_modules_by_name(model, ["2", "3"], raise_if_not_found=False) == ([model[2]], ["3"])
    assert utils.get_z3_leaf_modules(model) == [model[1], model[2]]
    with pytest.raises(ValueError, match="No modules"):
        utils.set_z3_leaf_modules(model, [nn.Conv1d])


def test_log_dist_logs_on_the_listed_ranks(caplog):
    deepspeed.init_distributed()
    utils.logger.addHandler(caplog.handler)
    try:
        for ranks in ([0], [1], None, [-1]):
            deepspeed.log_dist(f"to {ranks}", ranks, logging.WARNING)
        utils.log_dist("below the level", [0])
    finally:
        utils.logger.removeHandler(caplog.handler)
    assert caplog.messages == ["[Rank 0] to [0]", "[Rank 0] to [-1]"]


def test_the_small_helpers():
    assert list(itertools.islice(utils.RepeatingLoader([1, 2]), 5)) == [1, 2, 1, 2, 1]
    assert list(utils.RepeatingLoader([])) == []
    with deepspeed.OnDevice(torch.bfloat16):
        model = nn.Sequential(build())
    weight = utils.recursive_getattr(model, "0.2.weight")
    assert (weight.dtype, weight.is_meta, torch.ones(1).dtype) == (torch.bfloat16, True, torch.float32)
    utils.recursive_setattr(model, "0.1", nn.ReLU())
    assert isinstance(model[0][1], nn.ReLU)


def test_adagrad_takes_deepspeeds_arguments():
    ours, plain = build(), build()
    losses = train(ours, DeepSpeedCPUAdagrad(model_params=ours.parameters(), lr=0.1, weight_decay=0.2))
    assert losses == train(plain, torch.optim.Adagrad(plain.parameters(), lr=0.1, weight_decay=0.2))


def test_a_destroyed_engine_leaves_its_model_to_the_next():
    config = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "zero_optimization": {"stage": 3}}
    ours, plain = build(), build()
    for _ in range(2):
        engine, *_ = headrace.initialize(model=ours, config=config | {"gradient_clipping": 0})
        engine.backward(engine(X).square().sum())
        engine.step()
        engine.backward(engine(X).sum())  # This gradient goes with its engine.
        engine.destroy()
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.1), 2)
    torch.testing.assert_close(ours(X), plain(X))
