"""Has a draft model propose tokens, for as long as the scheduler asks for more."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from headrace._native import engine
from headrace.generating.caches import ModelCaches
from headrace.generating.requests import Request
from headrace.generating.runner import FREE_ACTIVATION_BYTES, UnsupportedModelError, context_of, vocabulary_of
from headrace.regions.compiling import graphs_made

# More tokens than one round can add are a prompt.
_MOST_DECODED = 32


class Drafter:
    def __init__(self, draft: Any, caches: ModelCaches, shares_cache: bool) -> None:
        """With `shares_cache` the caches are the other model's, whose next pass replaces what the draft adds."""
        self._draft, self._caches, self._shares_cache = draft, caches, shares_cache
        self._runner = caches.runner(draft, is_draft=True)
        self._vocabulary, self._context = vocabulary_of(draft), context_of(draft)
        self._graphs_made = graphs_made(draft)

    def limits(self) -> engine.DraftLimits:
        runner = self._runner
        # Several rows need a cache that can be taken back both within a draft and after it.
        rows = runner.logit_rows if runner.takes_back_freely else runner.limits(FREE_ACTIVATION_BYTES).can_take_back
        return engine.DraftLimits(int(rows), self._context or 0, runner.is_paged)

    def draft(self, scheduler: engine.Scheduler, requests: Mapping[int, Request], width: int) -> None:
        """`width` is the number of logits that the other model gives."""
        while texts := scheduler.plan_draft_step():
            graphs, start = self._graphs_made(), time.perf_counter()
            try:
                choices, rows = self._step(texts, requests, width)
            except UnsupportedModelError:
                self._caches.refuse_paging()
                self._runner = self._caches.runner(self._draft, is_draft=True)
                # This step was planned for the other runner.
                choices, rows = [], 0
            is_usual = 0 < rows <= 3 * len(texts) and self._graphs_made() == graphs
            scheduler.note_draft_step(choices, time.perf_counter() - start if is_usual else None)

    def _step(
        self, texts: list[engine.Segment], requests: Mapping[int, Request], width: int
    ) -> tuple[list[list[engine.Choice]], int]:
        """The guesses for each row of logits, and the number of tokens that the draft model had to catch up with."""
        runner, limits = self._runner, self._runner.limits(FREE_ACTIVATION_BYTES)
        segments, whole, rows = [], [text.tokens for text in texts], 0
        for text, tokens in zip(texts, whole, strict=True):
            known = tokens if width <= self._vocabulary else [each % self._vocabulary for each in tokens]
            certain = len(known) - text.logit_rows + 1
            start = runner.resume(requests[text.request], known[:certain], is_alone=True)
            rows += certain - start
            # What the draft has yet to see, such as the prompt, goes through in pieces that fit in memory.
            while certain - start > max(limits.prompt_rows // len(texts), 2):
                end = min(start + limits.prompt_rows, certain - 1)
                runner.run([engine.Segment(text.request, start, known[start:end], 0, True)], requests)
                start = end
            is_prompt = certain - start > _MOST_DECODED
            segments.append(engine.Segment(text.request, start, known[start:], text.logit_rows, is_prompt))
        logits = runner.run(segments, requests)
        if logits.shape[1] != width:
            logits = torch.nn.functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
        seen = [
            (requests[text.request], tokens[: len(tokens) - later])
            for text, tokens in zip(texts, whole, strict=True)
            for later in reversed(range(text.logit_rows))
        ]
        return [request.guess(tokens, row) for (request, tokens), row in zip(seen, logits, strict=True)], rows

    def close(self, request: Request, length: int) -> None:
        if not self._shares_cache:
            self._runner.close(request, length)

    def rest(self) -> None:
        if not self._shares_cache:
            self._runner.rest()
