"""A tiny model, with random weights, of any of transformers' causal language models."""

import torch
import transformers

VOCABULARY, MOST_PARAMETERS = 320, 30_000_000

# The exceptions, all of which docs/testing.md names. The test fails for one that is not listed, or no longer needed.
# These do not run small in plain transformers.
UNTESTED = {
    "bailing_hybrid",
    "blt",
    "cohere_compass_text",
    "dots3_note",
    "dots3_note_text",
    "emu3",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "hrm_text",
    "kolibri1_1",
    "mllama",
    "musicgen",
    "musicgen_melody",
    "qwen4_exp",
    "qwen4_exp_text",
}

_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings",
    128: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner d_ff dff n_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size mamba_d_ssm feed_forward_size",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim moe_intermediate_size lru_width "
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size attention_hidden_size embed_dim "
    "moe_shared_expert_intermediate_size input_embedding_size output_embedding_size embedding_dim",
    32: "kv_lora_rank q_lora_rank o_lora_rank",
    16: "head_dim v_head_dim kv_channels linear_key_head_dim linear_value_head_dim mamba_d_state state_size "
    "ssm_state_size global_head_dim index_head_dim hidden_size_per_layer_input mamba_chunk_size chunk_size "
    "swa_head_dim linear_head_dim dim_head",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "mamba_n_heads zero_expert_num sliding_window",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads num_key_value_heads "
    "linear_num_key_heads linear_num_value_heads index_n_heads num_decoder_attention_heads num_encoder_attention_heads "
    "attention_heads linear_num_heads num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers depth num_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

# What the table above cannot know.
_HEADS, _ROUTING = {"head_dim": 16, "num_key_value_heads": 2}, {"n_routed_experts": 8, "num_experts_per_tok": 2}
_OWN = {
    "bamba": {"mamba_d_head": 16, "attn_layer_indices": [1]},
    "granitemoehybrid": {"mamba_d_head": 16, "layer_types": ["mamba", "attention"] * 2},
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron"], _HEADS),
    **{kind: {"unpadded_vocab_size": VOCABULARY} for kind in ("inkling2_loop_text", "inkling2_text")},
    "blenderbot": {"encoder_layers": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128},
    },
    "deepseek_v2": _ROUTING,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _ROUTING | {"n_shared_experts": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **{kind: {"layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")},
    "longcat_flash": {"qk_head_dim": 16, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "moshi": {"sliding_window": 256},  # Its cache keeps to the window and its mask does not.
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xlnet": {"d_head": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 1, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_head_dim": 32, "attention_hidden_size": 128},
    "zamba2": {
        "mamba_headdim": 16,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
        "hybrid_layer_ids": [1, 3],
        "layers_block_type": ["mamba", "hybrid"] * 2,
    },
}


def _shrunk(values):
    depth = next((values[name] for name in _DEPTHS if isinstance(values.get(name), int)), None)
    small = {}
    for name, value in values.items():
        if name == "per_layer_config":  # It is by layer number, and the configuration derives it again.
            continue
        if isinstance(value, dict):
            value = _shrunk(value)
        elif name in _SMALL and type(value) is int:
            value = min(value, _SMALL[name]) if value > 0 else value
        elif str(name).endswith("token_id") and type(value) is int:
            value %= VOCABULARY
        elif isinstance(value, list | tuple) and len(value) == depth and depth > 4:
            # Each kind of layer is kept, and the last stays the last.
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            value = [*(kinds * 3)[:3], value[-1]]
        small[name] = value
    return small


def _candidates(kind):
    usual = transformers.AutoConfig.for_model(kind)
    values = _shrunk(usual.to_dict()) | ({"is_decoder": True} if hasattr(usual, "is_decoder") else {})
    values |= _OWN.get(kind, {})
    yield lambda: type(usual).from_dict(values)
    # Some configurations derive these, and refuse or mistake them when they are given.
    derived = ("head_dim", "qk_head_dim", "mamba_d_head", "layer_types", "rope_parameters")
    yield lambda: type(usual).from_dict({name: value for name, value in values.items() if name not in derived})


def _try(make_config, folder, ids):
    config = make_config()
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(make_config(), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():  # Zeros and ones would hide their being skipped.
                parameter.add_(0.02 * torch.randn_like(parameter))
        model.save_pretrained(folder)
        plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if not plain(ids).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    return plain


def tiny_model(kind, folder, ids):
    """Saves one, and returns it as plain transformers loads it, or else why that cannot run it."""
    problems = []
    try:
        for make_config in _candidates(kind):
            try:
                return _try(make_config, folder, ids)
            except Exception as error:
                problems.append(error)
    except Exception as error:
        problems.append(error)
    return f"{type(problems[0]).__name__}: {' '.join(str(problems[0]).split())[:200]}"
