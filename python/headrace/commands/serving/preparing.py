"""What a request needs of the model's tokenizer: its prompts as tokens, and the way to its calls of tools."""

import dataclasses
import json
from typing import Any

from headrace._native import engine
from headrace.commands.models import Chosen
from headrace.commands.serving.worker import Ticket
from headrace.errors import ArgumentError

# OpenAI's default for /v1/completions.
_COMPLETION_TOKENS = 16
_PIECE_CHARACTERS = 1 << 15


class RefusedError(Exception):
    def __init__(self, refusal: engine.Refusal) -> None:
        self.refusal = refusal


def refuse_if(refusal: engine.Refusal | None) -> None:
    if refusal is not None:
        raise RefusedError(refusal)


class Preparer:
    """Its methods may be called from any thread."""

    def __init__(self, chosen: Chosen, context_tokens: int, has_own_length: bool) -> None:
        """With `has_own_length`, the command line says how long a completion is by default."""
        self._chosen, self._context_tokens, self._has_own_length = chosen, context_tokens, has_own_length
        tokenizer, vocabulary = chosen.tokenizer, chosen.tokenizer.get_vocab()
        self._template = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self.syntax = engine.tool_syntax_of(self._template)
        self._markers = frozenset(vocabulary[each] for each in engine.tool_markers() if each in vocabulary)

    def is_parsed_by_tokenizer(self, request: engine.ApiRequest) -> bool:
        """Whether the engine cannot find this request's calls, so that the tokenizer's own grammar must."""
        return bool(request.tools) and self.syntax is None

    def _refuse_far_too_long(self, request: engine.ApiRequest, text: str) -> None:
        """Tokenizing all of it would take seconds, and hundreds of bytes a character. So it is counted in pieces.

        A chat's JSON has more tokens than its prompt, but not four times as many.
        """
        most, count = 4 * self._context_tokens + _PIECE_CHARACTERS, 0
        for start in range(0, len(text) if len(text) > most else 0, _PIECE_CHARACTERS):
            count += len(self._chosen.tokenizer(text[start : start + _PIECE_CHARACTERS])["input_ids"])
            if count > most:
                refuse_if(engine.check_context(request, self._context_tokens, self._context_tokens))

    def _usual_room(self, prompt_tokens: int) -> int:
        """Requests that might fill the context could not share a wave, which has one length for all its texts."""
        return min(self._chosen.room_after(prompt_tokens, self._context_tokens), self._context_tokens // 2)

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
        for text in request.prompts:
            prompt = json.loads(engine.with_calls_shown(text, self._template) if is_chat else text)
            self._refuse_far_too_long(
                request, prompt if isinstance(prompt, str) else text + request.tools if is_chat else ""
            )
            try:
                encoded = self._chosen.encode(prompt, json.loads(request.tools or "null"))
            except ArgumentError as error:
                raise RefusedError(engine.Refusal(400, str(error), "messages" if is_chat else "prompt")) from None
            refuse_if(engine.check_context(request, len(encoded.ids), self._context_tokens))
            count = request.most_new_tokens or min(length, self._usual_room(len(encoded.ids)))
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
