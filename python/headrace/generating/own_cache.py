"""Runs any model of transformers on the cache that its own `generate` would use."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import Cache

from headrace._native import engine
from headrace.generating.abilities import Abilities, abilities_of, own_token_bytes
from headrace.generating.requests import Request
from headrace.generating.rules import prepare
from headrace.generating.runner import FREE_ACTIVATION_BYTES, Runner, context_of, takes, vocabulary_of

# The inputs that `generate` extends with each token.
_DECODERS_OWN = ("decoder_attention_mask", "decoder_position_ids")
_BY_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


@dataclasses.dataclass
class Wave:
    """Requests that share a cache, a row each. One that has ended keeps its row, and is fed any token."""

    requests: list[int]
    source: list[int]  # The first one's.
    ids: torch.Tensor  # What the cache holds, padded on the left.
    keywords: dict[str, Any]
    outputs: Any = None  # The last pass's, without its logits.
    earliest: int = 0  # The cache cannot be taken back to before this position.

    @property
    def cache(self) -> Any:
        found = (each for each in (*self.outputs.values(), *self.keywords.values()) if isinstance(each, Cache))
        return next(found, None)


@dataclasses.dataclass
class Kept:
    """What outlasts a call. The allowance takes as much from the budget as the wave's tensors hold."""

    allowance: engine.Allowance
    budget_bytes: int
    wave: Wave | None = None


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
    elif type(value).__module__ == Cache.__module__ or isinstance(value, Cache):
        yield from _tensors_in(vars(value))


class OwnCacheRunner(Runner):
    is_paged = False

    def __init__(self, model: Any, kept: Kept, is_draft: bool = False, is_plain: bool = False) -> None:
        """With `is_plain`, each request runs alone, its prompt at once and then a token at a time."""
        super().__init__(model)
        self._kept, self._is_draft = kept, is_draft
        self._has_warned = False
        self._context, self._token_bytes = context_of(model) or 0, own_token_bytes(model)
        self._can = Abilities() if is_plain else abilities_of(model)
        self._can.can_take_back &= not is_draft or self._can.can_draft
        self.takes_back_freely = self._can.keeps_all

    def limits(self, activation_bytes: int, room: engine.BudgetRoom | None = None) -> engine.PassLimits:
        # A wave's prompts go through whole, and its cache cannot go to the disk.
        tokens = self.prompt_rows(activation_bytes) * 8
        if room and self._token_bytes and self.model.device.type == "cpu":
            tokens = min(tokens, (room.most_bytes + FREE_ACTIVATION_BYTES) // self._token_bytes)
        return engine.PassLimits(
            self.logit_rows if self._can.can_batch else 1,
            self.prompt_rows(activation_bytes),
            cache_tokens=max(tokens, 1),
            can_split_prompts=self._can.can_take_back,
            can_take_back=self._can.can_take_back,
            in_waves=True,
            can_pad=self._can.can_pad,
            context_tokens=self._context,
        )

    def resume(self, request: Request, text: list[int], is_alone: bool) -> int:
        wave = self._kept.wave
        if wave and self._can.can_take_back and is_alone and len(wave.requests) == 1 and wave.source == request.source:
            length = min(wave.ids.shape[1], len(text) - 1)
            shared = int((wave.ids[0, :length].cpu() == torch.tensor(text[:length])).cumprod(0).sum())
            if shared > 0 and shared >= wave.earliest:
                wave.requests = [request.index]
                return shared
        self._kept.wave = None
        return 0

    @torch.no_grad()
    def run(self, segments: list[engine.Segment], requests: Mapping[int, Request]) -> torch.Tensor:
        # A pass that fails leaves the cache in no known state.
        wave, self._kept.wave = self._kept.wave, None
        is_first = wave is None or segments[0].start == 0
        count = max(map(len, segments))
        if wave is None or is_first:
            wave = self._begin(segments, requests)
        else:
            self._extend(wave, segments)
        rows = max(1, *(segment.logit_rows for segment in segments))
        inputs = self.model.prepare_inputs_for_generation(
            wave.ids,
            next_sequence_length=None if is_first or not wave.keywords.get("use_cache") else count,
            is_first_iteration=is_first,
            **wave.keywords,
        )
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = rows
        wave.outputs = self.model(**inputs, return_dict=True)
        logits = wave.outputs.logits[:, -rows:].to("cpu", torch.float32, copy=True)
        wave.outputs.logits = logits[:, :0]
        if not self._can.keeps_all and (is_first or segments[0].is_prompt):
            wave.earliest = wave.ids.shape[1]
        self._kept.wave = wave
        self._account_for(wave)
        return torch.cat([logits[wave.requests.index(each.request), rows - each.logit_rows :] for each in segments])

    def _begin(self, segments: list[engine.Segment], requests: Mapping[int, Request]) -> Wave:
        is_encoded = self.model.config.is_encoder_decoder
        texts = [self._source_of(requests[each.request]) if is_encoded else each.tokens for each in segments]
        longest = max(map(len, texts))

        def padded(rows: list[list[int]]) -> torch.Tensor:
            gaps = [[0] * (longest - len(row)) for row in rows]
            whole = [row + gap if is_encoded else gap + row for row, gap in zip(rows, gaps, strict=True)]
            return torch.tensor(whole, device=self.model.device)

        options: dict[str, Any] = {"max_new_tokens": 1, "min_length": None, "min_new_tokens": None, "do_sample": False}
        if takes(self.model, "attention_mask"):
            options["attention_mask"] = padded([[1] * len(text) for text in texts])
        prepared = prepare(self.model, padded(texts), **options | requests[segments[0].request].inputs_for(self.model))
        ids = torch.tensor([each.tokens for each in segments], device=self.model.device) if is_encoded else prepared.ids
        return Wave([each.request for each in segments], requests[segments[0].request].source, ids, prepared.keywords)

    def _source_of(self, request: Request) -> list[int]:
        """A draft model's table may end a little before the model's."""
        vocabulary = vocabulary_of(self.model)
        return [token % vocabulary for token in request.source]

    def _extend(self, wave: Wave, segments: list[engine.Segment]) -> None:
        model, count = self.model, len(segments[0])
        is_encoded = model.config.is_encoder_decoder
        assert count == 1 or len(wave.requests) == 1, "A cache with several rows cannot be taken back."
        if len(wave.requests) == 1 and self._can.can_take_back:
            self._take_back(wave, segments[0])
            for name in _DECODERS_OWN if is_encoded else _BY_TOKEN:
                if wave.keywords.get(name) is not None:
                    wave.keywords[name] = wave.keywords[name][..., : wave.ids.shape[1]]
        several = {"num_new_tokens": count} if count > 1 else {}
        wave.keywords = model._update_model_kwargs_for_generation(
            wave.outputs, wave.keywords, is_encoder_decoder=is_encoded, **several
        )
        tokens = {each.request: each.tokens for each in segments}
        new = torch.tensor([tokens.get(request, [0] * count) for request in wave.requests], device=wave.ids.device)
        wave.ids = torch.cat([wave.ids, new], dim=1)

    def _take_back(self, wave: Wave, segment: engine.Segment) -> None:
        """A window or a recurrent state can go back only over what it was told to record, and only once."""
        cache, surplus = wave.cache, wave.ids.shape[1] - segment.start
        wave.ids = wave.ids[:, : segment.start]
        if self._can.keeps_all:
            if surplus:
                cache.crop(-surplus)
            return
        is_recording = any(
            getattr(layer, "record_past", False) for layer in getattr(cache, "self_attention_cache", cache).layers
        )
        # A draft is taken back over several passes, so its record is not cut between them.
        if is_recording and (surplus or segment.is_prompt or not self._is_draft):
            cache.crop(-surplus)
            wave.earliest = segment.start
        if is_recording or not segment.is_prompt:
            options = {"recurrent_states_to_keep": max(segment.logit_rows - 1, 0)}
            cache.activate_past_recording(**(options if self._can.is_recurrent else {}))

    def _account_for(self, wave: Wave) -> None:
        held = {id(each): each.nbytes for each in _tensors_in([wave.outputs, wave.keywords]) if each.is_cpu}
        needed = sum(held.values())
        self._kept.allowance.resize(needed)
        if needed > self._kept.allowance.bytes + FREE_ACTIVATION_BYTES and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(self.model).__name__} keeps a cache of its own, which cannot go to the disk, and at "
                f"{engine.format_size(needed)} it exceeds the budget's room. Use a larger budget, or shorter texts.",
                stacklevel=1,
            )

    def close(self, request: Request, length: int) -> None:
        pass

    def rest(self) -> None:
        wave = self._kept.wave
        is_small = self._kept.allowance.bytes <= self._kept.budget_bytes // 4 and not self._has_warned
        if not (wave and self._can.can_take_back and len(wave.requests) == 1 and is_small):
            self._kept.wave = None
            self._kept.allowance.resize(0)
