"""Tiny GGUF files of each family, each with the plain transformers model that holds the same values.

The sizes differ from each other and from transformers' defaults, so a misread key or layout shows in the logits.
"""

import copy
import dataclasses
import re
import zlib
from pathlib import Path

import torch
import transformers as tf

from support import gguf_files, gguf_layouts, gguf_vocabularies

VOCABULARY = 320
MIXED = "mixed"


@dataclasses.dataclass
class Family:
    architecture: str
    model_class: str
    options: dict
    omitted_keys: tuple = ()  # Older converters did not write these.
    older_layout: bool = False  # Each expert is a tensor of its own, and axes of length one are dropped.


def _rope(kind="default", theta=5000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


def _llama3(theta, factor, low, high, original):
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
    return _rope("llama3", theta, factor=factor, **bands) | {"max_position_embeddings": 131072}


def _longrope(rotated):
    steps = range(int(32 * rotated))
    factors = {"short_factor": [1 + step / 16 for step in steps], "long_factor": [1.5 + step / 2 for step in steps]}
    lengths = {"original_max_position_embeddings": 16, "max_position_embeddings": 256}
    return _rope("longrope", factor=16.0, partial_rotary_factor=rotated, **factors) | lengths


def _gemma3_rope(local_theta):
    full = _rope("linear", 50000.0, factor=8.0)["rope_parameters"]
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": _rope(theta=local_theta)["rope_parameters"]}
    }


_TIED = {"tie_word_embeddings": True}
_UNTIED = {"tie_word_embeddings": False}
_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 256}
_BASE = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 3e-4} | _rope()
_WIDE_HEADS = _BASE | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 32}
_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=64)
_TUNED_YARN = {
    "rope_parameters": _YARN["rope_parameters"] | {"beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3}
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_QWEN2_MOE = _BASE | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 768}
_GEMMA = _WIDE_HEADS | {"sliding_window": 12, "query_pre_attn_scalar": 32}
_GEMMA2 = _GEMMA | _rope(theta=10000.0) | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 7, "intermediate_size": 256} | _gemma3_rope(300.0)
# No key records the scale of Gemma's attention. The 27B models, which are known by their depth, have another.
_27B = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 256, "query_pre_attn_scalar": 128}
_SCALES = {"attention_multiplier": 0.2, "embedding_multiplier": 6.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_GRANITE_SHARED = _BASE | _SCALES | _EXPERTS | {"shared_intermediate_size": 768}
_GPT_OSS = _WIDE_HEADS | _EXPERTS | {"sliding_window": 12}
_GPT_OSS |= _rope(
    "yarn", factor=4.0, original_max_position_embeddings=64, beta_fast=32.0, beta_slow=1.0, truncate=False
)
_YARN_KEYS = tuple(f"rope.scaling.yarn_{key}" for key in ("truncate", "beta_fast", "beta_slow"))
_HEAD_KEYS = ("attention.key_length", "attention.value_length")
_GPT2 = {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 96, "layer_norm_epsilon": 3e-4}
_T5 = {"d_model": 256, "d_ff": 768, "d_kv": 32, "num_heads": 16, "num_layers": 2, "layer_norm_epsilon": 3e-4}
_T5 |= {"relative_attention_num_buckets": 16, "decoder_start_token_id": 3}
_GATED = {"feed_forward_proj": "gated-gelu"}

_LLAMA, _T5_CLASS = "LlamaForCausalLM", "T5ForConditionalGeneration"
_FAMILIES = {
    "llama": Family("llama", _LLAMA, _WIDE_HEADS),
    "llama-tied": Family("llama", _LLAMA, _BASE | _TIED),
    "llama-biases": Family("llama", _LLAMA, _WIDE_HEADS | {"attention_bias": True, "mlp_bias": True}),
    "llama-old": Family("llama", _LLAMA, _BASE | _rope(theta=10000.0), (*_HEAD_KEYS, "vocab_size", "rope.freq_base")),
    "llama3": Family("llama", _LLAMA, _BASE | _llama3(500000.0, 8.0, 1.0, 4.0, 8192)),
    "llama3.2": Family("llama", _LLAMA, _BASE | _TIED | _llama3(500000.0, 32.0, 1.0, 4.0, 8192)),
    "llama3-unusual": Family("llama", _LLAMA, _BASE | _llama3(20000.0, 5.0, 1.5, 7.0, 200)),
    "llama-linear": Family("llama", _LLAMA, _BASE | _rope("linear", factor=2.5)),
    "llama-yarn": Family("llama", _LLAMA, _BASE | _TUNED_YARN),
    "mistral": Family("llama", "MistralForCausalLM", _WIDE_HEADS | {"sliding_window": None}),
    "mixtral": Family("llama", "MixtralForCausalLM", _BASE | _EXPERTS),
    "mixtral-old": Family("llama", "MixtralForCausalLM", _BASE | _EXPERTS, older_layout=True),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM", _BASE | _TIED),
    "qwen2-yarn": Family("qwen2", "Qwen2ForCausalLM", _BASE | _YARN),
    "qwen2moe": Family("qwen2moe", "Qwen2MoeForCausalLM", _QWEN2_MOE),
    "qwen2moe-old": Family("qwen2moe", "Qwen2MoeForCausalLM", _QWEN2_MOE, older_layout=True),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _WIDE_HEADS | _TIED),
    "qwen3moe": Family("qwen3moe", "Qwen3MoeForCausalLM", _WIDE_HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", _GEMMA2),
    "gemma2-27b": Family("gemma2", "Gemma2ForCausalLM", _GEMMA2 | _27B | {"num_hidden_layers": 46}),
    "gemma3": Family("gemma3", "Gemma3ForCausalLM", _GEMMA3),
    "gemma3-old": Family("gemma3", "Gemma3ForCausalLM", _GEMMA3 | _gemma3_rope(10000.0), ("rope.freq_base_swa",)),
    "gemma3-27b": Family("gemma3", "Gemma3ForCausalLM", _GEMMA3 | _27B | {"num_hidden_layers": 62}),
    "phi3": Family("phi3", "Phi3ForCausalLM", _BASE | {"sliding_window": 12, "original_max_position_embeddings": 256}),
    "phi3-longrope": Family("phi3", "Phi3ForCausalLM", _BASE | _longrope(1.0)),
    "phi3-partial": Family("phi3", "Phi3ForCausalLM", _BASE | _TIED | _longrope(0.75)),
    "granite": Family("granite", "GraniteForCausalLM", _BASE | _SCALES | _TIED),
    "granitemoe": Family("granitemoe", "GraniteMoeForCausalLM", _BASE | _SCALES | _EXPERTS | _TIED),
    "granitemoe-shared": Family("granitemoe", "GraniteMoeSharedForCausalLM", _GRANITE_SHARED),
    "gpt-oss": Family("gpt-oss", "GptOssForCausalLM", _GPT_OSS),
    "gpt-oss-old": Family("gpt-oss", "GptOssForCausalLM", _GPT_OSS, _YARN_KEYS),
    "gpt2": Family("gpt2", "GPT2LMHeadModel", _GPT2),
    "gpt2-untied": Family("gpt2", "GPT2LMHeadModel", _GPT2 | _UNTIED),
    "t5": Family("t5", _T5_CLASS, _T5 | {"num_layers": 3, "num_decoder_layers": 2}),
    "t5-gated": Family("t5", _T5_CLASS, _T5 | _GATED | _UNTIED),
    "t5-gated-tied": Family("t5", _T5_CLASS, _T5 | _GATED, ("decoder_block_count",)),
    "t5-untied": Family("t5", _T5_CLASS, _T5 | _UNTIED),
    "t5encoder": Family("t5encoder", "T5EncoderModel", _T5 | _GATED),
    "umt5encoder": Family("t5encoder", "UMT5EncoderModel", _T5 | _GATED),
}
FAMILIES = tuple(_FAMILIES)
MIXTURES = ("mixtral", "mixtral-old", "qwen2moe", "qwen3moe", "granitemoe", "gpt-oss")


def original(family):
    """The model before it is quantized. Its activations, attention scores and logits all have a spread of about one."""
    spec = _FAMILIES[family]
    model_class = getattr(tf, spec.model_class)
    ids = {"pad_token_id": gguf_vocabularies.PAD, "bos_token_id": gguf_vocabularies.BOS}
    ids |= {"eos_token_id": gguf_vocabularies.EOS, "vocab_size": VOCABULARY}
    with torch.random.fork_rng(), torch.no_grad():
        model = model_class(model_class.config_class(**copy.deepcopy(spec.options), **ids))
        if spec.architecture == "t5" and _UNTIED.items() <= spec.options.items():
            # transformers ties every T5, and unties one only on loading a checkpoint that has both matrices.
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if re.search(r"(norm|ln_.)\.weight", name):
                parameter.normal_(1 - gguf_layouts.added_to(spec.architecture, name), 0.2)
            elif "bias" in name or parameter.ndim == 1:
                parameter.normal_(0, 1.0 if "relative" in name or "sinks" in name else 0.2)
            else:
                # T5 does not divide its scores by the root of a head's size.
                parameter.normal_(0, 0.01 if name.endswith("Attention.q.weight") else 0.05)
    return model.eval()


def inputs(model, length=40, batch=2):
    """By default longer than every sliding window, and than the contexts from which RoPE is stretched."""
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))
    is_seq2seq = isinstance(model, tf.T5ForConditionalGeneration)
    return {"input_ids": ids} | ({"decoder_input_ids": ids.flip(1)[:, : length // 2 + 1]} if is_seq2seq else {})


def _mixed_type(architecture, name):
    """Much like a Q4_K_M file, and the tensors that make one parameter differ in type."""
    if architecture == "gpt-oss":
        return "MXFP4" if "_exps" in name else "Q8_0"
    if re.search(r"^output|attn_v|0\.ffn_down", name):
        return "Q6_K"
    return "Q5_K" if re.search(r"attn_qkv|ffn_up_exps|ffn_up\.[135]", name) else "Q4_K"


def _type_of(architecture, name, shape, types):
    if len(shape) == 1 or re.search(r"\.bias|gate_inp|position_embd", name):
        return "F32"
    chosen = types(name) if callable(types) else _mixed_type(architecture, name) if types == MIXED else types
    return "F16" if shape[-1] % gguf_files.block_length(chosen) else chosen


def _in_older_layout(architecture, tensors):
    for name, tensor in tensors.items():
        if "_exps" in name and architecture == "llama":
            yield from ((name.replace("_exps", f".{number}"), expert) for number, expert in enumerate(tensor))
        else:
            yield name, tensor.squeeze()


def _quantize(spec, model, types):
    """Returns the file's tensors, and gives `model` their values."""
    tensors = {name: values.numpy() for name, values in gguf_layouts.rope_tensors(model.config).items()}
    for parameter_name, parameter in model.named_parameters():
        # Arranging the elements' positions, rather than their values, also gives the way back.
        positions, flat = torch.arange(parameter.numel()).view(parameter.shape), parameter.detach().view(-1)
        arranged = gguf_layouts.arrange(spec.architecture, model.config, parameter_name, positions)
        for name, where in _in_older_layout(spec.architecture, arranged) if spec.older_layout else arranged.items():
            added, type = (
                gguf_layouts.added_to(spec.architecture, name),
                _type_of(spec.architecture, name, where.shape, types),
            )
            tensors[name] = gguf_files.encode((flat[where] + added).numpy(), type, zlib.crc32(name.encode()))
            flat[where] = torch.from_numpy(tensors[name].values()) - added
    return tensors


def make(family, folder, types=MIXED, parts=1, tokenizer=True, metadata=None):
    """Writes `<family>.gguf`, and returns its path (or its first part's) and the float32 model with its values.

    `types` is the name of the matrices' type, MIXED, or a function from a tensor's name to the name of its type.
    `metadata` adds or replaces keys, and removes those whose value is None.
    """
    spec, model = _FAMILIES[family], original(family)
    keys = {"general.name": f"Tiny {family}"} | gguf_layouts.hyperparameters(spec.architecture, model.config)
    for key in spec.omitted_keys:
        del keys[f"{spec.architecture}.{key}"]
    keys |= gguf_vocabularies.special_ids()
    if tokenizer:
        keys |= gguf_vocabularies.byte_level(VOCABULARY) | {"tokenizer.chat_template": gguf_vocabularies.CHAT_TEMPLATE}
    keys = {key: value for key, value in (keys | (metadata or {})).items() if value is not None}
    tensors = _quantize(spec, model, types)
    return gguf_files.write(Path(folder) / f"{family}.gguf", spec.architecture, keys, tensors, parts), model
