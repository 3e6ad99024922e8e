"""Runs a model on the engine's KV cache, with the tokens of all requests as one row."""

import copy
import dataclasses
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from headrace._native import engine
from headrace.errors import BudgetError, describe
from headrace.generating import attention
from headrace.generating.abilities import paged_layers
from headrace.generating.requests import Request
from headrace.generating.runner import Runner, UnsupportedModelError, takes
from headrace.regions.compiling import twin_with


@dataclasses.dataclass
class Slot:
    """One model's part of a KV cache. It outlasts a call, and must not keep the model alive."""

    store: engine.KvStore
    number: int
    works: bool | None = None  # Whether the model can run on it. Its first pass tells.
    # Copies of the model's configurations, by their originals' ids. Compiled code expects the same objects every time.
    configs: dict[int, Any] = dataclasses.field(default_factory=dict)


def _shows_a_misfit(error: Exception) -> bool:
    """Whether the model's code has stumbled over our mask or attention, as opposed to a hook, a signal or the disk."""
    if isinstance(error, BudgetError | OSError | MemoryError):
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return str(innermost.f_globals.get("__name__")).startswith(("transformers", "torch", "headrace.generating"))


class PagedRunner(Runner):
    is_paged = takes_back_freely = True

    def __init__(self, model: Any, slot: Slot) -> None:
        super().__init__(model)
        self._slot, self._store = slot, slot.store
        self._keeps_logits = takes(model, "logits_to_keep")
        self._twin = twin_with(model, self._with_our_attention)

    def _with_our_attention(self, owner: Any) -> dict[str, Any]:
        """Copies of the configurations that a module or a configuration holds."""
        held = {name: each for name, each in vars(owner).items() if isinstance(each, PreTrainedConfig)}
        return {name: self._copy_of(config) for name, config in held.items()}

    def _copy_of(self, config: Any) -> Any:
        ours = self._slot.configs.get(id(config))
        if type(ours) is not type(config):
            ours = self._slot.configs[id(config)] = copy.copy(config)
        vars(ours).update(vars(config) | self._with_our_attention(config), _attn_implementation_internal=attention.NAME)
        return ours

    def limits(self, activation_bytes: int, room: engine.BudgetRoom | None = None) -> engine.PassLimits:
        # Each pass reads what of the cache is on the disk. Up to the weights' size, another request still pays.
        cache_bytes = room.most_bytes + room.weight_bytes if room else 0
        tokens = cache_bytes // max(self._store.token_bytes(self._slot.number), 1)
        return engine.PassLimits(self.logit_rows, self.prompt_rows(activation_bytes), max(tokens, 1), can_branch=True)

    def resume(self, request: Request, text: list[int], is_alone: bool) -> int:
        return self._store.resume(self._slot.number, request.index, text)

    def run(self, segments: list[engine.Segment], requests: Mapping[int, Request]) -> torch.Tensor:
        self._store.begin_pass(self._slot.number, segments)
        outer, attention.current.store = attention.current.store, self._store
        try:
            logits = self._forward(segments)
            layers = self._store.end_pass()
        except Exception as error:
            if self._slot.works or not _shows_a_misfit(error):
                raise
            raise UnsupportedModelError(describe(error)) from error
        finally:
            attention.current.store = outer
        if not self._slot.works and layers < paged_layers(self.model):
            raise UnsupportedModelError("Some of its layers attend by themselves.")
        self._slot.works = True
        return logits

    @torch.inference_mode()
    def _forward(self, segments: list[engine.Segment]) -> torch.Tensor:
        tokens, positions, wanted = list[int](), list[int](), list[int]()
        for segment in segments:
            own, others = segment.tokens, segment.alternatives
            tokens += own + [each.token for each in others]
            positions += [*range(segment.start, segment.start + len(own)), *(each.position for each in others)]
            wanted += range(len(tokens) - len(others) - segment.logit_rows, len(tokens))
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
