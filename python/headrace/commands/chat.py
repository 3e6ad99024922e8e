"""`headrace chat`."""

import contextlib
import dataclasses
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import TextIO

from headrace.commands.chat_input import Messages
from headrace.commands.conversation import Conversation
from headrace.commands.entry import Arguments, as_text, explain, main, say, warn_of_idle_options
from headrace.commands.models import Chosen
from headrace.commands.report import Report
from headrace.commands.terminal import shown
from headrace.errors import ArgumentError, HeadraceError
from headrace.generating.entry import generate_for
from headrace.generating.job import Listener
from headrace.generating.requests import Result
from headrace.streaming.statistics import stats

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_HELP = {
    "/clear": "Begin again, with the same system prompt",
    "/system TEXT": "Set the system prompt. Without a text, go back to the model's own",
    "/save FILE": "Write the conversation as JSON",
    "/load FILE": "Go on with a conversation that was saved",
    "/speed": "Show how fast the last answer was, and the memory in use",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
}
_KEYS = 'Ctrl-C stops an answer. For several lines, paste them, press Alt-Enter, or put them between """ and """.'


@contextlib.contextmanager
def _until_ctrl_c() -> Iterator[None]:
    """The first ends the block. Others are ignored, so that they cannot break off its cleaning up."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def _file_named(text: str) -> str:
    """A terminal quotes the name of a file that is dropped on it."""
    if not text:
        raise ArgumentError("Name a file after the command, such as chat.json.")
    with contextlib.suppress(ValueError):
        if text[0] in "'\"" and len(words := shlex.split(text)) == 1:
            return words[0]
    return text


class Chat:
    def __init__(self, chosen: Chosen, output: TextIO) -> None:
        self._chosen, self._output, self._conversation = chosen, output, Conversation(chosen)
        self._speed = "There has been no answer yet."
        self.has_failed = self.is_over = False

    def take(self, message: str) -> None:
        command = _COMMAND.fullmatch(message.rstrip())
        if command:
            self._obey(command[1].lower(), command[2] or "")
        elif message.strip():
            self._answer(message)

    def _tell(self, text: str) -> None:
        print(shown(text), file=sys.stderr, flush=True)

    def _obey(self, command: str, rest: str) -> None:
        match command:
            case "/clear" | "/exit" | "/quit" | "/bye" if rest:
                raise ArgumentError(f"{command} takes nothing after it. Put a space before it to send it.")
            case "/clear":
                self._conversation.clear()
                self._tell("The conversation is cleared.")
            case "/system":
                self._chosen.system = rest or None
                self._tell("The system prompt is set." if rest else "The system prompt is the model's own.")
            case "/save":
                self._conversation.save(_file_named(rest))
                self._tell(f"Saved {len(self._conversation.turns)} messages.")
            case "/load":
                self._conversation.load(_file_named(rest))
                self._tell(f"Loaded {len(self._conversation.turns)} messages.")
            case "/speed":
                self._tell(self._speed)
            case "/help" | "/?":
                self._tell("\n".join([*(f"{name:<14}{text}" for name, text in _HELP.items()), _KEYS]))
            case "/exit" | "/quit" | "/bye":
                self.is_over = True
            case _:
                raise ArgumentError(f"There is no command {command}. See /help, or put a space before it to send it.")

    def _answer(self, question: str) -> None:
        """What has been shown of an answer stays in the conversation, even if it is stopped or fails."""
        chosen, prompt, limit = self._chosen, self._conversation.prompt_for(question), self._conversation.context_tokens
        room = chosen.room_after(len(prompt.ids), limit)
        options = dataclasses.replace(chosen.options, max_new_tokens=min(chosen.options.max_new_tokens, room))
        pieces, results, report = list[str](), dict[int, Result](), Report(chosen.budget)

        def show(_: int, text: str) -> None:
            pieces.append(text)
            print(shown(text), end="", file=self._output, flush=True)

        try:
            generate_for(chosen.model, [prompt], options, Listener(results.__setitem__, show, report.note_pass))
        finally:
            if pieces or (results and not results[0].error):
                self._conversation.add(question, "".join(pieces))
            self._speed = report.closing_line(stats(chosen.model))
            print(file=self._output, flush=True)
        if results[0].error:
            raise results[0].error
        if results[0].finish_reason == "length" and options.max_new_tokens == room:
            say("The answer has reached a limit of the model's context. Ask it to go on.")


def chat(arguments: Arguments, output: TextIO) -> int:
    warn_of_idle_options(arguments)
    first = as_text(os.fsencode(arguments["prompt"]), "The prompt") if "prompt" in arguments else None
    chosen = Chosen(arguments)
    if not chosen.chat_template:
        raise ArgumentError(
            "This model has no chat template, so it continues texts and cannot chat. Use 'headrace run', or a model "
            "with Instruct or Chat in its name."
        )
    talk, messages, is_typed = Chat(chosen, output), Messages(name.split()[0] for name in _HELP), sys.stdin.isatty()
    if is_typed:
        print("Type a message, or /help. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    while not talk.is_over:
        try:
            with _until_ctrl_c():
                message, first = first or messages.read(), None
                talk.take(message)
        except EOFError:
            break
        except Exception as error:  # The conversation can still be saved.
            if isinstance(error, OSError) and not isinstance(error, HeadraceError):  # The input or the output is gone.
                raise
            if os.environ.get("HEADRACE_TRACEBACK"):
                traceback.print_exc()
            say(explain(error))
            talk.has_failed = True
    return 1 if talk.has_failed and not is_typed else 0


if __name__ == "__main__":
    sys.exit(main(chat))
