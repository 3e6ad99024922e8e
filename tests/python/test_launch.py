"""`headrace launch`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.models import PROGRAM, run_program, run_python

REPORTER = "import json, os, sys; os.write(1, (json.dumps([dict(os.environ), sys.argv[1:]]) + '\\n').encode())"
# Each rank starts a child that leaves its session and ignores TERM.
PARENT = """
import os, signal, sys, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.write(1, f"{os.getpid()} {os.getppid()}\\n".encode())
    time.sleep(600)
for each in (signal.SIGINT, signal.SIGTERM):
    signal.signal(each, lambda number, _: (os.write(1, f"signal {number}\\n".encode()), os._exit(9)))
while not (os.environ["RANK"] == "1" and os.path.exists(sys.argv[1])):
    time.sleep(0.02)
sys.exit(7)
"""


def reports(output):
    return sorted(map(json.loads, output.splitlines()), key=lambda report: int(report[0]["RANK"]))


def test_ranks_get_torchruns_variables_and_their_arguments_as_they_are(tmp_path):
    (tmp_path / "a script.py").write_text(REPORTER)
    words = ["$(echo) *", "--num-processes", "", "-m", "run"]
    job = [
        "--nnodes=2",
        "--node_rank",
        "1",
        "--num-processes",
        "4",
        "--master_port",
        "1234",
        "--mixed_precision",
        "bf16",
    ]
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    found = reports(run_program("launch", *job, tmp_path / "a script.py", *words, env=environment, check=True).stdout)
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT", "ACCELERATE_MIXED_PRECISION"]
    assert [[variables[name] for name in names] for variables, _ in found] == [
        [rank, local, "4", "2", "1234", "bf16"] for rank, local in ("20", "31")
    ]
    assert all(arguments == words for _, arguments in found)
    assert int(found[0][0]["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.parametrize(("flags", "passed"), [([], ["--local_rank=0"]), (["--no_local_rank"], [])])
def test_deepspeeds_command_starts_the_native_launcher(flags, passed, tmp_path):
    (script := tmp_path / "script.py").write_text("import os, sys; print(os.environ['WORLD_SIZE'], *sys.argv[1:])")
    code = "from headrace.compat.deepspeed.launcher.runner import main; main()"
    assert run_python(code, "--num_gpus", "1", *flags, script, "own").split() == ["1", "own", *passed]


def test_accelerates_parser_starts_the_native_launcher(tmp_path):
    (tmp_path / "reporter.py").write_text(REPORTER)
    command = [
        sys.executable,
        "-m",
        "headrace.compat.accelerate.commands.launch",
        "--num_processes",
        "2",
        "--cpu",
        "-m",
        "reporter",
        "--x",
    ]
    found = reports(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout)
    assert [(variables["ACCELERATE_USE_CPU"], arguments) for variables, arguments in found] == [("true", ["--x"])] * 2


@pytest.mark.parametrize("ending", ["failure", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_is_left(ending, tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    command = [PROGRAM, "launch", "--nproc-per-node", "2", "--grace", "0.5", tmp_path / "parent.py", tmp_path / "fail"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        descendants = [pid for _ in range(2) for pid in launcher.stdout.readline().split()]
        time.sleep(0.2)
        (tmp_path / "fail").touch() if ending == "failure" else launcher.send_signal(ending)
        output, errors = launcher.communicate(timeout=30)
    assert len(descendants) == 4
    assert not [pid for pid in descendants if Path("/proc", pid).exists()]
    if ending == "failure":
        assert (launcher.returncode, errors) == (7, "headrace: Rank 1 exited with status 7.\n")
    elif ending != signal.SIGKILL:
        assert (launcher.returncode, output) == (128 + ending, f"signal {int(ending)}\n" * 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to launch"),
        (["absent.py"], "'absent.py' does not exist"),
        (["--processes", "2", __file__], "'--processes' is not an option"),
        (["--num-processes", "0", __file__], "at least one"),
        (["--num-processes", "3", "--num-machines", "2", __file__], "evenly"),
        (["--machine-rank", "1", __file__], "no machine 1"),
        (["--hostfile", "hosts", __file__], "each machine"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause):
    done = run_program("launch", *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr
