"""Generates text with GPT-2 in a quarter of its size. Without the Hub, it runs one with random weights."""

import subprocess
import sys
import tempfile
from pathlib import Path

NAME = "openai-community/gpt2"


def hub_problem():
    import huggingface_hub

    try:
        for file_name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(NAME, file_name)
    except Exception as error:
        return type(error).__name__
    return None


def write_random_gpt2(folder):
    import tokenizers
    import transformers

    config = transformers.GPT2Config()
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    words = ["Once", "upon", "a", "time", *(f"word{number}" for number in range(4, config.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[-1]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def run(model):
    print(f'$ headrace run {model} --budget 128MB --prompt "Once upon a time" --max-new-tokens 40', flush=True)
    options = ["--budget", "128MB", "--prompt", "Once upon a time", "--max-new-tokens", "40"]
    return subprocess.run([Path(sys.executable).with_name("headrace"), "run", model, *options]).returncode


def main():
    problem = hub_problem()
    if problem is None:
        return run(NAME)
    print(f"The Hub cannot be reached ({problem}), so this is a GPT-2 with random weights, and its text is noise.")
    with tempfile.TemporaryDirectory(prefix="headrace-demo-") as folder:
        write_random_gpt2(folder)
        return run(folder)


if __name__ == "__main__":
    sys.exit(main())
