"""The Python half of `headrace run`. The native program has checked the arguments, and passes them as name=value."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from headrace._terminal import shown
from headrace.errors import ArgumentError, CheckpointError, HeadraceError, describe

_DEFAULT_PROMPT = "Once upon a time"


class _TokenStream:
    """Receives tokens from `generate`, notes when each came, and writes text once it is complete."""

    def __init__(self, tokenizer: Any, output: TextIO | None) -> None:
        self._tokenizer, self._output = tokenizer, output
        self._had_prompt = False
        self._written = 0
        self.token_ids: list[int] = []
        self.times = [time.perf_counter()]

    def text(self) -> str:
        return self._tokenizer.decode(  # type: ignore[no-any-return]
            self.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def put(self, tokens: Any) -> None:
        if self._had_prompt:
            self.token_ids += tokens.flatten().tolist()
            self.times.append(time.perf_counter())
            # A character's bytes may come in several tokens.
            self._write(self.text().rstrip("\ufffd"))
        self._had_prompt = True

    def end(self) -> None:
        self._write(self.text() + "\n")

    def _write(self, text: str) -> None:
        if self._output is not None:
            print(shown(text[self._written :]), end="", file=self._output, flush=True)
            self._written = max(self._written, len(text))


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    with tqdm(desc="Loading", unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def _open_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    import transformers

    from headrace.loading.files import clean_view

    remedy = "Save the model's tokenizer into the same folder."
    try:
        with clean_view(folder) as clean:
            tokenizer = transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CheckpointError(f"No tokenizer can be read from {folder} ({describe(error)}). {remedy}") from error
    # Without its files, a tokenizer class comes back with special tokens only.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError(f"{folder} holds no tokenizer. {remedy}")
    return tokenizer


def _read_prompt(argument: str) -> str:
    remedy = "Convert it, for example with 'iconv -f UTF-16 -t UTF-8'."
    data = sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument)
    try:
        prompt = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"The prompt is not UTF-8 text: {error.reason} at offset {error.start}. {remedy}") from None
    # UTF-16 without a byte order mark can decode as UTF-8, with a NUL beside each letter.
    if "\0" in prompt:
        raise ArgumentError(f"The prompt is not UTF-8 text: it holds NUL bytes. {remedy}")
    return prompt


def _encode(tokenizer: Any, prompt: str, options: dict[str, str]) -> Any:
    import torch

    if tokenizer.chat_template and "no-chat-template" not in options:
        turn = [{"role": "user", "content": prompt}]
        token_ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        token_ids = tokenizer(prompt)["input_ids"]
    if not token_ids and tokenizer.bos_token_id is None:
        raise ArgumentError("The prompt is empty, and this model has no token to start from. Give some text.")
    return torch.tensor([token_ids or [tokenizer.bos_token_id]])


def _room_for(wanted: int, prompt_length: int, config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return wanted
    if prompt_length >= limit:
        raise ArgumentError(f"The prompt has {prompt_length} tokens, and this model's limit is {limit}. Shorten it.")
    room = limit - (1 if config.is_encoder_decoder else prompt_length)
    if wanted > room:
        warnings.warn(f"This model's limit of {limit} tokens leaves room for {room} new ones.", stacklevel=1)
    return min(wanted, room)


def _summary(stream: _TokenStream, stats: Any) -> str:
    from headrace._native import engine

    start, first, last = stream.times[0], stream.times[1], stream.times[-1]
    count = len(stream.token_ids)
    rate = (count - 1) / (last - first) if count > 1 else 1 / (first - start)
    size = engine.format_size
    return (
        f"{count} tokens, {rate:.1f} tokens/s (first after {first - start:.2f} s) | "
        f"peak {size(stats.peak_bytes)} of a {size(stats.budget_bytes)} budget "
        f"(process: {size(engine.peak_process_bytes())}) | read {size(stats.bytes_read)}"
    )


def _run(options: dict[str, str], output: TextIO) -> None:
    text = _read_prompt(options.get("prompt", _DEFAULT_PROMPT))

    import torch

    from headrace.loading.adapters import has_tokenizer, locate
    from headrace.loading.building import GENERATES_TEXT
    from headrace.loading.entry import load_located
    from headrace.loading.from_gguf import tokenizer_in
    from headrace.loading.hub import Source
    from headrace.regions.compiling import compile_regions
    from headrace.streaming.install import Settings
    from headrace.streaming.statistics import stats

    get, trusted = options.get, "trust-remote-code" in options
    settings = Settings.of(
        get("budget"),
        get("host-budget"),
        get("dtype"),
        get("storage-dtype"),
        get("device"),
        get("io", "auto"),
        get("offload-dir"),
        exact="exact" in options,
    )
    source = Source(
        options["MODEL"], get("variant"), revision=get("revision"), trust_remote_code=trusted, with_tokenizer=True
    )
    source, path, adapter = locate(source, get("adapter"), get("gguf-file"))
    with _progress_bar() as settings.progress:
        model = load_located(path, source, settings, GENERATES_TEXT, adapter)
    home = adapter if adapter and has_tokenizer(adapter) else path
    tokenizer = _open_tokenizer(home, trusted) if home.is_dir() else tokenizer_in(home)

    if "compile" in options:
        model = compile_regions(model)
    prompt = _encode(tokenizer, text, options).to(settings.device)
    temperature = float(get("temperature", "0"))
    if "seed" in options:
        torch.manual_seed(int(options["seed"]))
    stream = _TokenStream(tokenizer, None if "json" in options else output)
    with torch.inference_mode():
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=_room_for(int(get("max-new-tokens", "64")), prompt.shape[1], model.config),
            num_beams=1,
            streamer=stream,
            **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
        )
    figures = stats(model)
    if "json" in options:
        result = {"text": stream.text(), "token_ids": stream.token_ids, "stats": dataclasses.asdict(figures)}
        print(json.dumps(result), file=output, flush=True)
    print(_summary(stream, figures), file=sys.stderr)


def main(words: list[str]) -> int:
    # There is nothing to clean up, so Ctrl-C may end the process at once, wherever it is.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.showwarning = lambda message, *_, **__: print(f"headrace: warning: {shown(str(message))}", file=sys.stderr)
    # Whatever other code prints goes to standard error, so that standard output is the result alone.
    output = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    try:
        _run(dict(word.split("=", 1) for word in words), output)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if os.environ.get("HEADRACE_TRACEBACK"):
            raise
        message = str(error)
        if not isinstance(error, HeadraceError):
            message = f"{type(error).__name__}: {error} (set HEADRACE_TRACEBACK=1 to see where)"
        print(f"headrace: {shown(message)}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
