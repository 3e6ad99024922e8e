"""`headrace run`."""

import dataclasses
import json
import os
import sys
from typing import Any, TextIO

from headrace.commands.entry import Arguments, as_text, main, say, warn_of_idle_options
from headrace.commands.terminal import shown

_DEFAULT_PROMPT = "Once upon a time"


def run(arguments: Arguments, output: TextIO) -> int:
    warn_of_idle_options(arguments)
    given = arguments.get("prompt", "Describe what you see." if "image" in arguments else _DEFAULT_PROMPT)
    text = as_text(sys.stdin.buffer.read() if given == "-" else os.fsencode(given), "The prompt")

    from headrace.commands.models import Chosen
    from headrace.commands.report import Report
    from headrace.commands.run_prompts import read_lines, run_lines
    from headrace.generating.entry import generate_for
    from headrace.generating.job import Listener
    from headrace.generating.requests import Result
    from headrace.streaming.statistics import stats

    lines = read_lines(arguments["prompts"]) if "prompts" in arguments else None
    chosen = Chosen(arguments, usual_length=64)
    model, report = chosen.model, Report(chosen.budget)

    def encode(prompt: Any) -> Any:
        is_turn = isinstance(prompt, str) and chosen.chat_template and "no-chat-template" not in arguments
        return chosen.encode([{"role": "user", "content": prompt}] if is_turn else prompt)

    def show_text(_: int, text: str) -> None:
        print(shown(text), end="", file=output, flush=True)

    def show_result(_: int, result: Result) -> None:
        if "json" not in arguments and result.token_ids:
            print(file=output, flush=True)
        if result.error:
            raise result.error
        if "json" in arguments:
            own = {"text": result.text, "token_ids": result.token_ids, "finish_reason": result.finish_reason}
            entry = own | report.figures() | {"stats": dataclasses.asdict(stats(model))}
            print(json.dumps(entry), file=output, flush=True)

    failed = 0
    if lines is None:
        listener = Listener(show_result, None if "json" in arguments else show_text, report.note_pass)
        generate_for(model, [encode(text)], chosen.options, listener)
    else:
        failed = run_lines(model, lines, encode, chosen.options, report, output)
    print(report.closing_line(stats(model)), file=sys.stderr)
    if failed:
        say(f"{failed} of {len(lines or ())} prompts failed. Their lines are named above.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(run))
