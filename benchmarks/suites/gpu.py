"""A 1.1B Llama in bf16 with half of it on an accelerator, against accelerate's CPU offload and a resident model."""

import statistics
import time

from benchmarks.decoding import error_of, tokens
from benchmarks.harness import figure, in_new_process, target
from benchmarks.models import llama_folder

PROMPT = (4, 2048)


def timed(action, repeats):
    """The median after two untimed calls, and the last result."""
    import torch

    seconds = []
    for _ in range(repeats + 2):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        result = action()
        torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:]), result


def bus_bandwidth():
    import torch

    host = torch.ones(1 << 30, dtype=torch.uint8).pin_memory()
    there = torch.empty_like(host, device=torch.accelerator.current_accelerator())
    return host.nbytes / timed(lambda: there.copy_(host, non_blocking=True), 5)[0]


def measure(folder, way):
    import torch
    from transformers import AutoModelForCausalLM

    import headrace

    device = torch.accelerator.current_accelerator()
    budget = headrace.stats(headrace.load(folder, budget="50%", device="cpu", io="direct")).budget_bytes
    if way == "ours":
        model = headrace.load(folder, budget=budget)
    else:
        limits = (
            {"device_map": "auto", "max_memory": {0: budget, "cpu": "64GB"}}
            if way == "accelerate"
            else {"device_map": 0}
        )
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **limits)
    prompt, token = tokens(PROMPT[1]).repeat(PROMPT[0], 1).to(device), tokens(1).to(device)
    with torch.no_grad():
        long_seconds, _ = timed(lambda: model(prompt, use_cache=False, logits_to_keep=1), 5)
        cache = model(tokens(8).to(device)).past_key_values
        seconds, output = timed(lambda: model(token, past_key_values=cache), 15)
        before = headrace.stats(model).bytes_copied if way == "ours" else 0
        model(token)
    copied = headrace.stats(model).bytes_copied - before if way == "ours" else 0
    return {"token": seconds, "prompt": long_seconds, "copied": copied, "logits": output.logits[0, -1].float().tolist()}


def run():
    import torch

    if not torch.accelerator.is_available():
        print("SKIPPED: this machine has no accelerator.")
        return
    ours, theirs, resident = (
        in_new_process(measure, llama_folder(), way) for way in ("ours", "accelerate", "resident")
    )
    if not (error := error_of(torch.tensor(ours["logits"]), torch.tensor(resident["logits"]))) < 0.05:
        raise RuntimeError(f"The timed logits are off by {error:.2g}.")
    bus = in_new_process(bus_bandwidth)
    figure("Host-to-device bandwidth", f"{bus / 1e9:.1f} GB/s")
    figure("Next token, 50% budget", f"{ours['token'] * 1e3:.1f} ms; accelerate {theirs['token'] * 1e3:.1f} ms")
    target("  speed against accelerate", theirs["token"] / ours["token"], at_least=2)
    target("  of the bus's limit", 100 * ours["copied"] / ours["token"] / bus, at_least=85, unit="%")
    figure(
        f"{PROMPT[0]} prompts of {PROMPT[1]} tokens",
        f"{ours['prompt'] * 1e3:.0f} ms; resident {resident['prompt'] * 1e3:.0f} ms",
    )
    target("  time against resident", ours["prompt"] / resident["prompt"], at_most=1.1)
