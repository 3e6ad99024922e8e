"""`generate`: its arguments, and its results."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from headrace._native import engine
from headrace.errors import ArgumentError, HeadraceError
from headrace.generating.requests import Encoded, Request, Result, Stops, encode, needs_tokenizer
from headrace.generating.rules import Sampling, check_count
from headrace.generating.runner import context_of, vocabulary_of
from headrace.loading.tokenizers import tokenizer_of

if TYPE_CHECKING:
    from headrace.generating.job import Listener


@dataclasses.dataclass
class Options:
    tokenizer: Any
    max_new_tokens: int
    draft: Any
    temperature: float | None
    top_p: float | None
    top_k: int | None
    stop: str | Sequence[str] | None
    seed: int | None


def _language_model(model: Any, role: str) -> Any:
    """Without peft's wrapper, whose adapters lie in the model's own layers."""
    inner: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    if not (hasattr(inner, "can_generate") and inner.can_generate()) or inner.main_input_name != "input_ids":
        raise ArgumentError(
            f"The {role} is of type {type(model).__name__}, which does not continue text. Pass a language model of "
            "transformers, as headrace.load returns it."
        )
    if inner is not model:  # The wrapper's own `generate` does the same.
        inner.generation_config = model.generation_config
    return inner


def _needs_wrapper(wrapper: Any) -> bool:
    """Whether peft's wrapper takes part in a pass: with a learned prompt, or by choosing where adapters apply."""
    configs = getattr(wrapper, "peft_config", {}).values()
    return any(
        each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None) or each.peft_type in ("XLORA", "POLY")
        for each in configs
    )


def _stop_texts(stop: Any) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [] if stop is None else [stop]
    if not all(isinstance(each, str) and each.encode(errors="ignore").decode() == each for each in stops):
        raise ArgumentError(f"stop is {engine.printable(repr(stop))}. Give a text, or a list of texts.")
    engine.TextStream(stops)
    return stops


def _room_for(wanted: int, prompt_length: int, model: Any) -> int:
    if (limit := context_of(model)) is None:
        return wanted
    if prompt_length >= limit:
        raise ArgumentError(f"The prompt has {prompt_length} tokens, and this model's limit is {limit}. Shorten it.")
    room = limit - (1 if model.config.is_encoder_decoder else prompt_length)
    if wanted > room:
        warnings.warn(f"This model's limit of {limit} tokens leaves room for {room} new ones.", stacklevel=5)
    return min(wanted, room)


class Intake:
    """Makes requests for one model with one set of options, which it checks, and runs requests on that model."""

    def __init__(self, model: Any, options: Options, needs_tokenizer: bool = False) -> None:
        self._wrapper, self.model, self.options = model, _language_model(model, "model"), options
        is_named = options.draft is None or isinstance(options.draft, str | os.PathLike)
        self._draft = options.draft if is_named else _language_model(options.draft, "draft")
        check_count("max_new_tokens", options.max_new_tokens)
        self._sampling = Sampling(self.model, options.temperature, options.top_p, options.top_k, options.seed)
        texts = _stop_texts(options.stop) or _stop_texts(self.model.generation_config.stop_strings)
        tokenizer = options.tokenizer
        if tokenizer is None:
            tokenizer = tokenizer_of(self.model, required=bool(texts or needs_tokenizer))
        elif not (callable(tokenizer) and hasattr(tokenizer, "decode")):
            kind = type(tokenizer).__name__
            raise ArgumentError(f"tokenizer is of type {kind}. Pass one that transformers has loaded.")
        self._tokenizer, self._vocabulary = tokenizer, vocabulary_of(self.model)
        self._stops = Stops(
            texts, [number for number, text in self._specials().items() if text in texts] if texts else []
        )

    def _specials(self) -> dict[int, str]:
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        return {number: each.content for number, each in added.items() if each.special}

    def request(self, index: int, prompt: Any, shown_tokens: Collection[int] = ()) -> Request:
        """Its text has no special tokens but `shown_tokens`."""
        if not isinstance(prompt, Encoded):
            prompt = Encoded(encode(prompt, self._tokenizer, self._vocabulary))
        count = _room_for(int(self.options.max_new_tokens), len(prompt.ids), self.model)
        request = Request(index, prompt, count, self._sampling, self._tokenizer, self._stops)
        if shown_tokens:
            request.hidden_tokens = self._specials().keys() - shown_tokens
        return request

    def run(self, requests: list[Request], listener: "Listener") -> None:
        """The requests may be those of another intake for the same model."""
        from headrace.generating.generator import Generator
        from headrace.generating.own_method import has_own_method, run_own_method

        model, wrapper = self.model, self._wrapper
        with Generator.of(model) as generator:
            draft_model = generator.get_ready(model, self._draft, self._tokenizer)
            if listener.on_pass:
                listener.on_pass(0)
            if not ((wrapper is not model and _needs_wrapper(wrapper)) or has_own_method(model)):
                return generator.run(model, draft_model, self._draft is not None, requests, listener)
            for request in requests:
                try:
                    run_own_method(wrapper, request, listener)
                except HeadraceError as error:
                    listener.finish(request, "error", error)


def generate_for(model: Any, prompts: Sequence[Any], options: Options, listener: "Listener") -> None:
    """Gives the listener one result for each prompt, as soon as it is ready. That of a bad prompt holds its error."""
    intake, requests = Intake(model, options, bool(listener.on_text or any(map(needs_tokenizer, prompts)))), []
    for index, prompt in enumerate(prompts):
        try:
            requests.append(intake.request(index, prompt))
        except HeadraceError as error:
            listener.on_result(index, Result("", [], "error", error))
    intake.run(requests, listener)


def generate(
    model: Any,
    prompts: Sequence[Any],
    *,
    tokenizer: Any = None,
    max_new_tokens: int = 256,
    draft: Any = "auto",
    temperature: float = 0,
    top_p: float | None = None,
    top_k: int | None = None,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    on_text: Callable[[int, str], object] | None = None,
) -> list[Result]:
    """Continues each prompt, and returns their results in order, each with `text`, `token_ids` and `finish_reason`.

    A prompt is a text, a chat (a list of messages) or a list of token ids. The prompts share each pass over the
    weights, and their KV cache comes out of the model's budget. `tokenizer` is by default the one beside the model.

    Decoding is greedy unless there is a `temperature`. What is not given comes from the model's generation
    configuration. A text ends before the first of the `stop` strings. `on_text(index, text)` gets text as it comes.

    `draft` says where the guesses come from that a pass checks: "lookup" in the text so far, "self" for the model in 4
    bits, or a smaller model, by name or loaded. "auto" is look-up, and the draft model of an earlier call if there is
    one. Drafts change the speed and not the tokens.

    A prompt that fails has the `finish_reason` "error" and the exception as its `error`, and there is a warning. If all
    fail, the first one's error is raised.
    """
    from headrace.generating.job import Listener

    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ArgumentError(f"prompts is of type {type(prompts).__name__}. Give a list, even of a single prompt.")
    if not (on_text is None or callable(on_text)):
        raise ArgumentError(f"on_text is of type {type(on_text).__name__}. Give a function of an index and a text.")
    results: dict[int, Result] = {}
    options = Options(tokenizer, max_new_tokens, draft, temperature, top_p, top_k, stop, seed)
    generate_for(model, list(prompts), options, Listener(results.__setitem__, on_text))
    failed = {index: result.error for index, result in sorted(results.items()) if result.error}
    for index, error in failed.items():
        if len(failed) == len(results):
            raise error
        warnings.warn(f"The prompt at index {index} failed: {error}", stacklevel=2)
    return [results[index] for index in range(len(results))]
