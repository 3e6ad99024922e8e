"""The generated checkpoints that the suites run on."""

import shutil
from pathlib import Path

from benchmarks.harness import DATA, in_new_process


def llama_config(layers=22):
    from transformers import LlamaConfig

    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=32000,
        tie_word_embeddings=False,
    )


def write_llama(folder):
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(llama_config(), dtype=torch.bfloat16).save_pretrained(folder)


def write_narrow_llama(folder):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=24, vocab_size=1000, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_gpt2(folder):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config()).save_pretrained(folder)


def generated(name, write, *arguments):
    """Written on first use."""
    folder, partial = DATA / name, DATA / f"{name}.partial"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        in_new_process(write, partial, *arguments)
        partial.rename(folder)
    return folder


def llama_folder():
    """A Llama of 1.1B random bf16 weights (2.2 GB)."""
    return generated("llama-1.1b", write_llama)


def narrow_llama_folder():
    """24 layers of width 64 and a small vocabulary, so that the weights cost next to nothing."""
    return generated("narrow-llama", write_narrow_llama)


def gpt2_folder():
    """GPT-2 small with random fp32 weights (498 MB)."""
    return generated("gpt2", write_gpt2)


def download_gpt2(folder):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors"):
        hf_hub_download("openai-community/gpt2", name, local_dir=folder)


def real_gpt2_folder():
    """The published GPT-2 small, for where its tokens matter."""
    return generated("real-gpt2", download_gpt2)


def download_smollm(folder):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors"):
        hf_hub_download("HuggingFaceTB/SmolLM2-135M", name, local_dir=folder)


def smollm_folder():
    """The published SmolLM2-135M, in bf16 (269 MB)."""
    return generated("smollm2-135m", download_smollm)


def download(folder, name):
    from huggingface_hub import snapshot_download

    files = [
        "config.json",
        "generation_config.json",
        "tokenizer*.json",
        "special_tokens_map.json",
        "model*.safetensors*",
    ]
    snapshot_download(name, allow_patterns=files, local_dir=folder)
    shutil.rmtree(Path(folder, ".cache"))


def published(name):
    """A model from the Hub, with its tokenizer, alone in its folder."""
    return generated(name.rpartition("/")[2], download, name)


def write_mixtral(folder):
    import torch
    from transformers import AutoModelForCausalLM, MixtralConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = MixtralConfig(num_hidden_layers=12, vocab_size=32000, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def mixtral_folder():
    """Mixtral's proportions at a quarter of its width, in 12 layers: 1.2B random bf16 weights (2.3 GB)."""
    return generated("mixtral-1.2b", write_mixtral)
