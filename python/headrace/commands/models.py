"""What `run`, `chat` and `serve` make of the options that they share."""

import os
from typing import Any

from tqdm import tqdm

from headrace.commands.entry import Arguments, as_text
from headrace.errors import ArgumentError
from headrace.generating.entry import Options
from headrace.generating.generator import store_of, switch_of_rotations
from headrace.generating.images import Pictures, open_images
from headrace.generating.requests import Encoded, encode
from headrace.generating.runner import vocabulary_of
from headrace.loading import options
from headrace.loading.adapters import locate
from headrace.loading.building import GENERATES_TEXT
from headrace.loading.hub import Source
from headrace.loading.opening import load_located
from headrace.loading.tokenizers import tokenizer_of
from headrace.streaming.install import Settings

Chat = list[dict[str, Any]]

UNLIMITED = 1 << 30
_LEAST_ROOM_BEFORE_SWITCH = 512


def _load(arguments: Arguments) -> Any:
    get, sees_images = arguments.get, "image" in arguments
    names = ("budget", "host-budget", "dtype", "storage-dtype", "device", "io", "offload-dir")
    given: dict[str, Any] = {name.replace("-", "_"): arguments[name] for name in names if name in arguments}
    settings = Settings.of(**given, exact="exact" in arguments)
    source = Source(
        arguments["MODEL"],
        get("variant"),
        revision=get("revision"),
        trust_remote_code="trust-remote-code" in arguments,
        with_tokenizer=True,
        with_processor=sees_images,
    )
    source, path, adapter = locate(source, get("adapter"), get("gguf-file"))
    with tqdm(desc="Loading", unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        settings.progress = show
        request = options.Request(GENERATES_TEXT, sees_images=sees_images)
        return load_located(path, source, settings, request, adapter, "compile" in arguments)


class Chosen:
    """The model that a command was given, and how it is to generate."""

    def __init__(self, arguments: Arguments, usual_length: int = UNLIMITED) -> None:
        given, draft = arguments.get("system"), arguments.get("draft", "auto")
        self.system = None if given is None else as_text(os.fsencode(given), "The system prompt")
        stops = [as_text(os.fsencode(each), "A stop string") for each in arguments.all("stop")]
        images = open_images(arguments.all("image"))
        self.model = _load(arguments)
        self.tokenizer, store = tokenizer_of(self.model), store_of(self.model)
        assert store is not None
        self.budget = store.budget
        self.pictures = Pictures(self.model, images) if images else None
        self.chat_template = self.tokenizer.chat_template or (self.pictures and self.pictures.chat_template)
        if self.system is not None and not self.chat_template:
            raise ArgumentError("This model has no chat template, and so no system prompt. Leave --system out.")
        self.options = Options(
            self.tokenizer,
            arguments.integer("max-new-tokens") or usual_length,
            None if draft.lower() in ("none", "") else draft,
            arguments.number("temperature") or 0,
            arguments.number("top-p"),
            arguments.integer("top-k"),
            stops,
            arguments.integer("seed"),
        )
        self._vocabulary = vocabulary_of(self.model)

    def room_after(self, prompt_tokens: int, context_tokens: int | None) -> int:
        """How long an answer may be by default. One that might cross LongRoPE's switch would get no cache or drafts."""
        room = (context_tokens or UNLIMITED) - prompt_tokens
        switch = switch_of_rotations(self.model) or 0
        has_room = switch - prompt_tokens >= max(min(_LEAST_ROOM_BEFORE_SWITCH, switch // 4), 1)
        return min(room, switch - prompt_tokens) if has_room else room

    def with_system(self, chat: Chat) -> Chat:
        has_own = any(isinstance(each, dict) and each.get("role") == "system" for each in chat)
        return chat if has_own or self.system is None else [{"role": "system", "content": self.system}, *chat]

    def encode(self, prompt: Any, tools: Any = None) -> Encoded:
        """Pictures go with a chat's first question. It may be called from any thread."""
        if isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt):
            prompt = self.with_system(prompt)
        if self.pictures:
            return self.pictures.encode(prompt)
        return Encoded(encode(prompt, self.tokenizer, self._vocabulary, tools))
