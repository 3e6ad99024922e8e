"""What runs a model's passes and holds its cache, and how large those passes may be."""

import abc
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from headrace._native import engine
from headrace.generating.requests import Request

# So much of a pass's activations comes on top of the budget, as those of any forward pass do.
FREE_ACTIVATION_BYTES = 48 << 20
# Beyond these a pass gains nothing more, and only delays the tokens of other requests.
_MOST_PROMPT_ROWS, _MOST_LOGIT_ROWS = 4096, 128


class UnsupportedModelError(Exception):
    """This runner cannot drive the model. It is raised in the first pass, and another runner takes over."""


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def context_of(model: Any) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limits = (getattr(model.config.get_text_config(), name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def vocabulary_of(model: Any) -> int:
    """How many tokens the model has embeddings for."""
    table = getattr(model.get_input_embeddings(), "weight", None)
    return int(model.config.get_text_config().vocab_size if table is None else table.shape[0])


def _row_bytes(model: Any) -> int:
    """A generous estimate of the activations that one token has alive at once in a block."""
    config, vocabulary = model.config.get_text_config(), vocabulary_of(model)
    chosen = getattr(config, "num_experts_per_tok", None)
    shapes = {parameter.shape for parameter in model.parameters() if vocabulary not in parameter.shape}
    widest = max((max(shape) for shape in shapes if len(shape) == 2), default=0)
    in_experts = max((max(shape[1:]) for shape in shapes if len(shape) == 3), default=0)
    widest = max(widest, in_experts * (chosen if isinstance(chosen, int) else 1))
    return 4 * (10 * (getattr(config, "hidden_size", None) or widest) + 4 * max(widest, 1))


class Runner(abc.ABC):
    is_paged: bool
    takes_back_freely: bool  # Its cache can be taken back again and again, by as much as a draft in all.

    def __init__(self, model: Any) -> None:
        self.model, self.row_bytes = model, _row_bytes(model)
        self.logit_rows = max(1, min(FREE_ACTIVATION_BYTES // (4 * vocabulary_of(model)), _MOST_LOGIT_ROWS))

    def prompt_rows(self, activation_bytes: int) -> int:
        return max(1, min(activation_bytes // self.row_bytes, _MOST_PROMPT_ROWS))

    @abc.abstractmethod
    def limits(self, activation_bytes: int, room: engine.BudgetRoom | None = None) -> engine.PassLimits:
        """Without the budget's room, they admit one request."""

    @abc.abstractmethod
    def resume(self, request: Request, text: list[int], is_alone: bool) -> int:
        """How many of the text's first tokens are in the cache, short of the last."""

    @abc.abstractmethod
    def run(self, segments: list[engine.Segment], requests: Mapping[int, Request]) -> torch.Tensor:
        """The rows of logits that the segments ask for, in float32 on the CPU."""

    @abc.abstractmethod
    def close(self, request: Request, length: int) -> None:
        """The request has ended, and its first `length` tokens may serve a later one."""

    @abc.abstractmethod
    def rest(self) -> None:
        """No request is left."""
