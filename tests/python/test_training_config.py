"""The training configuration, against tables of what DeepSpeed does, and against DeepSpeed if it is installed."""

import argparse
import importlib.util
import inspect
import json
import operator
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy
import pytest
import torch
import transformers

import headrace
from headrace.compat import deepspeed
from headrace.training.configuration import read_config
from support.deepspeed_configs import ACCEPTED, ARGUMENTS, AUTO_ADAM, AUTO_BATCHES, AUTO_DECAY, REFUSED, SCHEDULES

ARGS = argparse.Namespace(**ARGUMENTS)
# A warning that a test does not expect fails it.
pytestmark = pytest.mark.filterwarnings("error:The configuration")


def start(config, args=None, **arguments):
    torch.manual_seed(0)
    return headrace.initialize(args, torch.nn.Linear(3, 2), config=config, **arguments)[0]


def summary(config):
    read, names = read_config(config, args=ARGS), {"device": "none", "host": "cpu", "disk": "nvme"}
    return {
        "micro": read.micro_batch,
        "accumulation": read.accumulation_steps,
        "clipping": read.gradient_clipping,
        "dtype": read.dtype.name,
        "stage": read.stage,
        "places": [names[read.parameters_place.name], names[read.optimizer_place.name]],
    }


def rates(section):
    """Each group's rate and betas, in each of 8 updates."""
    model = torch.nn.Linear(3, 2)
    groups = [{"params": [model.weight], "lr": 0.5}, {"params": [model.bias], "lr": 0.25}]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The configuration's 'scheduler.params.warmup_(type|max_lr)'")
        engine = headrace.initialize(model=model, optimizer=torch.optim.AdamW(groups), config={"scheduler": section})[0]
    found = []
    for _ in range(8):
        found.append([[group["lr"], *group["betas"]] for group in engine.optimizer.param_groups])
        engine.backward(engine(torch.ones(3)).sum())
        engine.step()
    return numpy.array(found)


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_deepspeed_takes_means_the_same(name):
    config, expected = ACCEPTED[name]
    assert summary(config) == expected


@pytest.mark.parametrize("key", REFUSED)
def test_what_would_change_the_result_is_refused_by_name(key):
    with pytest.raises(headrace.HeadraceError, match=re.escape(f"'{key}'")):
        read_config(REFUSED[key])


@pytest.mark.parametrize(("section", "expected", "betas"), SCHEDULES)
def test_schedules_give_deepspeeds_rates(section, expected, betas):
    found = rates(section)
    assert found[:, 0, 0] == pytest.approx(expected)
    assert found[-1, 0, 1:] == pytest.approx(betas)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ({"type": "WarmupLr"}, "'scheduler.type' is 'WarmupLr'"),
        ({"type": "ReduceLROnPlateau"}, "needs no metric"),
        ({"type": "StepLR"}, "step_size"),
        ({"type": "OneCycle"}, "cycle_min_lr"),
        ({"type": "WarmupLR", "params": {"warmup_max_lr": [1, 2]}}, "2 values, for 1 parameter groups"),
    ],
)
def test_a_wrong_scheduler_is_refused_before_the_optimizer_changes(scheduler, message):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with pytest.raises(headrace.HeadraceError, match=message):
        headrace.initialize(model=model, optimizer=optimizer, config={"scheduler": scheduler})
    assert optimizer.param_groups[0]["params"][0] is model.weight
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_key_that_deepspeed_ignores_draws_a_warning_unless_it_is_a_misspelling():
    with pytest.warns(UserWarning, match="'zero_optimization.overlap_comm' is not a key") as caught:
        start({"zero_optimization.overlap_comm": True})
    start({"zero_optimization.reduce_bucket_size": 4096})  # TRL adds this one, and its user cannot remove it.
    assert caught[0].filename == __file__
    for wrong, right in (("BF16", "bf16"), ("zero_optimisation", "zero_optimization"), ("optimiser", "optimizer")):
        with pytest.raises(headrace.HeadraceError, match=f"Write '{right}'"):
            read_config({wrong: {}})


def test_dictionaries_may_hold_what_json_cannot(tmp_path):
    offload = {"stage": numpy.int64(2), "offload_optimizer": {"device": "nvme", "nvme_path": tmp_path / "disk"}}
    config = {"zero_optimization": offload, "gradient_clipping": float("inf"), "optimizer": {"type": "Adam"}}
    engine = start(config | {"torch_autocast": {"enabled": False, "dtype": torch.bfloat16}})
    assert (engine.zero_optimization_stage(), (tmp_path / "disk").is_dir()) == (2, True)
    with pytest.raises(headrace.HeadraceError, match="lr' is 'nan'"):
        start({"optimizer": {"type": "Adam", "params": {"lr": float("nan")}}})


def test_a_file_may_be_hjson(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{\n  # Two steps.\n  gradient_accumulation_steps: 2\n  "bf16": {"enabled": true,},\n}\n')
    engine = start(None, argparse.Namespace(deepscale_config=path))
    assert (engine.gradient_accumulation_steps(), engine.bfloat16_enabled()) == (2, True)
    for broken in ('{"bf16": {"enabled": true}', "", "weights"):
        path.write_text(broken)
        with pytest.raises(headrace.HeadraceError, match="JSON"):
            start(path)


def test_auto_comes_from_training_arguments(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **ARGUMENTS)
    engine = start(ACCEPTED["all from a trainer's arguments"][0], arguments)
    group = engine.optimizer.param_groups[0]
    assert (group["betas"], group["eps"], group["weight_decay"]) == ((0.8, 0.95), 1e-6, 0.05)
    assert (engine.train_batch_size(), engine.gradient_accumulation_steps(), engine.bfloat16_enabled()) == (6, 3, True)
    # A quarter of 10 updates, rounded up, is warm-up.
    for iteration, rate in ((1, 2e-5 * numpy.log(2) / numpy.log(3)), (3, 2e-5), (9, 2e-5 / 7)):
        engine.lr_scheduler.step(iteration)
        assert engine.get_lr() == pytest.approx([rate])


def test_an_auto_total_comes_from_the_epochs_and_the_data():
    args = argparse.Namespace(**ARGUMENTS | {"max_steps": -1, "num_train_epochs": 2.5, "warmup_steps": 0})
    config = AUTO_BATCHES | {"optimizer": AUTO_ADAM, "scheduler": AUTO_DECAY}
    # 13 samples are 7 batches and so 3 updates in each epoch, which makes 8.
    engine = start(config, args, training_data=torch.zeros(13, 3))
    engine.lr_scheduler.step(7)
    assert engine.get_lr() == pytest.approx([2e-5 / 6])
    with pytest.raises(headrace.HeadraceError, match="total_num_steps' has no default"):
        start(config, args)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (("auto", None, None), (2, 3)),
        (("auto", 5, "auto"), (5, 3)),
        (("auto", "auto", 1), (2, 1)),
        ((12, "auto", None), (2, 6)),
        ((20, 5, "auto"), (5, 4)),
        ((None, 5, None), (5, 1)),
    ],
)
def test_batch_sizes_that_are_written_out_count_before_the_arguments(sizes, expected):
    read = read_config(dict(zip(AUTO_BATCHES, sizes, strict=False)), args=ARGS)
    assert (read.micro_batch, read.accumulation_steps) == expected


def test_a_batch_size_that_contradicts_the_arguments_is_refused():
    with pytest.raises(headrace.HeadraceError, match="is 7, but args ask for batches of 2 in 3"):
        read_config(AUTO_BATCHES | {"train_batch_size": 7}, args=ARGS)


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_auto_without_a_value_keeps_the_default_and_warns(kind):
    optimizer = {"type": kind, "params": {"lr": "auto", "weight_decay": "auto"}}
    config = {"optimizer": optimizer, "bf16": {"enabled": "auto"}, "gradient_accumulation_steps": "auto"}
    with pytest.warns(UserWarning, match="auto") as caught:
        engine = start(config, argparse.Namespace(weight_decay=0.25))
    named = set(re.findall(r"'([\w.]+)'", str(caught[0].message)))
    assert named == {"optimizer.params.lr", "bf16.enabled", "gradient_accumulation_steps"}
    assert (engine.get_lr(), engine.optimizer.param_groups[0]["weight_decay"]) == ([1e-3], 0.25)


def test_auto_that_changes_no_result_draws_no_warning():
    config = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "param_persistence_threshold": "auto"},
        "optimizer": AUTO_ADAM,
        "scheduler": AUTO_DECAY,
    }
    with deepspeed.zero.Init(config=config, pin_memory=True, data_parallel_group=None):
        model = torch.nn.Linear(3, 2)
    assert (model.weight.dtype, model.weight.ds_numel) == (torch.bfloat16, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    engine = headrace.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    assert (engine.train_batch_size(), engine.get_lr()) == (4, [0.5])


@pytest.mark.parametrize("more", [{}, {"amsgrad": True}, {"adam_w_mode": False}])
def test_torch_adam_has_pytorchs_defaults(more):
    params = {"lr": 0.1, "torch_adam": True, **more}
    engine = start({"optimizer": {"type": "Adam", "params": params}, "gradient_clipping": 0})
    torch.manual_seed(0)
    plain = torch.nn.Linear(3, 2)
    make = torch.optim.AdamW if more.get("adam_w_mode", True) else torch.optim.Adam
    optimizer = make(plain.parameters(), 0.1, amsgrad="amsgrad" in more)
    for size in (100.0, 0.0, 0.0):
        engine.backward(engine(torch.full([3], size)).sum())
        engine.step()
        plain(torch.full([3], size)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(engine.module.weight, plain.weight)


@pytest.mark.parametrize("stage", [1, 3])
def test_bf16_skips_a_step_whose_gradient_is_not_finite(stage):
    engine = start({"bf16": {"enabled": True}, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": stage}})
    before = engine.module.weight.detach().clone()
    engine.backward(engine(torch.full([3], torch.inf, dtype=torch.bfloat16)).sum())
    engine.step()
    assert engine.skipped_steps == 1
    assert torch.equal(engine.module.weight, before)


def test_buffers_take_the_dtype_that_is_asked_for():
    for types, expected in (({}, torch.bfloat16), ({"buffer_dtype": "fp32"}, torch.float32)):
        config = {"bf16": {"enabled": True}, "data_types": types}
        assert headrace.initialize(model=torch.nn.BatchNorm1d(2), config=config)[0].running_var.dtype == expected


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    # It is not among the requirements: once it is installed, accelerate imports it to unwrap any model.
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed")
    path = tmp_path_factory.mktemp("oracle") / "findings.json"
    subprocess.run([sys.executable, Path(__file__).with_name("deepspeed_oracle.py"), path], check=True)
    return json.loads(path.read_text())


def test_deepspeed_agrees_with_the_tables(oracle):
    assert oracle["accepted"] == {name: expected for name, (_, expected) in ACCEPTED.items()}
    for (section, *_), theirs in zip(SCHEDULES, oracle["rates"], strict=True):
        numpy.testing.assert_allclose(rates(section), theirs, atol=1e-12, err_msg=str(section))


def test_auto_is_filled_as_transformers_fills_it(oracle):
    ours, theirs = start(ACCEPTED["all from a trainer's arguments"][0], ARGS), start(oracle["filled"])
    assert ours.optimizer.defaults == theirs.optimizer.defaults
    for iteration in range(10):
        ours.lr_scheduler.step(iteration)
        theirs.lr_scheduler.step(iteration)
        assert ours.get_lr() == theirs.get_lr()


def test_every_key_that_deepspeed_reads_is_known(oracle):
    assert len(oracle["fields"]) > 60
    assert len(oracle["top_level_keys"]) > 50
    for config in oracle["fields"] + [{key: None} for key in oracle["top_level_keys"]]:
        assert read_config(config).warnings == []


def test_the_stand_in_has_deepspeeds_signatures(oracle):
    for name, theirs in oracle["signatures"].items():
        parameters = inspect.signature(operator.attrgetter(name)(deepspeed)).parameters.values()
        assert [[each.name, repr(each.default)] for each in parameters] == theirs
    for name, theirs in oracle["keywords"].items():
        assert set(theirs) <= set(inspect.signature(operator.attrgetter(name)(deepspeed)).parameters)
