"""A step of a generated model on an accelerator with its optimizer on the host, with pinned memory and without."""

import statistics
import time

from benchmarks.harness import figure
from benchmarks.on_accelerator import IS_REHEARSAL, accelerator

WIDTH, BLOCKS, TOKENS = (64, 2, 16) if IS_REHEARSAL else (2048, 8, 8192)
UNTIMED_STEPS, TIMED_STEPS = 2, 4
ADAM = {"lr": 1e-4, "weight_decay": 0.01}


def generated(device):
    """The model, which is the same each time, and its input."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    with device:
        blocks = [
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(BLOCKS)
        ]
        return nn.Sequential(*blocks), torch.randn(TOKENS, WIDTH)


def measure(call, backward, step, x):
    """The median seconds of the two passes and of the update, and every step's loss."""
    import torch

    def now():
        torch.accelerator.synchronize()
        return time.perf_counter()

    passes, updates, losses = [], [], []
    for _ in range(UNTIMED_STEPS + TIMED_STEPS):
        start = now()
        loss = (call(x) - x).square().mean()
        backward(loss)
        middle = now()
        step()
        passes.append(middle - start)
        updates.append(now() - middle)
        losses.append(loss.item())
    return statistics.median(passes[UNTIMED_STEPS:]), statistics.median(updates[UNTIMED_STEPS:]), losses


def plain(device):
    import torch

    model, x = generated(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAM)
    figure("Model", f"{sum(p.numel() for p in model.parameters()) / 1e6:.0f}M parameters in float32, {TOKENS} tokens")
    return measure(model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad()), x)


def offloaded(device, pins):
    import headrace

    model, x = generated(device)
    config = {
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": pins}},
    }
    engine = headrace.initialize(model=model, config=config)[0]
    return measure(engine, engine.backward, engine.step, x)


def run():
    import torch

    if (kind := accelerator()) is None:
        return
    device = torch.device(kind.type, 0)
    results = {"Plain PyTorch, all on the device": plain(device)}
    results |= {f"offload_optimizer, pin_memory {pins}": offloaded(device, pins) for pins in (False, True)}
    torch.distributed.destroy_process_group()
    (*_, expected), pageable, pinned = results.values()
    for label, (passes, update, losses) in results.items():
        if not all(abs(loss / theirs - 1) < 1e-3 for loss, theirs in zip(losses, expected, strict=True)):
            raise RuntimeError(f"{label}: the losses are {losses}, but plain PyTorch's are {expected}.")
        figure(label, f"{(passes + update) * 1e3:.0f} ms a step: passes {passes * 1e3:.0f}, update {update * 1e3:.0f}")
    figure("  speed with pinned memory", f"{sum(pageable[:2]) / sum(pinned[:2]):.2f}x")
    figure("  loss", f"{expected[0]:.4f} to {expected[-1]:.4f}")
