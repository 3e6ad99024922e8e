"""A chat's messages: keeping them within the model's context, and in a file."""

import json
import os
import tempfile
from pathlib import Path

from headrace._native import engine, path_argument
from headrace.commands.entry import say
from headrace.commands.models import Chat, Chosen
from headrace.errors import ArgumentError
from headrace.generating.requests import Encoded
from headrace.generating.runner import context_of

_VERSION = 1
# What the context should have left for an answer, unless it is small.
_ANSWER_TOKENS = 256


def _is_message(value: object) -> bool:
    roles = ("system", "user", "assistant")
    return isinstance(value, dict) and value.get("role") in roles and isinstance(value.get("content"), str)


class Conversation:
    def __init__(self, chosen: Chosen) -> None:
        self._chosen = chosen
        self.context_tokens = context_of(chosen.model)
        self.clear()

    def clear(self) -> None:
        self.turns: Chat = []  # Without the system prompt.
        self._first_seen = 0  # The model's context has no room for those before it.
        self._files: set[Path] = set()  # Where it was saved or came from, and so may be saved again.

    def prompt_for(self, question: str) -> Encoded:
        """If it must forget turns it forgets half of the context, since it then has to read the rest again."""
        turns, first = [*self.turns, {"role": "user", "content": question}], self._first_seen
        prompt, limit = self._chosen.encode(turns[first:]), self.context_tokens
        if limit is None or len(prompt.ids) + min(_ANSWER_TOKENS, limit // 4) <= limit:
            return prompt
        starts = (index for index in range(first + 1, len(turns)) if turns[index]["role"] == "user")
        while len(prompt.ids) > limit // 2 and (later := next(starts, None)) is not None:
            first, prompt = later, self._chosen.encode(turns[later:])
        if len(prompt.ids) >= limit:
            raise ArgumentError(f"That is {len(prompt.ids)} tokens, and this model's limit is {limit}. Shorten it.")
        if first > self._first_seen:
            say(f"The model's context is full, so it no longer sees the first {first} messages.")
        self._first_seen = first
        return prompt

    def add(self, question: str, answer: str) -> None:
        self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def save(self, name: str) -> None:
        path, label = Path(os.path.realpath(path_argument(name))), f"'{engine.printable(name)}'"
        saved = {"version": _VERSION, "messages": self._chosen.with_system(self.turns)}
        try:
            if path.exists() and path not in self._files:
                raise ArgumentError(f"{label} exists, and is not this conversation's. Choose another name.")
            with tempfile.TemporaryDirectory(prefix=".headrace-", dir=path.parent) as aside:
                with Path(aside, "chat").open("w", encoding="utf-8", errors="backslashreplace") as file:
                    print(json.dumps(saved, ensure_ascii=False), file=file, flush=True)
                    os.fsync(file)
                Path(aside, "chat").replace(path)
        except OSError as error:
            raise ArgumentError(f"{label} cannot be written: {error.strerror}. Choose another name.") from None
        self._files.add(path)

    def load(self, name: str) -> None:
        path, label = Path(os.path.realpath(path_argument(name))), f"'{engine.printable(name)}'"
        try:
            saved = json.loads(path.read_bytes())
        except OSError as error:
            raise ArgumentError(f"{label} cannot be read: {error.strerror}. Check the path.") from None
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{label} is not JSON ({error}). Give a file that /save wrote.") from None
        if isinstance(saved, dict) and saved.get("version", _VERSION) != _VERSION:
            raise ArgumentError(f"{label} has a version other than the number {_VERSION}. Correct it, or upgrade.")
        messages = saved.get("messages") if isinstance(saved, dict) else saved
        if not (isinstance(messages, list) and all(map(_is_message, messages))):
            raise ArgumentError(f"{label} holds no list of messages, each with a role and a text. Correct it.")
        self.clear()
        has_system = bool(messages) and messages[0]["role"] == "system"
        self._chosen.system = messages.pop(0)["content"] if has_system else None
        self.turns, self._files = messages, {path}
