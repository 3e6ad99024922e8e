"""One prompt on its way to a result: its tokens, how the next is chosen, and its text."""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch

from headrace._native import buffer, engine
from headrace.errors import ArgumentError, HeadraceError, describe
from headrace.generating.rules import Rules, Sampling

FinishReason = Literal["stop", "length", "error"]


@dataclasses.dataclass(frozen=True)
class Result:
    """What was generated for one prompt. `token_ids` include an end token, and all of a stop string, unlike `text`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    error: HeadraceError | None = None


@dataclasses.dataclass(frozen=True)
class Encoded:
    """A prompt as the model takes it."""

    ids: list[int]
    inputs: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # Such as a picture's pixels.


def needs_tokenizer(prompt: object) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt))


def _encode_chat(messages: Sequence[Any], tokenizer: Any, tools: Any) -> list[int]:
    if not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise ArgumentError('A message has no role. Write each as {"role": "user", "content": "..."}.')
    if not all("content" in each or "tool_calls" in each for each in messages):
        raise ArgumentError('A message has no content. Write each as {"role": "user", "content": "..."}.')
    if not tokenizer.chat_template:
        raise ArgumentError("The prompt is a chat, and the tokenizer has no chat template. Give it as a text.")
    offered = {"tools": tools} if tools else {}
    encoded = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, return_dict=True, **offered)
    return list(encoded["input_ids"])


def encode(prompt: Any, tokenizer: Any, vocabulary: int, tools: Any = None) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if needs_tokenizer(prompt):
        try:
            ids = tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else _encode_chat(prompt, tokenizer, tools)
        except HeadraceError:
            raise
        except Exception as error:
            raise ArgumentError(f"The tokenizer refuses the prompt ({describe(error)}). Correct it.") from error
    elif isinstance(prompt, list | tuple) and all(
        isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in prompt
    ):
        ids = list(map(int, prompt))
    else:
        kind = "a list of other things" if isinstance(prompt, list) else f"of type {type(prompt).__name__}"
        raise ArgumentError(
            f"The prompt is {kind}. Give a text, a list of messages or a list of token ids, and put even a single "
            "prompt in a list."
        )
    if not ids and (not isinstance(prompt, str) or tokenizer.bos_token_id is None):
        raise ArgumentError("The prompt is empty, and there is no token to start from. Give some text.")
    if (stray := next((each for each in ids if not 0 <= each < vocabulary), None)) is not None:
        raise ArgumentError(
            f"The prompt holds the token {stray}, and the model's end at {vocabulary - 1}. Use its own tokenizer."
        )
    return ids or [tokenizer.bos_token_id]


@dataclasses.dataclass
class Stops:
    texts: list[str]
    tokens: list[int]  # Those of the texts that are special tokens, which a result's text never shows.


class Request:
    def __init__(
        self, index: int, prompt: Encoded, most_new_tokens: int, sampling: Sampling, tokenizer: Any, stops: Stops
    ) -> None:
        ids = prompt.ids
        self.index, self.ids, self.inputs, self.most_new_tokens = index, ids, prompt.inputs, most_new_tokens
        self.cached_tokens = 0  # Those of the prompt that were in the KV cache already.
        self.is_cancelled = False  # Any thread may set it. The request then ends after the pass that is under way.
        self.hidden_tokens: Collection[int] | None = None  # What its text leaves out, if not all special tokens.
        self.sampling, self.key = sampling, sampling.noise_key(ids)
        # The text that the model continues. An encoder-decoder model reads `ids` as its source.
        self.start = sampling.decoder_start or ids
        self.source = ids if sampling.decoder_start else []
        self.new: list[int] = []
        self.end_tokens, self.has_stops = sampling.end_tokens + stops.tokens, bool(stops.texts)
        self._tokenizer, self._stream = tokenizer, engine.TextStream(stops.texts)
        self._unsent, self._decoded = "", (0, False)
        # Making the rules may reset what a model remembers of its pictures, so it must not come after a pass.
        self._rules = sampling.rules(ids, most_new_tokens) if prompt.inputs else None
        self._draft_rules: Rules | None = None

    def inputs_for(self, model: Any) -> dict[str, torch.Tensor]:
        return {
            name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in self.inputs.items()
        }

    def choose(self, logits: torch.Tensor) -> int:
        """Call it once for each position and in order, since a logits processor may keep count."""
        self._rules = self._rules or self.sampling.rules(self.ids, self.most_new_tokens)
        scores = self._rules.scores(self.start, self.new, logits)
        return engine.choose_token(buffer(scores), self.key, len(self.new))

    def guess(self, text: list[int], logits: torch.Tensor) -> list[engine.Choice]:
        """A draft model's guesses at what follows `text`, which begins with `start`."""
        self._draft_rules = self._draft_rules or self.sampling.rules(self.ids, self.most_new_tokens, for_draft=True)
        scores = self._draft_rules.scores(text, [], logits)
        return engine.guess_tokens(buffer(scores), self.key, len(text) - len(self.start))

    def add(self, token: int) -> FinishReason | None:
        """Returns why it ends here, if that is for a stop string or for one of the configuration's other rules."""
        self.new.append(token)
        if self.has_stops:
            self._decode(is_whole=False)
        if self._stream.has_stopped:
            return "stop"
        return "length" if self._rules and self._rules.says_stop(self.start, self.new) else None

    def _decode(self, is_whole: bool) -> None:
        if self._tokenizer is not None and self._decoded != (len(self.new), is_whole):
            self._decoded = len(self.new), is_whole
            hidden = self.hidden_tokens
            ids = self.new if hidden is None else [token for token in self.new if token not in hidden]
            text = self._tokenizer.decode(ids, skip_special_tokens=hidden is None, clean_up_tokenization_spaces=False)
            self._unsent += self._stream.update(text, is_whole)

    def send_text(self, on_text: Callable[[int, str], object], is_whole: bool = False) -> None:
        self._decode(is_whole)
        text, self._unsent = self._unsent, ""
        if text:
            on_text(self.index, text)

    def result(self, reason: FinishReason, error: HeadraceError | None = None) -> Result:
        self._decode(is_whole=True)
        return Result(self._stream.text, self.new, reason, error)
