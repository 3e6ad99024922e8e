"""Tokens a second against the budget, cold, for SmolLM2-1.7B-Instruct. It draws the chart in docs/."""

import functools
import statistics

from benchmarks.generating import accelerate_with_draft, check_answers, cold_model, llama_cpp_with_drafts, time_answers
from benchmarks.harness import ROOT, disk_bandwidth, figure, in_new_process
from benchmarks.llama_cpp_files import MODEL, q4_k_m_file
from benchmarks.models import published
from benchmarks.prompts import KINDS
from benchmarks.suites.generating import ASSISTANT_SETTINGS, DRAFT, OUR_ROUNDING, PEERS_ROUNDING, answers_in, overall

WIDE_BUDGETS_MB, NARROW_BUDGETS_MB = (600, 1200, 1800), (200, 400, 600)
LIMIT = "The disk's limit at one pass a token"
STYLES = {
    "headrace": "C0o-",
    "accelerate": "C1s-",
    "llama.cpp": "C2s-",
    LIMIT: "k:",
}


def draw(path, panels):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace"}):
        chart, lines = Figure((8, 3.9), layout="constrained"), {}
        for axes, (title, (budgets, series)) in zip(chart.subplots(1, 2), panels.items(), strict=True):
            lines |= {label: axes.plot(budgets, rates, STYLES[label])[0] for label, rates in series.items()}
            axes.set(title=title, xlabel="Budget, in MB", ylabel="Tokens a second", xticks=budgets, ylim=(0, None))
        chart.suptitle("SmolLM2-1.7B-Instruct on two cores, with a cold page cache")
        chart.legend([lines[label] for label in STYLES], STYLES, loc="outside lower center", ncols=4, frameon=False)
        chart.savefig(path, metadata={"Date": None, "Creator": None})


def answer(path, budget, draft, text):
    return time_answers(cold_model(path, budget), [text], draft=draft)


def measure(path, budgets, draft, peer, time_peer, tolerance):
    """The budgets and the two sides take turns at each prompt, since a machine's speed drifts over the suite's run.
    The model's table of embeddings is its output layer too, so a pass needs all of its file."""
    folder = path if path.is_dir() else path.parent
    file_bytes = max(each.stat().st_size for each in folder.iterdir())
    ours, theirs = ({megabytes * 10**6: {} for megabytes in budgets} for _ in range(2))
    bandwidths = []
    for kind, text in KINDS.items():
        bandwidths.append(disk_bandwidth(folder))
        for budget in ours:
            ours[budget][kind] = in_new_process(answer, path, budget, draft, text)
            theirs[budget][kind] = time_peer(budget, text)
    for side, most in ((ours, tolerance), (theirs, PEERS_ROUNDING)):
        in_new_process(check_answers, path, [each for runs in side.values() for each in answers_in(runs)], most)
    bandwidth = statistics.median(bandwidths)
    series = {
        "headrace": list(map(overall, ours.values())),
        peer: list(map(overall, theirs.values())),
        LIMIT: [bandwidth / (file_bytes - budget) for budget in ours],
    }
    figure("Disk bandwidth", f"{bandwidth / 1e9:.2f} GB/s")
    for label, rates in series.items():
        for megabytes, rate in zip(budgets, rates, strict=True):
            figure(f"{megabytes} MB: {label}", f"{rate:.2f} tokens/s")
    return budgets, series


def run():
    folder, path = published(MODEL), q4_k_m_file()

    def accelerate_in(dtype, budget, text, *count):
        draft, settings = published(DRAFT), ASSISTANT_SETTINGS["bolder"]
        return in_new_process(accelerate_with_draft, folder, draft, budget, dtype, settings, text, *count)

    @functools.cache
    def faster_dtype(budget):
        """It depends on the processor. Prose decides, since it takes the most passes."""
        rates = {each: accelerate_in(each, budget, KINDS["prose"], 16)["rate"] for each in ("bfloat16", "float32")}
        listed = ", ".join(f"{dtype} {rate:.2f} tokens/s" for dtype, rate in rates.items())
        figure(f"{budget // 10**6} MB: accelerate on a short answer", listed)
        return max(rates, key=rates.get)

    def accelerate(budget, text):
        return accelerate_in(faster_dtype(budget), budget, text)

    def llama_cpp(budget, text):
        return in_new_process(llama_cpp_with_drafts, path, budget, text)

    panels = {
        "bf16 (3.4 GB), each with the 135M as its draft": measure(
            folder, WIDE_BUDGETS_MB, published(DRAFT), "accelerate", accelerate, 1e-3
        ),
        "Q4_K_M (1.06 GB), each with look-up drafts": measure(
            path, NARROW_BUDGETS_MB, "auto", "llama.cpp", llama_cpp, OUR_ROUNDING
        ),
    }
    draw(ROOT / "docs" / "budgets.svg", panels)
