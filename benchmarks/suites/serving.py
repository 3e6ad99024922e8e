"""`headrace serve` and `headrace plan`, cold, as their users call them.

Its parts are `clients`, `history` and `plan`.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.generating import NEW_TOKENS, time_answers, tokenizer_beside
from benchmarks.harness import ROOT, chosen_parts, disk_bandwidth, drop_from_page_cache, figure, in_new_process, target
from benchmarks.llama_cpp_files import MODEL, q4_k_m_file
from benchmarks.models import published
from benchmarks.prompts import KINDS, SIXTEEN, chat

PROGRAM = Path(sys.executable).with_name("headrace")
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Prompts are limited by arithmetic and gain little from sharing a pass, so the length of the answers matters.
LENGTHS = (48, NEW_TOKENS)
HISTORY_TOKENS = 1000


@contextlib.contextmanager
def served():
    """Gives a function that streams a chat's answer, and returns its text, its usage and its first token's time."""
    import openai

    folder = published(MODEL)
    command = [PROGRAM, "serve", folder, "--budget", "1.2GB", "--io", "direct", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="none", max_retries=0)

        def ask(messages, count):
            start, first, text = time.perf_counter(), None, ""
            options = {"max_tokens": count, "stream": True, "stream_options": {"include_usage": True}}
            for chunk in client.chat.completions.create(model=folder.name, messages=messages, **options):
                first = first or time.perf_counter() - start
                text += "".join(choice.delta.content or "" for choice in chunk.choices)
            return text, chunk.usage, first

        try:
            yield ask
        finally:
            server.terminate()


def report_clients_at(length):
    """Each rate runs from sending the first request to the last token, so the prompts count."""

    def timed(clients, texts):
        with served() as ask, ThreadPoolExecutor(clients) as pool:
            start = time.perf_counter()
            answers = list(pool.map(lambda text: ask(chat(text), length), texts))
            rate = sum(usage.completion_tokens for _, usage, _ in answers) / (time.perf_counter() - start)
        return rate, [text for text, *_ in answers]

    (alone, expected), (together, texts) = timed(1, SIXTEEN[:8]), timed(8, SIXTEEN[:8])
    if texts != expected:
        raise RuntimeError("Clients that came together got other answers than they got alone.")
    figure(f"SmolLM2-1.7B in 1.2 GB, 8 answers of {length} tokens, one client", f"{alone:.2f} tokens/s")
    figure("From 8 clients at once", f"{together:.2f} tokens/s")
    target("  against one client", together / alone, at_least=5)


def report_clients():
    for length in LENGTHS:
        report_clients_at(length)
    figure("Disk bandwidth", f"{disk_bandwidth(published(MODEL)) / 1e9:.2f} GB/s")


def report_history():
    """The two kinds of turn alternate, so the history's cache must outlast another conversation."""
    tokenizer, fresh, following = tokenizer_beside(published(MODEL)), [], []
    words = tokenizer((ROOT / "LICENSE").read_text())["input_ids"][:HISTORY_TOKENS]
    with served() as ask:
        history = chat(tokenizer.decode(words) + "\n\nWhat is this?")
        history.append({"role": "assistant", "content": ask(history, 8)[0]})
        for text in SIXTEEN[:5]:
            fresh.append(ask(chat(text), 1)[2])
            _, usage, seconds = ask(history + chat(text), 1)
            following.append(seconds)
    figure("First token of a question with no history", f"{statistics.median(fresh):.2f} s")
    figure(
        f"After {usage.prompt_tokens_details.cached_tokens:,} tokens of history",
        f"{statistics.median(following):.2f} s",
    )
    target("  against no history", statistics.median(following) / statistics.median(fresh), at_most=1.5)


def expected_and_measured(path, budget, io):
    """`plan` and decoding take three turns each, since a shared machine's speed drifts within seconds. The page
    cache starts empty, because how fast it is read depends on the program that filled it."""
    import headrace

    drop_from_page_cache(path if Path(path).is_dir() else Path(path).parent)
    model, runs = headrace.load(path, budget=budget, io=io), []
    time_answers(model, [KINDS["code"]], 4, draft=None)
    for text in SIXTEEN[3:6]:
        command, start = [PROGRAM, "plan", path, "--budget", budget, "--io", io, "--json"], time.perf_counter()
        plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        seconds = time.perf_counter() - start
        runs.append((plan["tokens_per_second"], time_answers(model, [text], 16, draft=None)["rate"], seconds))
    return [*map(statistics.median, zip(*runs, strict=True)), plan["limited_by"]]


def report_plan():
    """The last of each model's budgets holds all of it. With io="auto" this machine's page cache serves the reads."""
    models = {
        "SmolLM2-1.7B in bf16": (published(MODEL), ["512MB", "2GB", "4GB"]),
        "Its Q4_K_M file": (q4_k_m_file(), ["256MB", "700MB", "1.5GB"]),
        "granite, a mixture": (published(MIXTURE), ["512MB", "1.5GB", "3.2GB"]),
    }
    for label, (path, budgets) in models.items():
        for budget, io in [*((each, "direct") for each in budgets), (budgets[0], "auto")]:
            expected, measured, seconds, limit = in_new_process(expected_and_measured, path, budget, io)
            detail = f"{expected:.2f} tokens/s expected, {measured:.2f} measured ({limit}; plan took {seconds:.1f} s)"
            figure(f"{label}, {budget}, io={io}", detail)
            target("  error of the estimate", 100 * abs(expected / measured - 1), at_most=30, unit="%")


def run(*parts):
    reports = {"clients": report_clients, "history": report_history, "plan": report_plan}
    for report in chosen_parts(parts, reports):
        report()
