"""Tokens a second against the budget, cold, for SmolLM2-1.7B-Instruct. It draws the chart in docs/."""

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


def answer_all(path, budget, draft):
    model = cold_model(path, budget)
    return {kind: time_answers(model, [text], draft=draft) for kind, text in KINDS.items()}


def measure(path, budgets, draft, peer, time_peer, tolerance):
    """The model's table of embeddings is its output layer too, so a pass needs all of its file."""
    folder = path if path.is_dir() else path.parent
    file_bytes = max(each.stat().st_size for each in folder.iterdir())
    series, answers, their_answers = {}, [], []
    for budget in (megabytes * 10**6 for megabytes in budgets):
        runs = in_new_process(answer_all, path, budget, draft)
        theirs = time_peer(budget)
        answers += answers_in(runs)
        their_answers += answers_in(theirs)
        rates = {
            "headrace": overall(runs),
            peer: overall(theirs),
            LIMIT: disk_bandwidth(folder) / (file_bytes - budget),
        }
        for label, rate in rates.items():
            series.setdefault(label, []).append(rate)
            figure(f"{budget // 10**6} MB: {label}", f"{rate:.2f} tokens/s")
    in_new_process(check_answers, path, answers, tolerance)
    in_new_process(check_answers, path, their_answers, PEERS_ROUNDING)
    return budgets, series


def run():
    folder, path = published(MODEL), q4_k_m_file()

    def accelerate(budget):
        """In the faster dtype, which depends on whether the processor has bf16 instructions."""
        draft, settings = published(DRAFT), ASSISTANT_SETTINGS["bolder"]
        runs = (
            in_new_process(accelerate_with_draft, folder, draft, budget, dtype, KINDS, settings)
            for dtype in ("bfloat16", "float32")
        )
        return max(runs, key=overall)

    def llama_cpp(budget):
        return {kind: in_new_process(llama_cpp_with_drafts, path, budget, text) for kind, text in KINDS.items()}

    panels = {
        "bf16 (3.4 GB), each with the 135M as its draft": measure(
            folder, WIDE_BUDGETS_MB, published(DRAFT), "accelerate", accelerate, 1e-3
        ),
        "Q4_K_M (1.06 GB), each with look-up drafts": measure(
            path, NARROW_BUDGETS_MB, "auto", "llama.cpp", llama_cpp, OUR_ROUNDING
        ),
    }
    draw(ROOT / "docs" / "budgets.svg", panels)
