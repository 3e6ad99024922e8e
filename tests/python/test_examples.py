"""The scripts in examples/, on a real model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.hub
@pytest.mark.parametrize("script", ["lora.py", "finetune.py"])
def test_the_loss_falls_and_transformers_loads_the_result(script, tmp_path):
    command = [sys.executable, EXAMPLES / script, "--steps", "4", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[3] < losses[0]  # The text is three batches long.

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    text = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        (EXAMPLES / "mill.txt").read_text(), return_tensors="pt"
    )
    assert model(text.input_ids[:, :128], labels=text.input_ids[:, :128]).loss < losses[3]
