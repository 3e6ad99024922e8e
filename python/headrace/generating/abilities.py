"""What can be done with a model's cache, as far as that shows before its first pass."""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from transformers import Cache, DynamicCache, cache_utils

from headrace.generating.runner import takes
from headrace.streaming.cells import ACTIVATION_DTYPES

_ATTENDING = {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}

# Other recurrent layers forget their state when they get several tokens at once, or cannot be taken back.
_RECURRENT_AND_REVERSIBLE = {
    *("bamba", "falcon_h1", "granitemoehybrid", "kimi_linear", "lfm2", "lfm2_moe", "mamba2", "nemotron_h"),
    *("olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "zamba2"),
}
# Their caches look ordinary, but their results change with padding, or with several tokens at once.
_ONE_TOKEN_AT_A_TIME = {"cpmant", "git", "prophetnet", "recurrent_gemma", "xlm"}


@dataclasses.dataclass
class Abilities:
    """Those of the cache that transformers would give the model."""

    can_batch: bool = False
    can_pad: bool = False
    can_take_back: bool = False  # It then also takes several tokens at once.
    is_recurrent: bool = False
    keeps_all: bool = False  # It can be taken back to any position.

    @property
    def can_draft(self) -> bool:
        """A draft is taken back over several passes, and a recurrent state over one at most."""
        return self.can_take_back and not self.is_recurrent and (self.keeps_all or _window_records_several_passes())


@functools.cache
def _window_records_several_passes() -> bool:
    """That of transformers 5.17 shows attention its whole record, which the mask does not fit."""
    layer: Any = cache_utils.DynamicSlidingWindowLayer(sliding_window=2)
    layer.activate_past_recording()
    token = torch.zeros(1, 1, 1, 1, device="cpu")
    return all(layer.update(token, token)[0].numel() <= 2 for _ in range(3))


def _layer_kinds(model: Any) -> list[type]:
    """Empty for a model that is not known to use transformers' caches in the usual way."""
    config = model.config.get_text_config(decoder=True)
    is_foreign = model.is_remote_code() and not model.is_backend_compatible()
    if is_foreign or config.model_type in _ONE_TOKEN_AT_A_TIME or not model._supports_default_dynamic_cache():
        return []
    kinds = map(type, DynamicCache(config=config).layers)
    return [kind for kind in kinds if kind is not getattr(cache_utils, "DummyLayer", None)]


def abilities_of(model: Any) -> Abilities:
    kinds = set(_layer_kinds(model))
    if not kinds or model.generation_config.use_cache is False:
        return Abilities()
    is_recurrent = any(issubclass(kind, cache_utils.LinearAttentionCacheLayerMixin) for kind in kinds)
    if is_recurrent or getattr(model, "_is_stateful", False):
        is_known = model.config.get_text_config().model_type in _RECURRENT_AND_REVERSIBLE
        can_take_back = is_known and hasattr(Cache, "get_recurrent_states_to_keep")
    else:
        can_take_back = kinds <= _ATTENDING and (takes(model, "cache") or takes(model, "past_key_values"))
    can_pad = model.config.is_encoder_decoder or takes(model, "position_ids")
    return Abilities(True, can_pad, can_take_back, is_recurrent, kinds == {cache_utils.DynamicLayer})


def _names_used_by(kind: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code.co_names if code else ()


def paged_layers(model: Any) -> int:
    """How many layers keep keys and values, or 0 if the model is plainly not one for the engine's cache."""
    if model.config.is_encoder_decoder or model.device.type != "cpu" or model.dtype not in ACTIVATION_DTYPES:
        return 0
    if model.config.get_text_config()._attn_implementation not in (None, "eager", "sdpa"):
        return 0
    if getattr(model, "_is_stateful", False) or not takes(model, "position_ids"):
        return 0
    used = map(_names_used_by, {type(module) for module in model.modules()})
    attending = [names for names in used if "ALL_ATTENTION_FUNCTIONS" in names]
    # A layer that asks the cache for its position would always be told 0.
    if not attending or any("get_seq_length" in names for names in attending):
        return 0
    kinds = _layer_kinds(model)
    return len(kinds) if set(kinds) <= _ATTENDING else 0


def largest_token_bytes(model: Any) -> int:
    """About what one token's keys and values take in the layer where they take most. 0 if nothing tells."""
    config = model.config.get_text_config()
    sizes = [
        (getattr(each, "num_key_value_heads", None) or 0) * (getattr(each, "head_dim", None) or 0)
        for each in getattr(config, "per_layer_config", None) or [config]
    ]
    return int(2 * max(sizes) * model.dtype.itemsize)


def own_token_bytes(model: Any) -> int:
    """About what one token takes in all the layers of transformers' cache. 0 if nothing tells."""
    width = getattr(model.config.get_text_config(), "hidden_size", None) or 0
    attending = sum(issubclass(kind, cache_utils.DynamicLayer) for kind in _layer_kinds(model))
    return int(attending * (largest_token_bytes(model) or 2 * width * model.dtype.itemsize))
