"""The names, layouts and metadata that llama.cpp's converter gives a transformers model."""

import math
import re

import torch

_OUTSIDE_BLOCKS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    "decoder.final_layer_norm": "dec.output_norm",
}
_DECODER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.router"), "ffn_gate_inp"),
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
_GPT2 = {
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_T5 = {
    **{f"SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
    **{f"EncDecAttention.{part}": f"cross_attn_{part}" for part in "qkvo"},
    "SelfAttention.relative_attention_bias": "attn_rel_b",
    "DenseReluDense.wi": "ffn_up",
    "DenseReluDense.wi_0": "ffn_gate",
    "DenseReluDense.wi_1": "ffn_up",
    "DenseReluDense.wo": "ffn_down",
}
_T5_NORMS = {"enc": ("attn_norm", "ffn_norm"), "dec": ("attn_norm", "cross_attn_norm", "ffn_norm")}
_LIKE_LLAMA = ("llama", "granite", "granitemoe")


def _experts(architecture, name, tensor):
    kind = "bias" if name.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and kind == "weight":
        tensor = tensor.transpose(1, 2)
    if "down_proj" in name:
        return {f"ffn_down_exps.{kind}": tensor}
    gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, dim=1)
    return {f"ffn_gate_exps.{kind}": gate, f"ffn_up_exps.{kind}": up}


def _in_decoder_block(architecture, config, module, kind, tensor):
    if module == "shared_mlp.input_linear":
        return dict(zip(("ffn_gate_shexp.weight", "ffn_up_shexp.weight"), tensor.chunk(2), strict=True))
    name = _DECODER[module]
    if module == "post_attention_layernorm" and architecture in ("gemma2", "gemma3", "gpt-oss"):
        name = "post_attention_norm"
    if name in ("attn_q", "attn_k") and architecture in _LIKE_LLAMA:
        # transformers rotates row p of a head with row p + D/2, and llama.cpp rotates neighbours.
        heads = config.num_attention_heads if name == "attn_q" else config.num_key_value_heads
        tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    return {f"{name}.{kind}": tensor}


def arrange(architecture, config, name, tensor):
    """The tensors that a file holds for one parameter, by name. Elements move, and none changes."""
    module, kind = re.fullmatch(r"(.*?)(?:\.(weight|bias))?", name).groups("weight")
    if module in _OUTSIDE_BLOCKS:
        return {f"{_OUTSIDE_BLOCKS[module]}.{kind}": tensor}
    if found := re.fullmatch(r"(enc|dec)oder\.block\.(\d+)\.layer\.(\d)\.(.*)", module):
        side, block, layer, module = found.groups()
        short = _T5_NORMS[side][int(layer)] if module == "layer_norm" else _T5[module]
        return {f"{side}.blk.{block}.{short}.{kind}": tensor}
    block, module = re.fullmatch(r"(?:model\.layers|transformer\.h)\.(\d+)\.(.*)", module).groups()
    if architecture == "gpt2":
        inside = {f"{_GPT2[module]}.{kind}": tensor.t()}
    elif ".experts." in module:
        inside = _experts(architecture, module, tensor)
    else:
        inside = _in_decoder_block(architecture, config, module, kind, tensor)
    return {f"blk.{block}.{short}": each for short, each in inside.items()}


def added_to(architecture, name):
    """Gemma multiplies by one plus a norm's weight, and its files hold the sum."""
    return 1.0 if architecture in ("gemma2", "gemma3") and name.endswith("norm.weight") else 0.0


def rope_tensors(config):
    rope = getattr(config, "rope_parameters", {})
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    frequencies = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}


# From a key, less its architecture, to the attribute of the configuration that it records.
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def _rope_keys(parameters):
    rope = parameters.get("full_attention", parameters)
    keys = {"rope.freq_base": rope["rope_theta"]}
    keys["rope.freq_base_swa"] = parameters.get("sliding_attention", {}).get("rope_theta")
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys |= {f"rope.scaling.{key}": rope.get(name) for key, name in _YARN.items()}
    return keys


def _phi3_keys(config):
    rope, original = config.rope_parameters, config.original_max_position_embeddings
    rotated = int(rope["partial_rotary_factor"] * config.hidden_size) // config.num_attention_heads
    keys = {"rope.dimension_count": rotated, "rope.scaling.original_context_length": original}
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(config.max_position_embeddings, original))
    return keys


def _t5_keys(architecture, config):
    keys = {"context_length": 512, "feed_forward_length": config.d_ff}
    keys["attention.layer_norm_rms_epsilon"] = config.layer_norm_epsilon
    if architecture == "t5":
        keys["decoder_block_count"] = config.num_decoder_layers
        keys["decoder_start_token_id"] = config.decoder_start_token_id
    return keys


def hyperparameters(architecture, config):
    keys = {key: getattr(config, name, None) for key, name in _SIZES.items()}
    keys["expert_count"] = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    if hasattr(config, "rope_parameters") and architecture != "gemma2":
        keys |= _rope_keys(config.rope_parameters)
    if architecture in _LIKE_LLAMA:
        head = keys["attention.key_length"] or config.hidden_size // config.num_attention_heads
        keys |= {"vocab_size": config.vocab_size, "rope.dimension_count": head}
    if architecture in ("gemma2", "gemma3", "gpt-oss", "phi3"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    elif architecture == "gpt2":
        keys["feed_forward_length"] = 4 * config.n_embd
    elif architecture == "phi3":
        keys |= _phi3_keys(config)
    elif architecture in ("t5", "t5encoder"):
        keys |= _t5_keys(architecture, config)
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
