"""A 1.1B Llama with all its weights in memory, against plain PyTorch in the same compute dtype."""

import statistics
import time

from benchmarks.decoding import TIMED_STEPS, TOLERANCES, UNTIMED_STEPS, checked, error_of, plain_model, tokens
from benchmarks.harness import figure, in_new_process, target
from benchmarks.models import llama_folder

ROWS = (1, 2, 4, 8, 12, 16, 24, 32, 64)
CONTEXTS = (128, 2000)


def in_turns(models, call, count):
    """Each model's median seconds, and its last logits' error against those of plain PyTorch in float32."""
    seconds, outputs = {name: [] for name in models}, {}
    for turn in range(count):
        for name, model in models.items():
            start = time.perf_counter()
            outputs[name] = call(name, model, turn)
            seconds[name].append(time.perf_counter() - start)
    errors = {name: error_of(output.logits, outputs["plain float32"].logits) for name, output in outputs.items()}
    skipped = UNTIMED_STEPS if count > TIMED_STEPS else 1
    results = {name: {"seconds": statistics.median(seconds[name][skipped:]), "error": errors[name]} for name in models}
    return {name: checked(result, TOLERANCES[name.split()[1]]) for name, result in results.items()}, outputs


def measure(folder):
    import torch

    import headrace

    torch.set_grad_enabled(False)
    models, results = {}, {}
    for dtype in TOLERANCES:
        models |= {f"plain {dtype}": plain_model(folder, dtype), f"ours {dtype}": headrace.load(folder, dtype=dtype)}

    def prompt(count, repeats):
        return in_turns(models, lambda _, model, turn: model(tokens(count), logits_to_keep=1), 1 + repeats)

    def next_token(outputs):
        text = tokens(UNTIMED_STEPS + TIMED_STEPS)

        def step(name, model, turn):
            return model(text[:, turn : turn + 1], past_key_values=outputs[name].past_key_values)

        return in_turns(models, step, text.shape[1])[0]

    for count in CONTEXTS:
        results[f"{count}-token prompt"], outputs = prompt(count, 3 if count < 1000 else 1)
        results[f"Next token after {count}"] = next_token(outputs)
    return results, [prompt(count, 3)[0] for count in ROWS]


def run():
    results, by_rows = in_new_process(measure, llama_folder())
    for label, seconds in results.items():
        for dtype in TOLERANCES:
            ours, plain = seconds[f"ours {dtype}"], seconds[f"plain {dtype}"]
            figure(f"{label}, {dtype}", f"{ours * 1e3:.0f} ms; PyTorch {plain * 1e3:.0f} ms")
            target("  time against PyTorch", ours / plain, at_most=1)
    for dtype in TOLERANCES:
        ratios = [seconds[f"ours {dtype}"] / seconds[f"plain {dtype}"] for seconds in by_rows]
        listed = " ".join(f"{count}: {ratio:.2f}" for count, ratio in zip(ROWS, ratios, strict=True))
        figure(f"Time against PyTorch by the number of tokens, {dtype}", listed)
        target("  the worst", max(ratios), at_most=1.15)
