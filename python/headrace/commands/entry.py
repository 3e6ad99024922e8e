"""How a command begins and ends. The native program has checked the arguments, and passes each as name=value."""

import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import TextIO

from headrace.commands.terminal import shown
from headrace.errors import ArgumentError, HeadraceError


class Arguments(dict[str, str]):
    """The last value of each option that was given, by its name without the dashes."""

    def __init__(self, words: list[str]) -> None:
        self._pairs = [word.split("=", 1) for word in words]
        super().__init__((name, value) for name, value in self._pairs)

    def all(self, name: str) -> list[str]:
        return [value for each, value in self._pairs if each == name]

    def integer(self, name: str) -> int | None:
        return int(self[name]) if name in self else None

    def number(self, name: str) -> float | None:
        return float(self[name]) if name in self else None


def as_text(data: bytes, label: str) -> str:
    remedy = "Convert it, for example with 'iconv -f UTF-16 -t UTF-8'."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{label} is not UTF-8 text: {error.reason} at offset {error.start}. {remedy}") from None
    # UTF-16 without a byte order mark can decode as UTF-8, with a NUL beside each letter.
    if "\0" in text:
        raise ArgumentError(f"{label} is not UTF-8 text: it holds NUL bytes. {remedy}")
    return text


def warn_of_idle_options(arguments: Arguments) -> None:
    if not arguments.number("temperature") and (idle := sorted(arguments.keys() & {"top-p", "top-k"})):
        say(f"warning: --{idle[0]} has no effect without a --temperature.")


def say(message: object) -> None:
    print(f"headrace: {shown(str(message))}", file=sys.stderr, flush=True)


def explain(error: Exception) -> str:
    if isinstance(error, HeadraceError):
        return str(error)
    return f"{type(error).__name__}: {error} (set HEADRACE_TRACEBACK=1 to see where)"


def main(command: Callable[[Arguments, TextIO], int]) -> int:
    """`command` gets standard output, and returns the status."""
    # There is nothing to clean up, so Ctrl-C may end the process at once, wherever it is.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    # Whatever other code prints goes to standard error, so that standard output is the result alone.
    output = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    try:
        return command(Arguments(sys.argv[1:]), output)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if os.environ.get("HEADRACE_TRACEBACK"):
            raise
        say(explain(error))
        return 2 if isinstance(error, ArgumentError) else 1
