"""The scripts in examples/."""

import re
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers

from support.models import PROGRAM
from support.pipelines import stable_diffusion

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.hub
@pytest.mark.parametrize("script", ["lora.py", "finetune.py", pytest.param("trainer.py", marks=pytest.mark.exhaustive)])
def test_the_loss_falls_and_transformers_loads_the_result(script, tmp_path):
    before = [PROGRAM, "exec", "--budget", "128MB"] if script == "trainer.py" else []
    command = [*before, sys.executable, EXAMPLES / script, "--steps", "4", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"\bloss\W+([\d.]+)", done.stdout)]
    assert losses[3] < losses[0]  # The text is three batches long.

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    text = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        (EXAMPLES / "mill.txt").read_text(), return_tensors="pt"
    )
    assert model(text.input_ids[:, :128], labels=text.input_ids[:, :128]).loss < losses[3]


def test_the_pipeline_draws_what_diffusers_draws(tmp_path):
    (plain := stable_diffusion()).save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLES / "pipeline.py", tmp_path, "--prompt", "a mill", "--steps", "2"]
    subprocess.run([*command, "--out", tmp_path / "mill.png"], check=True)
    expected = plain("a mill", num_inference_steps=2, generator=torch.Generator().manual_seed(0)).images[0]
    drawn = PIL.Image.open(tmp_path / "mill.png")
    assert max(abs(a - b) for a, b in zip(drawn.tobytes(), expected.tobytes(), strict=True)) <= 1
