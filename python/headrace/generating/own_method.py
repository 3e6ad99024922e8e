"""For a model that brings a `generate` method of its own, whose passes only that can drive."""

import contextlib
from typing import Any

import torch

from headrace.generating.job import Listener
from headrace.generating.requests import Request


def has_own_method(model: Any) -> bool:
    from transformers import GenerationMixin

    return getattr(model.generate, "__func__", None) is not GenerationMixin.generate


class _CancelledError(Exception):
    pass


class _Streamer:
    def __init__(self, request: Request, listener: Listener) -> None:
        self._request, self._listener = request, listener
        self._had_prompt = self.has_stopped = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._request.is_cancelled:
            raise _CancelledError
        if self._had_prompt:
            self.add(tokens.flatten().tolist())
        self._had_prompt = True

    def add(self, tokens: list[int]) -> None:
        for token in tokens:
            self.has_stopped = (
                self.has_stopped or self._request.add(token) is not None or token in self._request.end_tokens
            )
            if self._listener.on_pass:
                self._listener.on_pass(1)
        if self._listener.on_text:
            self._request.send_text(self._listener.on_text)

    def end(self) -> None:
        pass


@torch.no_grad()
def run_own_method(model: Any, request: Request, listener: Listener) -> None:
    ids, streamer = torch.tensor([request.ids], device=model.device), _Streamer(request, listener)
    options = request.sampling.options | request.inputs_for(model)
    if request.has_stops:
        options["stopping_criteria"] = [lambda *_, **__: torch.tensor([streamer.has_stopped], device=ids.device)]
    output = None
    with torch.random.fork_rng(enabled=request.key is not None), contextlib.suppress(_CancelledError):
        if request.key is not None:
            torch.manual_seed(request.key)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.most_new_tokens,
            num_beams=1,
            streamer=streamer,
            **options,
        )
    # The method need not know of streamers.
    if output is not None and not streamer.has_stopped:
        streamer.add(getattr(output, "sequences", output)[0, len(request.start) + len(request.new) :].tolist())
    listener.finish(request, "stop" if streamer.has_stopped or len(request.new) < request.most_new_tokens else "length")
