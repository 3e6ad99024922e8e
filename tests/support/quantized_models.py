"""Tiny language models in quantized checkpoints, by one name for the family and the layout, each written once."""

import copy
import functools
import shutil
import tempfile
from pathlib import Path

import torch
import transformers as tf

import headrace
from support.models import assert_agrees, tokens
from support.quantized_checkpoints import tiny_model, write_gpt_oss, write_model

IDS = tokens(2, 9)
_scratch = tempfile.TemporaryDirectory(prefix="headrace-quantized-")


def _deepseek():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "vocab_size": 300}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 32}
    attention |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    torch.manual_seed(0)
    config = tf.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1, **sizes | attention | experts)
    model = tf.DeepseekV3ForCausalLM(config)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.add_(0.05 * torch.randn_like(tensor))
    return model


@functools.cache
def _written(name):
    kind, layout = name.split(" ")
    folder, model = Path(_scratch.name, name), _deepseek() if kind == "deepseek_v3" else tiny_model(kind)
    return folder, write_gpt_oss(model, folder, layout) if kind == "gpt_oss" else write_model(model, layout, folder)


def checkpoint(name, folder):
    """Writes a checkpoint such as "mixtral awq". Returns a float32 model of its values, which is the caller's own."""
    home, plain = _written(name)
    shutil.copytree(home, folder, dirs_exist_ok=True)
    twin = type(plain)(copy.deepcopy(plain.config)).eval()
    twin.load_state_dict(plain.state_dict())
    twin.name_or_path = twin.config.name_or_path = str(folder)  # peft would look any other name up on the Hub.
    return twin


def load(folder, **options):
    """Within a budget of a fraction of the weights."""
    return headrace.load(folder, **{"budget": "300KB", "exact": True} | options)


@torch.no_grad()
def assert_same_logits(model, plain, tolerance=2e-4):
    assert_agrees(model(IDS).logits, plain(IDS).logits, tolerance)
