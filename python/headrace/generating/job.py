"""The loop that takes a list of requests through a model's passes."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch

from headrace._native import engine
from headrace.errors import HeadraceError
from headrace.generating.drafting import Drafter
from headrace.generating.requests import FinishReason, Request, Result
from headrace.generating.runner import FREE_ACTIVATION_BYTES, Runner
from headrace.regions.compiling import graphs_made
from headrace.streaming.placing import ModelStore

_REASONS: dict[engine.Verdict, FinishReason] = {engine.Verdict.end_token: "stop", engine.Verdict.full_length: "length"}


@dataclasses.dataclass
class Listener:
    on_result: Callable[[int, Result], object]
    on_text: Callable[[int, str], object] | None = None
    on_pass: Callable[[int], object] | None = None  # It gets the number of tokens that the pass gave.
    # It is asked between passes for further requests, and gives only such as pass the test that it gets.
    more: Callable[[Callable[[Request], bool]], list[Request]] | None = None

    def finish(self, request: Request, reason: FinishReason, error: HeadraceError | None = None) -> None:
        if self.on_text:
            request.send_text(self.on_text, is_whole=True)
        self.on_result(request.index, request.result(reason, error))


@dataclasses.dataclass
class Job:
    runner: Runner
    drafter: Drafter | None
    scheduler: engine.Scheduler
    store: engine.WeightStore
    draft_store: engine.WeightStore | None  # It keeps its memory for as long as drafting pays.
    listener: Listener

    def run(self, requests: list[Request], more: Callable[[], list[Request]] | None = None) -> None:
        """`more` gives the requests that have come since the last pass."""
        self._requests: dict[int, Request] = {}
        self._activations = engine.Allowance(self.store)
        self._graphs_made = graphs_made(self.runner.model)
        self._width = 0
        scheduler = self.scheduler
        try:
            self._update(requests)
            while self._requests:
                self._round()
                self._update(more() if more else [])
        finally:
            try:
                for index in scheduler.running:
                    self._close(index)
            finally:
                scheduler.clear()
                self._activations.resize(0)
                self._favour_draft(False)
                self.runner.rest()
                if self.drafter:
                    self.drafter.rest()

    def _update(self, new: list[Request]) -> None:
        for each in new:
            self._requests[each.index] = each
            self.scheduler.add(each.index, each.start, each.source, each.most_new_tokens, each.end_tokens)
        for each in [request for request in self._requests.values() if request.is_cancelled]:
            self.listener.finish(self._close(each.index), "stop")

    def _favour_draft(self, is_favoured: bool) -> None:
        if self.draft_store is not None:
            engine.set_favoured(self.draft_store, is_favoured)
        if isinstance(self.draft_store, ModelStore):
            for pipeline in self.draft_store.pipelines.values():
                pipeline.store.set_favoured(self.draft_store, is_favoured)

    def _resume(self, index: int, text: Sequence[int]) -> int:
        is_alone = not self.scheduler.waiting and len(self.scheduler.running) == 1
        request = self._requests[index]
        request.cached_tokens = self.runner.resume(request, list(text), is_alone)
        return request.cached_tokens

    def _limits(self) -> engine.PassLimits:
        room = engine.budget_room(self.store)
        # Half of what is free is left for the keys and values that the pass will add.
        unused_bytes = room.free_bytes + self._activations.bytes
        activation_bytes = FREE_ACTIVATION_BYTES + min(unused_bytes // 2, room.most_bytes // 4)
        limits = self.runner.limits(activation_bytes, room)
        if self.drafter:
            limits.draft = self.drafter.limits()
        return limits

    def _round(self) -> None:
        scheduler, runner = self.scheduler, self.runner
        scheduler.admit(self._limits(), self._resume)
        self._favour_draft(scheduler.wants_draft_model)
        try:
            if self.drafter:
                self.drafter.draft(scheduler, self._requests, self._width)
            segments = scheduler.plan_pass()
            if runner.model.device.type == "cpu":
                self._activations.resize(max(sum(map(len, segments)) * runner.row_bytes - FREE_ACTIVATION_BYTES, 0))
            graphs, start = self._graphs_made(), time.perf_counter()
            logits = runner.run(segments, self._requests)
        except HeadraceError as error:
            return self._give_up(error)
        seconds = time.perf_counter() - start if self._graphs_made() == graphs else None
        self._width = logits.shape[1]
        rows = logits.split([segment.logit_rows + len(segment.alternatives) for segment in segments])
        requests = [self._requests[segment.request] for segment in segments]
        before = sum(len(request.new) for request in requests)
        ends = [self._accept(request, own) for request, own in zip(requests, rows, strict=True)]
        scheduler.end_round(seconds)
        if self.listener.on_pass:
            self.listener.on_pass(sum(len(request.new) for request in requests) - before)
        for request, (reason, failure) in zip(requests, ends, strict=True):
            if reason:
                self.listener.finish(self._close(request.index), reason, failure)
            elif self.listener.on_text:
                request.send_text(self.listener.on_text)

    def _accept(self, request: Request, rows: torch.Tensor) -> tuple[FinishReason | None, HeadraceError | None]:
        """Takes tokens for as long as they were guessed. Returns why the request has ended, if it has."""
        row = 0
        while row < len(rows):
            try:
                token = request.choose(rows[row])
            except HeadraceError as error:
                return "error", error
            accepted = self.scheduler.accept(request.index, token)
            reason = request.add(token) or _REASONS.get(accepted.verdict)
            if reason or accepted.verdict is engine.Verdict.next_pass:
                return reason, None
            row = accepted.next_row
        return None, None

    def _give_up(self, error: HeadraceError) -> None:
        """When the disk or the budget runs out, the longest text ends, so that the others may still finish."""
        running = [self._requests[index] for index in self.scheduler.running]
        longest = max(running, key=lambda request: len(request.ids) + len(request.new))
        for request in [longest] if self.runner.is_paged else running:
            self.listener.finish(self._close(request.index, keeps_cache=False), "error", error)

    def _close(self, index: int, keeps_cache: bool = True) -> Request:
        length, request = self.scheduler.remove(index) * keeps_cache, self._requests.pop(index)
        self.runner.close(request, length)
        if self.drafter:
            self.drafter.close(request, length)
        return request
