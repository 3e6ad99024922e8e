"""Fine-tuning under a budget of 256 MB: LoRA on a 1.1B Llama, and all of GPT-2 small from the disk."""

import statistics
import time

from benchmarks.decoding import error_of, plain_model, tokens
from benchmarks.harness import (
    DATA,
    disk_bandwidth,
    disk_write_bandwidth,
    drop_from_page_cache,
    figure,
    import_now,
    in_new_process,
    memory_field,
    target,
)
from benchmarks.models import gpt2_folder, llama_folder

BUDGET, TOKENS = "256MB", 256
ADAM = {"lr": 1e-4, "eps": 1e-6, "weight_decay": 0.01}
# Of the change in the trained weights and of the losses, against plain PyTorch in the same dtype.
TOLERANCES = {"float32": (0.01, 1e-3), "bfloat16": (0.1, 5e-3)}


def lora_steps(folder, dtype):
    return lora_steps_against(plain_model(folder, dtype), folder)


def lora_steps_against(plain, folder):
    """The two models take their steps in turn."""
    import peft
    import torch

    import headrace

    ids, runs, starts = tokens(TOKENS), {}, {}
    for name, base in (("plain", plain), ("ours", headrace.load(folder, budget=BUDGET, dtype=plain.dtype))):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
        trained = [p for p in model.parameters() if p.requires_grad]
        starts[name] = torch.nn.utils.parameters_to_vector(trained).detach()
        runs[name] = (model, trained, torch.optim.AdamW(trained, **ADAM), [], [])
    for _ in range(4):
        for name, (model, _, optimizer, seconds, losses) in runs.items():
            start = time.perf_counter()
            evict = (lambda: drop_from_page_cache(folder)) if name == "ours" else lambda: None
            evict()
            loss = model(ids, labels=ids, use_cache=False).loss
            evict()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
            losses.append(loss.item())
    changes = [torch.nn.utils.parameters_to_vector(runs[name][1]).detach() - starts[name] for name in ("ours", "plain")]
    results = {name: {"seconds": statistics.median(run[3][1:]), "losses": run[4]} for name, run in runs.items()}
    return results | {"error": error_of(*changes)}


def full_steps(folder, way, steps):
    import torch
    import transformers

    import headrace

    import_now(transformers.GPT2LMHeadModel, transformers.LlamaForCausalLM, headrace.load, headrace.initialize)
    torch.optim.AdamW([torch.zeros(1)])
    imports = memory_field("VmRSS")
    if way == "ours":
        config = {"optimizer": {"type": "AdamW", "params": ADAM}, "gradient_clipping": 0}
        model = headrace.load(folder, budget=BUDGET)
        engine = headrace.initialize(model=model, config=config, budget=BUDGET, offload_dir=DATA)[0]
        backward, step = engine.backward, engine.step
    else:
        model = plain_model(folder)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
        backward, step = torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad())
    sample = [p for p in model.parameters() if p.dim() == 2][4]
    ids, seconds, losses, before = tokens(TOKENS), [], [], sample.detach().clone()
    for _ in range(steps):
        stats = headrace.stats(model) if way == "ours" else None
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        backward(loss)
        step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    result = {"seconds": statistics.median(seconds[1:]), "losses": losses, "peak": memory_field("VmHWM")}
    result |= {"bytes": result["peak"] - imports, "change": (sample.detach().clone() - before)[:8].tolist()}
    if stats:
        after = headrace.stats(model)
        result |= {"read": after.bytes_read - stats.bytes_read, "written": after.bytes_written - stats.bytes_written}
    return result


def check_tracking(ours, plain, error, dtype="float32"):
    of_weights, of_losses = TOLERANCES[dtype]
    if error > of_weights or any(
        abs(a / b - 1) > of_losses for a, b in zip(ours["losses"], plain["losses"], strict=True)
    ):
        raise RuntimeError(
            f"The losses are {ours['losses']} and {plain['losses']}, and the weights' change off by {error:.2g}."
        )
    figure(
        "  losses; error of the weights' change", f"{' '.join(f'{loss:.3f}' for loss in ours['losses'])}; {error:.1g}"
    )


def compare_full_steps(label, folder, steps):
    import torch

    plain, ours = (in_new_process(full_steps, folder, way, steps) for way in ("plain", "ours"))
    reads, writes = disk_bandwidth(folder), disk_write_bandwidth(DATA)
    traffic = ours["read"] / reads + ours["written"] / writes
    figure(label, f"{ours['seconds']:.2f} s; plain PyTorch {plain['seconds']:.2f} s; its traffic {traffic:.2f} s")
    figure("  read", f"{ours['read'] / 1e9:.2f} GB, and the disk gives {reads / 1e9:.2f} GB/s")
    figure("  written", f"{ours['written'] / 1e9:.2f} GB, and the disk takes {writes / 1e9:.2f} GB/s")
    figure("  memory over imports", f"{ours['bytes'] / 1e9:.2f} GB; plain PyTorch {plain['bytes'] / 1e9:.2f} GB")
    check_tracking(ours, plain, error_of(torch.tensor(ours["change"]), torch.tensor(plain["change"])))
    return ours, plain, traffic


def run():
    for dtype in TOLERANCES:
        lora = in_new_process(lora_steps, llama_folder(), dtype)
        ours, plain = lora["ours"], lora["plain"]
        figure(f"LoRA step, 1.1B, cold, {dtype}", f"{ours['seconds']:.2f} s; resident PyTorch {plain['seconds']:.2f} s")
        check_tracking(ours, plain, lora["error"], dtype)
        target("  time against PyTorch", ours["seconds"] / plain["seconds"], at_most=1.3)

    ours, plain, traffic = compare_full_steps("AdamW step, GPT-2 small", gpt2_folder(), 6)
    target("  memory, of PyTorch's", 100 * ours["bytes"] / plain["bytes"], at_most=40, unit="%")
    target(
        "  time against the larger of compute and traffic",
        ours["seconds"] / max(plain["seconds"], traffic),
        at_most=1.3,
    )
