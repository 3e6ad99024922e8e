"""Tokens a second against the budget, cold. It draws the chart in docs/."""

from benchmarks import decoding
from benchmarks.decoding import checked
from benchmarks.harness import ROOT, disk_bandwidth, figure, in_new_process
from benchmarks.models import llama_folder

SHARES = (10, 25, 50, 75, 90)


def draw(path, series):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace"}):
        axes = Figure((7, 3.6), layout="constrained").subplots()
        for (label, speeds), style in zip(series.items(), ("C0o-", "C1s-", "k:"), strict=True):
            axes.plot(SHARES, speeds, style, label=label)
        axes.set(xlabel="Budget, in % of the weights", ylabel="Tokens a second", xticks=SHARES)
        axes.set(title="A 1.1B Llama in bf16, with a cold page cache", ylim=(0, 1.4 * max(series["headrace"])))
        axes.legend(loc="upper left")
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def run():
    folder = llama_folder()
    in_new_process(decoding.write_reference, folder)
    disk = disk_bandwidth(folder)
    series = {"headrace": [], "accelerate": [], "The disk's limit for what exceeds the budget": []}
    for share in SHARES:
        ours = in_new_process(decoding.time_headrace, folder, f"{share}%", "cold")
        theirs = decoding.best_accelerate_offload(folder, ours["budget"], ["cold"])["cold"][0]
        speeds = 1 / checked(ours, 1e-4), 1 / theirs, disk / decoding.bytes_beyond(folder, ours["budget"])
        for line, speed in zip(series.values(), speeds, strict=True):
            line.append(speed)
        figure(
            f"Tokens a second, {share}% budget", "{:.2f}; accelerate {:.2f}; the disk's limit {:.2f}".format(*speeds)
        )
    draw(ROOT / "docs" / "budgets.svg", series)
