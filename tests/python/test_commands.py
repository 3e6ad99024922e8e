"""The native commands that read and write checkpoints."""

import json
import os
import pty
import subprocess

import pytest
import safetensors.torch
import torch

import headrace
from support.models import PROGRAM, assert_agrees, run_program, transformers_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    transformers_model("llama", 12)[0].save_pretrained(folder, max_shard_size="1MB")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def test_inspect_folds_repeated_blocks(llama):
    lines = [line.split() for line in run_program("inspect", llama, check=True).stdout.splitlines()]
    assert ["0-11", "(12", "times)", "1.78", "MB"] in lines
    assert [line for line in lines if line[:1] == ["k_proj.weight"]] == [
        ["k_proj.weight", "98.3", "KB", "F32", "[32,", "64]"]
    ]


def test_inspect_does_not_fold_a_block_that_differs(tmp_path):
    headrace.save_state_dict({f"{i}.w": torch.zeros(3 if i == 2 else 2) for i in (0, 1, 2, 3, 5, 6)}, tmp_path)
    labels = [line.split()[0] for line in run_program("inspect", tmp_path).stdout.split("\n\n")[1].splitlines()]
    assert labels == ["0-1", "w", "2.w", "3.w", "5-6", "w"]


def test_inspect_as_json(llama):
    report = json.loads(run_program("inspect", llama, "--json", "--check", check=True).stdout)
    state = transformers_model("llama", 12)[0].state_dict()
    homes = json.loads((llama / "model.safetensors.index.json").read_text())["weight_map"]
    expected = {name: (list(t.shape), t.nbytes, homes[name], 0) for name, t in state.items()}
    assert {t["name"]: (t["shape"], t["bytes"], t["file"], t["nans"]) for t in report["tensors"]} == expected
    assert report["total_bytes"] == sum(t.nbytes for t in state.values())


def test_check_counts_what_is_not_finite(tmp_path):
    values = torch.zeros(3_000_000)
    values[[0, 1_500_000, -1]], values[7] = torch.nan, -torch.inf
    headrace.save_state_dict({"half": values.half(), "double": values[:9].double(), "fine": values[1:7]}, tmp_path)
    assert run_program("inspect", tmp_path).returncode == 0
    done = run_program("inspect", tmp_path, "--check")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-2:] == ["double: 1 NaN, 1 infinite", "half: 3 NaN, 1 infinite"]


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path):
    name = "a\x1b[2J\x9b\u202e\r\x7f" + ".x" * 5000
    safetensors.torch.save_file({name: torch.tensor(torch.nan)}, tmp_path / "model.safetensors", {name: name})
    for flags in ([], ["--json"]):
        output = subprocess.run([PROGRAM, "inspect", tmp_path, "--check", *flags], capture_output=True).stdout.decode()
        assert output.replace("\n", "").isprintable()
    assert json.loads(output)["metadata"] == {name: name}


def test_convert_casts_and_reshards_into_a_folder_that_transformers_opens(llama, tmp_path):
    run_program("convert", llama, tmp_path, "--storage-dtype", "bf16", "--max-shard-size", "300KB", check=True)
    plain, inputs = transformers_model("llama", 12)
    expected = {name: t.bfloat16() if t.dim() == 2 else t for name, t in plain.state_dict().items()}
    torch.testing.assert_close(headrace.load_state_dict(tmp_path), expected, rtol=0, atol=0)
    assert len(list(tmp_path.glob("*.safetensors"))) == 4
    assert (tmp_path / "tokenizer.json").exists()
    converted = type(plain).from_pretrained(tmp_path)
    assert converted.dtype == torch.bfloat16
    assert_agrees(converted(**inputs).logits.float(), plain(**inputs).logits, 0.1)


def test_convert_renames_variants_in_place_and_keeps_ties(tmp_path):
    weight = torch.randn(4, 4)
    headrace.save_state_dict({"a": weight, "b": weight}, tmp_path)
    run_program("convert", tmp_path, tmp_path, "--variant", "fp16", "--storage-dtype", "fp16", check=True)
    assert torch.equal(headrace.load_state_dict(tmp_path)["b"], weight)
    run_program("convert", tmp_path, tmp_path, "--source-variant", "fp16", check=True)
    assert torch.equal(headrace.load_state_dict(tmp_path)["b"], weight.half())
    assert sorted(os.listdir(tmp_path)) == ["model.fp16.safetensors", "model.safetensors"]


def test_convert_shows_progress_on_a_terminal(llama, tmp_path):
    screen, terminal = pty.openpty()
    subprocess.run([PROGRAM, "convert", llama, tmp_path], stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    assert b"Converting" in os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "nothing"], "does not exist"),
        (["inspect", "config.json"], "config.json"),
        (["convert", ".", "config.json"], "config.json"),
        (["convert", ".", "out.safetensors"], "DEST is a folder"),
        (["convert", ".", "out", "--storage-dtype", "int16"], "int16"),
        (["convert", ".", "out", "--max-shard-size", "big"], "'big'"),
        (["convert", ".", "out", "--variant", "../x"], "variant"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(arguments, cause, llama):
    before = sorted(os.listdir(llama))
    done = run_program(*arguments, cwd=llama, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (done.returncode > 0, done.stdout, len(done.stderr.splitlines())) == (True, "", 1)
    assert cause in done.stderr
    assert sorted(os.listdir(llama)) == before
