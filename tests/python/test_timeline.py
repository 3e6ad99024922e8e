import json
import os

import pytest
import torch
from torch import nn

import headrace
from support.models import mlp, run_python, streamed_twin


def spans_in(path, *kinds):
    return [event for event in json.loads(path.read_text()) if event["name"] in kinds]


def test_reads_stalls_and_compute_add_up_to_the_stats(tmp_path):
    name = 'odd "näme"\x1b\\'
    model = streamed_twin(
        lambda: nn.ModuleDict({name: nn.Linear(900, 900, False)}), tmp_path, budget="1MB", io="direct"
    )[1]
    with headrace.timeline(tmp_path / "trace.json"):
        model = headrace.stream(model, tmp_path, budget="1MB", io="direct")
        model[name](torch.ones(1, 900))
        stats = headrace.stats(model)
    model[name](torch.ones(1, 900))
    reads, stalls, work = (spans_in(tmp_path / "trace.json", kind) for kind in ("read", "stall", "compute"))
    assert sum(span["args"]["bytes"] for span in work) == 4 * 900 * 900
    assert sum(span["args"]["bytes"] for span in reads) == pytest.approx(stats.bytes_read, abs=1_000_000)
    assert sum(span["dur"] for span in stalls) / 1e6 >= stats.stall_seconds > 0
    assert {span["args"]["of"] for span in reads + stalls + work} == {f"{name}.weight"}
    assert {span["tid"] for span in work + stalls}.isdisjoint(span["tid"] for span in reads)


def test_the_variable_records_until_exit_and_leaves_forked_children_out(tmp_path):
    code = """
import os, subprocess, sys, torch, headrace
config = {"optimizer": {"type": "Adam"}}
engine = headrace.initialize(model=torch.nn.Linear(400, 400), config=config, budget="2MB")[0]
engine.backward(engine(torch.ones(400)).sum())
engine.step()
subprocess.run([sys.executable, "-c", "from headrace._native import engine; engine.WeightStore(1 << 20)"], check=True)
sys.exit() if os.fork() == 0 else os.wait()
"""
    run_python(code, env=os.environ | {"HEADRACE_TIMELINE": str(tmp_path / "trace.json")})
    seen = {
        (span["name"], span["args"]["of"]) for span in spans_in(tmp_path / "trace.json", "read", "write", "compute")
    }
    assert seen >= {("read", "training state"), ("write", "training state"), ("compute", "Adam")}
    assert [spans_in(path, "read") for path in tmp_path.glob("trace.process-*.json")] == [[]]


def test_a_timeline_that_cannot_be_kept_says_so(tmp_path):
    with pytest.raises(headrace.CheckpointError, match="absent"), headrace.timeline(tmp_path / "absent/trace.json"):
        pass
    with pytest.raises(headrace.CheckpointError, match="No space"), headrace.timeline("/dev/full"):
        headrace.stream(mlp(), budget="100KB")
    with (
        headrace.timeline(tmp_path / "a.json"),
        pytest.raises(ValueError, match="already"),
        headrace.timeline(tmp_path / "b.json"),
    ):
        pass
    assert spans_in(tmp_path / "a.json", "read") == []
