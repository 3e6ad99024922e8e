"""`headrace run --prompts`: a file of prompts in, and a line of JSON out for each."""

import json
import sys
from collections.abc import Callable
from typing import Any, TextIO

from tqdm import tqdm

from headrace._native import engine, path_argument
from headrace.commands.report import Report
from headrace.commands.terminal import shown
from headrace.errors import ArgumentError, HeadraceError
from headrace.generating.entry import Options, generate_for
from headrace.generating.job import Listener
from headrace.generating.requests import Encoded, Result


def read_lines(name: str) -> list[engine.PromptLine]:
    try:
        contents = sys.stdin.buffer.read() if name == "-" else path_argument(name).read_bytes()
    except OSError as error:
        raise ArgumentError(f"{engine.printable(name)} cannot be read: {error.strerror}. Check the path.") from None
    return engine.parse_prompt_file(contents, name)


def run_lines(
    model: Any,
    lines: list[engine.PromptLine],
    encode: Callable[[Any], Encoded],
    options: Options,
    report: Report,
    output: TextIO,
) -> int:
    """Returns the number of lines that failed."""
    failures = 0

    def write(index: int, result: Result) -> None:
        nonlocal failures
        line = lines[index]
        entry: dict[str, Any] = {"index": index, "line": line.number}
        if line.object_with_id:
            entry["id"] = json.loads(line.object_with_id)["id"]
        entry |= {"text": result.text, "token_ids": result.token_ids, "finish_reason": result.finish_reason}
        if result.error:
            failures += 1
            entry["error"] = str(result.error)
            bar.write(f"headrace: line {line.number}: {shown(str(result.error))}", file=sys.stderr)
        # One write, so that a job that is killed leaves no half of a line.
        with bar.external_write_mode(file=sys.stderr):
            output.write(json.dumps(entry) + "\n")
            output.flush()
        bar.update()

    def on_pass(tokens: int) -> None:
        report.note_pass(tokens)
        bar.set_postfix_str(f"{report.tokens} tokens")

    with tqdm(total=len(lines), desc="Generating", unit="prompt", leave=False, disable=None) as bar:
        prompts = {}
        for index, line in enumerate(lines):
            try:
                if line.problem:
                    raise ArgumentError(line.problem)
                prompts[index] = encode(json.loads(line.prompt))
            except HeadraceError as error:
                write(index, Result("", [], "error", error))
        good = list(prompts)
        listener = Listener(lambda number, result: write(good[number], result), None, on_pass)
        generate_for(model, list(prompts.values()), options, listener)
    return failures
