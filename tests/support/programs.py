"""Running the programs of tests/programs, and comparing what they have trained."""

import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from support.models import PROGRAM, assert_agrees, transformers_model

BUDGET = "300KB"
STREAMED = [PROGRAM, "exec", "--budget", BUDGET]


def save_with_tokenizer(kind, folder):
    transformers_model(kind)[0].save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(300)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1").save_pretrained(folder)
    return folder


def run(script, source, out, cases, before=(), launcher=(sys.executable,), online=False):
    """What the program has found, by case."""
    out.mkdir()
    command = [*before, *launcher, Path(__file__).parents[1] / "programs" / script, source, out, json.dumps(cases)]
    environment = os.environ | ({} if online else {"HF_HUB_OFFLINE": "1"})
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "cannot stream" not in done.stderr
    return torch.load(out / "results.pt")


def weights_in(folder):
    (path,) = folder.glob("*.safetensors")
    tensors = safetensors.torch.load_file(path)
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])


def assert_trained_alike(ours, our_folder, plain, plain_folder, tolerance=1e-4):
    """The logs and the weights are the plain run's, and a run that was resumed ends where an unbroken one does."""
    for key, expected in plain.items():
        if torch.is_tensor(expected):
            assert_agrees(ours[key].float(), expected.float(), 10 * tolerance if key == "grad_norm" else tolerance)
    assert_agrees(weights_in(our_folder / "unbroken"), weights_in(plain_folder / "unbroken"), 10 * tolerance)
    assert torch.equal(weights_in(our_folder / "resumed"), weights_in(our_folder / "unbroken"))
