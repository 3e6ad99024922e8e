"""The Python half of `headrace run`. The native program has checked the arguments, and passes them as name=value."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from headrace._terminal import shown
from headrace.errors import ArgumentError, HeadraceError

_DEFAULT_PROMPT = "Once upon a time"


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    with tqdm(desc="Loading", unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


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


def _load(options: dict[str, str]) -> Any:
    from headrace.loading.adapters import locate
    from headrace.loading.building import GENERATES_TEXT
    from headrace.loading.hub import Source
    from headrace.loading.opening import load_located
    from headrace.loading.options import Request
    from headrace.streaming.install import Settings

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
        return load_located(path, source, settings, Request(GENERATES_TEXT), adapter, "compile" in options)


def _run(options: dict[str, str], output: TextIO) -> int:
    text = _read_prompt(options.get("prompt", _DEFAULT_PROMPT))

    from headrace._run_prompts import read_lines, run_lines
    from headrace._run_report import Report
    from headrace.generating.entry import Options, generate_for
    from headrace.generating.generator import store_of
    from headrace.generating.job import Listener
    from headrace.generating.requests import Result
    from headrace.loading.tokenizers import tokenizer_of
    from headrace.streaming.statistics import stats

    lines = read_lines(options["prompts"]) if "prompts" in options else None
    model = _load(options)
    tokenizer, store = tokenizer_of(model), store_of(model)
    assert store is not None
    report, draft = Report(store.budget), options.get("draft", "auto")
    chosen = Options(
        tokenizer,
        int(options.get("max-new-tokens", "64")),
        None if draft.lower() in ("none", "") else draft,
        float(options.get("temperature", "0")),
        top_p=None,
        top_k=None,
        stop=(),
        seed=int(options["seed"]) if "seed" in options else None,
    )

    def as_prompt(text: str) -> Any:
        is_chat = tokenizer.chat_template and "no-chat-template" not in options
        return [{"role": "user", "content": text}] if is_chat else text

    def show_text(_: int, text: str) -> None:
        print(shown(text), end="", file=output, flush=True)

    def show_result(_: int, result: Result) -> None:
        if "json" not in options and result.token_ids:
            print(file=output, flush=True)
        if result.error:
            raise result.error
        if "json" in options:
            own = {"text": result.text, "token_ids": result.token_ids, "finish_reason": result.finish_reason}
            entry = own | report.figures() | {"stats": dataclasses.asdict(stats(model))}
            print(json.dumps(entry), file=output, flush=True)

    failed = 0
    if lines is None:
        listener = Listener(show_result, None if "json" in options else show_text, report.note_pass)
        generate_for(model, [as_prompt(text)], chosen, listener)
    else:
        failed = run_lines(model, lines, as_prompt, chosen, report, output)
    print(report.closing_line(stats(model)), file=sys.stderr)
    if failed:
        print(f"headrace: {failed} of {len(lines or ())} prompts failed. Their lines are named above.", file=sys.stderr)
    return 1 if failed else 0


def main(words: list[str]) -> int:
    # There is nothing to clean up, so Ctrl-C may end the process at once, wherever it is.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.showwarning = lambda message, *_, **__: print(f"headrace: warning: {shown(str(message))}", file=sys.stderr)
    # Whatever other code prints goes to standard error, so that standard output is the result alone.
    output = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    try:
        return _run(dict(word.split("=", 1) for word in words), output)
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


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
