"""What a request needs of the model's tokenizer: its prompts as tokens, and the way to its calls of tools."""

import dataclasses
import json
from typing import Any

from headrace._native import engine
from headrace.commands.models import Chosen
from headrace.errors import ArgumentError
from headrace.serving.worker import Ticket

# OpenAI's default for /v1/completions.
_COMPLETION_TOKENS = 16


class RefusedError(Exception):
    def __init__(self, refusal: engine.Refusal) -> None:
        self.refusal = refusal


def refuse_if(refusal: engine.Refusal | None) -> None:
    if refusal is not None:
        raise RefusedError(refusal)


def _characters_in(prompt: Any) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    # A template may leave out what the model said in earlier turns.
    return sum(len(each["content"]) for each in prompt if isinstance(each, dict) and each["role"] != "assistant")


class Preparer:
    """Its methods may be called from any thread."""

    def __init__(self, chosen: Chosen, context_tokens: int, has_own_length: bool) -> None:
        """With `has_own_length`, the command line says how long a completion is by default."""
        self._chosen, self._context_tokens, self._has_own_length = chosen, context_tokens, has_own_length
        tokenizer, vocabulary = chosen.tokenizer, chosen.tokenizer.get_vocab()
        self._longest_token = max(map(len, vocabulary))
        self._template = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self.syntax = engine.tool_syntax_of(self._template)
        self._markers = frozenset(vocabulary[each] for each in engine.tool_markers() if each in vocabulary)

    def is_parsed_by_tokenizer(self, request: engine.ApiRequest) -> bool:
        """Whether the engine cannot find this request's calls, so that the tokenizer's own grammar must."""
        return bool(request.tools) and self.syntax is None

    def tickets(self, request: engine.ApiRequest) -> list[Ticket]:
        """One for each choice."""
        has_grammar = "tools" in self._template and getattr(self._chosen.tokenizer, "response_template", None)
        if self.is_parsed_by_tokenizer(request) and not has_grammar:
            message = "This model's chat template has no tools, or none in a known syntax. Leave them out."
            raise RefusedError(engine.Refusal(400, message, "tools", "unsupported_parameter"))
        usual, is_chat = self._chosen.options, request.endpoint is engine.Endpoint.chat
        given: dict[str, Any] = {name: getattr(request, name) for name in ("temperature", "top_p", "top_k", "seed")}
        given["stop"] = request.stops
        options = dataclasses.replace(usual, **{name: value for name, value in given.items() if value is not None})
        length = usual.max_new_tokens if is_chat or self._has_own_length else _COMPLETION_TOKENS
        tickets = []
        for prompt in map(json.loads, request.prompts):
            # Tokenizing a text that is far too long would take seconds.
            least_tokens = _characters_in(prompt) // self._longest_token
            refuse_if(engine.check_context(request, least_tokens, self._context_tokens) if least_tokens else None)
            try:
                encoded = self._chosen.encode(prompt, json.loads(request.tools or "null"))
            except ArgumentError as error:
                raise RefusedError(engine.Refusal(400, str(error), "messages" if is_chat else "prompt")) from None
            refuse_if(engine.check_context(request, len(encoded.ids), self._context_tokens))
            count = request.most_new_tokens or min(length, self._context_tokens - len(encoded.ids))
            for choice in range(request.choices_per_prompt):
                seed = None if options.seed is None else options.seed + choice
                own = dataclasses.replace(options, max_new_tokens=count, seed=seed)
                tickets.append(Ticket(encoded, own, self._markers if request.tools else ()))
        return tickets

    def parse(
        self, request: engine.ApiRequest, ticket: Ticket, new: list[int]
    ) -> tuple[str, list[engine.ToolCall]] | None:
        """An answer's text and calls, by the tokenizer's grammar. None if the model has not kept to that."""
        try:
            message = self._chosen.tokenizer.parse_response(
                new, prefix=ticket.prompt.ids, tools=json.loads(request.tools)
            )
            functions = [each["function"] for each in message.get("tool_calls") or ()]
            calls = [engine.ToolCall(each["name"], json.dumps(dict(each["arguments"]))) for each in functions]
        except (ValueError, KeyError, TypeError):
            return None
        return message.get("content") or "", calls
