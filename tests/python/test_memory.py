"""The memory of the whole process, as the kernel counts it, stays near the budget for a model twelve times as large.

`stats().peak_bytes` cannot show this: it counts only the store's own arena, whose size is the budget.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from support.converted import MOVING, save_converted

MB, BUDGET_MB = 1_000_000, 16
CHAINS = ["transposed", "transposed_stack", "interleaved", "turned_experts", "joined_columns", "rope", "unpadded"]
# What each work may take beside the budget. The model has 200 MB, and its two largest weights 18 MB each.
ALLOWANCES_MB = {
    "loading": 6,
    "loading_narrow": 10,
    "streaming": 6,
    "forward": 12,  # Activations, and the BLAS's own buffers.
    "generation": 6,
    "long_prompt": 6 + 40,  # Activations.
    "backward": 8,
    "edits": 6,
    "copying": 6,
    "saving": 6 + 17,  # Write buffers.
    "converting": 6 + 4,  # The part of a matrix that is being transposed.
    "converting_back": 6 + 4 + 17,
    "training": 6 + 19 + 17,  # One whole gradient, and write buffers.
    "resuming": 10 + 26,  # Read buffers for a weight and its two moments.
}


def bound(work):
    return (BUDGET_MB + ALLOWANCES_MB[work]) * MB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    for name, (width, depth, vocabulary) in {"tiny": (64, 1, 300), "large": (512, 12, 9000)}.items():
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
        config = transformers.LlamaConfig(num_hidden_layers=depth, vocab_size=vocabulary, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / name)
        # The large one has 130 MB, in stacks of 33 MB and matrices of 8 MB.
        save_converted(folder / name / "converted", [chain for chain in CHAINS if chain in MOVING], 2 * width)
    yield folder
    shutil.rmtree(folder)


def measure(folder, budget, *works):
    # With a fixed threshold, glibc gives large blocks back when they are freed, so the figures repeat.
    environment = os.environ | {
        "MALLOC_MMAP_THRESHOLD_": "131072",
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, Path(__file__).with_name("memory_run.py"), folder, budget, *works]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def growth(folder):
    return measure(folder, f"{BUDGET_MB}MB", *ALLOWANCES_MB, "cloning")


@pytest.mark.parametrize("work", ALLOWANCES_MB)
def test_the_process_grows_by_little_more_than_the_budget(work, growth):
    assert growth[work] < bound(work)


def test_memory_outside_the_budget_is_seen(growth):
    assert growth["cloning"] > 190 * MB > max(map(bound, ALLOWANCES_MB))


@pytest.mark.exhaustive
def test_each_bound_is_exceeded_under_a_large_budget(folder):
    growth = measure(folder, "1GB", *ALLOWANCES_MB)
    assert [work for work in ALLOWANCES_MB if growth[work] < 1.5 * bound(work)] == []
