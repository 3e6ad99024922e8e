"""Runs a model on the engine's KV cache, with the tokens of all requests as one row."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, cache_utils

from headrace._native import engine
from headrace.errors import HeadraceError, describe
from headrace.generating import attention
from headrace.generating.requests import Request
from headrace.generating.runner import Runner, UnsupportedModelError, takes
from headrace.regions.compiling import twin_with
from headrace.streaming.cells import ACTIVATION_DTYPES


@dataclasses.dataclass
class Slot:
    """One model's part of a KV cache. It outlasts a call, and must not keep the model alive."""

    store: engine.KvStore
    number: int
    works: bool | None = None  # Whether the model can run on it. Its first pass tells.
    # Copies of the model's configurations, by their originals' ids. Compiled code expects the same objects every time.
    configs: dict[int, Any] = dataclasses.field(default_factory=dict)


def _names_used_by(kind: type) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)  # type: ignore[attr-defined]
    return code.co_names if code else ()


def attention_layers(model: Any) -> int:
    """How many layers keep keys and values, or 0 if the model is plainly not one for the engine's cache."""
    if model.config.is_encoder_decoder or model.device.type != "cpu" or model.dtype not in ACTIVATION_DTYPES:
        return 0
    if model.config.get_text_config()._attn_implementation not in (None, "eager", "sdpa"):
        return 0
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache() or not takes(model, "position_ids"):
        return 0
    if model.is_remote_code() and not model.is_backend_compatible():
        return 0
    used = map(_names_used_by, {type(module) for module in model.modules()})
    attending = [names for names in used if "ALL_ATTENTION_FUNCTIONS" in names]
    # A layer that asks the cache for its position would always be told 0.
    if not attending or any("get_seq_length" in names for names in attending):
        return 0
    kinds = [type(layer) for layer in DynamicCache(config=model.config).layers]
    kinds = [kind for kind in kinds if kind is not getattr(cache_utils, "DummyLayer", None)]
    return len(kinds) if set(kinds) <= {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer} else 0


class PagedRunner(Runner):
    is_paged = True

    def __init__(self, model: Any, slot: Slot) -> None:
        super().__init__(model)
        self._slot, self._store = slot, slot.store
        self._keeps_logits = takes(model, "logits_to_keep")
        self._twin = twin_with(model, self._with_our_attention)

    def _with_our_attention(self, module: torch.nn.Module) -> dict[str, Any]:
        config = vars(module).get("config")
        if not isinstance(config, PreTrainedConfig):
            return {}
        ours = self._slot.configs.get(id(config))
        if type(ours) is not type(config):
            ours = self._slot.configs[id(config)] = copy.copy(config)
        vars(ours).update(vars(config), _attn_implementation_internal=attention.NAME)
        return {"config": ours}

    def limits(self, activation_bytes: int, cache_bytes: int) -> engine.PassLimits:
        tokens = cache_bytes // max(self._store.token_bytes(self._slot.number), 1)
        return engine.PassLimits(self.logit_rows, self.prompt_rows(activation_bytes), max(tokens, 1))

    def resume(self, request: Request, text: list[int], is_alone: bool) -> int:
        return self._store.resume(self._slot.number, request.index, text)

    def run(self, segments: list[engine.Segment], requests: Mapping[int, Request]) -> torch.Tensor:
        self._store.begin_pass(self._slot.number, segments)
        outer, attention.current.store = attention.current.store, self._store
        try:
            logits = self._forward(segments)
            layers = self._store.end_pass()
        except Exception as error:
            if self._slot.works or (isinstance(error, HeadraceError) and not isinstance(error, ValueError)):
                raise
            raise UnsupportedModelError(describe(error)) from error
        finally:
            attention.current.store = outer
        if not self._slot.works and layers < attention_layers(self.model):
            raise UnsupportedModelError("Some of its layers attend by themselves.")
        self._slot.works = True
        return logits

    @torch.inference_mode()
    def _forward(self, segments: list[engine.Segment]) -> torch.Tensor:
        tokens, positions, wanted = list[int](), list[int](), list[int]()
        for segment in segments:
            tokens += segment.tokens
            positions += range(segment.start, segment.start + len(segment))
            wanted += range(len(tokens) - segment.logit_rows, len(tokens))
        ids, position_ids, ones = torch.tensor([[tokens], [positions], [[1] * len(tokens)]], device="cpu")
        kept: Any = 0 if len(wanted) == len(tokens) else torch.tensor(wanted, dtype=torch.int64, device="cpu")
        options = {"logits_to_keep": kept} if self._keeps_logits else {}
        # Without a mask, transformers would take the positions for packed texts and build one for them.
        logits: torch.Tensor = self._twin(
            input_ids=ids, position_ids=position_ids, attention_mask=ones, use_cache=False, return_dict=True, **options
        ).logits[0]
        return (logits if len(logits) == len(wanted) else logits[kept]).float().contiguous()

    def close(self, request: Request, length: int) -> None:
        self._store.close(self._slot.number, request.index, length)

    def rest(self) -> None:
        self._store.rest()
