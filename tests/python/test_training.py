"""Sharded training. The cases themselves are in on_ranks.py."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import headrace
from support.models import PROGRAM, mlp, run_program

SCRIPT = Path(__file__).with_name("on_ranks.py")
EAGER = [
    "stages",
    "recomputation",
    "own_optimizers",
    "schedule_and_evaluation",
    "narrow",
    "built_sharded",
    "streamed",
    "offloaded",
    "data",
]
EVERYTHING = [*EAGER, "compiled", "skipped_frames", "saving", "resuming", "habits_of_scripts"]
EVERYTHING += ["plain_loop", "tied_rows", "hooks_that_are_gone"]
exhaustive = pytest.mark.exhaustive


def launch(ranks, folder, cases, shared=True, timeout=120):
    environment = os.environ | {"HEADRACE_SHARED_MEMORY": str(int(shared))}
    return run_program(
        "launch", "--num-processes", ranks, "--timeout", timeout, SCRIPT, folder, *cases, env=environment
    )


def check(done, ranks, cases):
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-6000:]
    assert done.stdout.count("passed") == ranks * len(cases)


@pytest.mark.parametrize(
    ("ranks", "shared"),
    [(2, True), *(pytest.param(*each, marks=exhaustive) for each in [(1, True), (2, False), (3, True), (3, False)])],
)
def test_weights_equal_one_plain_processs(ranks, shared, tmp_path):
    cases = EVERYTHING + ["diverging", "loopback_only"] * (ranks > 1)
    check(launch(ranks, tmp_path, cases, shared), ranks, cases)


def test_a_checkpoint_resumes_on_any_number_of_ranks(tmp_path):
    check(launch(2, tmp_path, ["saving"]), 2, ["saving"])
    for ranks in (1, 3):
        check(launch(ranks, tmp_path, ["resuming"]), ranks, ["resuming"])


def test_a_stuck_rank_is_named_and_the_job_ends(tmp_path):
    done = launch(2, tmp_path, ["stuck"], timeout=15)
    assert done.returncode == 1
    assert "Rank 1 has not answered for 15 s" in done.stderr


@exhaustive
def test_torchrun_works_too(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--nproc-per-node=2",
        SCRIPT,
        tmp_path,
        "stages",
    ]
    check(subprocess.run(command, capture_output=True, text=True), 2, ["stages"])


@pytest.fixture
def two_hosts():
    names = [f"headrace-{os.getpid()}-{side}" for side in range(2)]
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    try:
        subprocess.run(["ip", "netns", "add", names[1]], check=True)
        if subprocess.run(
            ["ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]]
        ).returncode:
            pytest.skip("this kernel has no veth devices")
        for side, name in enumerate(names):
            for command in (f"address add 10.9.0.{side + 1}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts(two_hosts, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "HEADRACE_SHARED_MEMORY": "0", "OMP_NUM_THREADS": "1"}
    job = ["launch", "--num_machines", "2", "--main_process_ip", "10.9.0.1", "--timeout", "120"]
    commands = [
        ["ip", "netns", "exec", name, PROGRAM, *job, "--machine_rank", str(side), SCRIPT, tmp_path, "stages"]
        for side, name in enumerate(two_hosts)
    ]
    hosts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) for command in commands]
    assert [host.communicate()[0] for host in hosts] == ["rank 0 passed stages\n", "rank 1 passed stages\n"]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"train_batch_size": 7, "gradient_accumulation_steps": 2}, "'train_batch_size'"),
        ({"gradient_cliping": 1}, "'gradient_cliping' is not a key"),
        ({"gradient_accumulation_steps": 1.5}, "'gradient_accumulation_steps'"),
        ({"zero_optimization": {"stage": 4}}, "'zero_optimization.stage'"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights' would change the result"),
        ({"zero_optimization": {"offload_param": {"device": "tape"}}}, "offload_param.device"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "nvme"}}}, "stage' must be 3"),
        ({"zero_optimization": {"budget": "lots"}}, "'zero_optimization.budget'"),
        ({"zero_optimization": {"budget": 1e6}, "optimizer": {"type": "SGD"}}, "SGD cannot keep its state on a disk"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "'fp16.enabled'"),
        ({"optimizer": {"type": "Lamb"}}, "'optimizer.type'"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}}, "'optimizer.params.betas'"),
        ({"optimizer": {"type": "SGD", "params": {"rate": 1}}}, "'optimizer.params'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
        ("nothing.json", "nothing.json"),
    ],
)
def test_a_wrong_configuration_names_its_key_before_anything_starts(config, key):
    with pytest.raises(ValueError, match=key):
        headrace.initialize(model=mlp(), config=config)
    assert not torch.distributed.is_initialized()


def test_an_optimizer_that_is_not_elementwise_is_refused_by_name():
    model = mlp()
    with pytest.raises(ValueError, match="Adafactor is not known to be element-wise"):
        headrace.initialize(model=model, optimizer=torch.optim.Adafactor(model.parameters()), config={})


def test_one_process_needs_no_launcher_and_takes_a_configuration_as_people_write_them(tmp_path):
    config = {
        "train_batch_size": "auto",
        "steps_per_print": 2e3,
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "amp": {"enabled": False, "opt_level": "O1"},
        "gradient_clipping": 0,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "adam_w_mode": False}},
        "zero_optimization": {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": 1e2},
    }
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    plain, x = mlp(), torch.ones(2, 128)
    try:
        engine = headrace.initialize(argparse.Namespace(deepspeed_config=tmp_path / "config.json"), mlp())[0]
        engine.backward(engine(x).sum())
        engine.step()
    finally:
        torch.distributed.destroy_process_group()
    plain(x).sum().backward()
    torch.optim.Adam(plain.parameters(), 0.01, weight_decay=0.1).step()
    torch.testing.assert_close(engine(x), plain(x), rtol=0, atol=1e-3)
