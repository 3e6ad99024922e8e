"""Reading a chat's messages, from a terminal or from any other input."""

import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterable

from headrace.commands.entry import as_text, say

_FENCE = '"""'


def _plain_line(label: str) -> str:
    if sys.stdin.isatty():
        print(label, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return as_text(line, "That line").rstrip("\r\n")


def _editor(commands: Iterable[str]) -> Callable[[str], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    completer = WordCompleter(list(commands), sentence=True)
    editor: PromptSession[str] = PromptSession(key_bindings=keys, completer=completer, complete_while_typing=False)
    return editor.prompt


class Messages:
    def __init__(self, commands: Iterable[str]) -> None:
        self._read_line: Callable[[str], str] = _plain_line
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            return
        if importlib.util.find_spec("prompt_toolkit") is None:
            say("For line editing, history and pasting, run 'pip install prompt_toolkit'.")
        else:
            self._read_line = _editor(commands)

    def read(self) -> str:
        """A line, what was pasted, or the lines between two of three quotes. Raises EOFError after the last."""
        text = self._read_line(">>> ")
        if not text.startswith(_FENCE):
            return text
        lines = [text.removeprefix(_FENCE)]
        try:
            while not lines[-1].rstrip().endswith(_FENCE):
                lines.append(self._read_line("... "))
        except EOFError:
            lines.append(_FENCE)
        lines[-1] = lines[-1].rstrip().removesuffix(_FENCE)
        return "\n".join(itertools.dropwhile(lambda line: not line, lines)).rstrip("\n")
