"""The fuller checks of an accelerator. Each streams a small model to it, and compares the results with the host's."""

import copy
import time
from collections.abc import Callable

import torch
from torch import nn

import headrace
from headrace.errors import HeadraceError
from headrace.streaming.first_use import check_first_use

_WIDTH, _DEPTH = 256, 4


def _layers() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH)) for _ in range(_DEPTH)))


def _compare(what: str, values: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((values.detach().cpu().float() - expected.detach()).norm() / expected.detach().norm())
    if not error <= tolerance:
        raise HeadraceError(
            f"{what} differ from the host's by {error:.2g} of their size. At most {tolerance} is right."
        )


def _products(device: torch.device, dtype: str, storage: str | None, budget: str, tolerance: float) -> None:
    plain, x = _layers(), torch.randn(8, _WIDTH)
    model = headrace.stream(copy.deepcopy(plain), budget=budget, dtype=dtype, storage_dtype=storage, device=device)
    with torch.no_grad():
        # Nothing waits between the passes, so the copies run as far ahead of the products as they may.
        there = x.to(device, next(model.parameters()).dtype)
        for result in [model(there) for _ in range(3)]:
            _compare("The products", result, plain(x), tolerance)


def _gradients(device: torch.device, dtype: torch.dtype, tolerance: float) -> None:
    plain, x, weights = _layers(), torch.randn(8, _WIDTH), torch.randn(8, _WIDTH)
    model = headrace.stream(copy.deepcopy(plain), budget="50%", dtype=dtype, device=device)
    (plain(x) * weights).sum().backward()
    (model(x.to(device, dtype)) * weights.to(device)).sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert ours.grad is not None
        assert theirs.grad is not None
        _compare("The gradients", ours.grad, theirs.grad, tolerance)


def _lookups(device: torch.device) -> None:
    plain, ids = nn.Embedding(1024, _WIDTH), torch.randint(1024, (4, 128))
    for budget in ("25%", "200%"):
        model = headrace.stream(copy.deepcopy(plain), budget=budget, device=device)
        _compare("The rows that were looked up", model(ids.to(device)), plain(ids), 0)


def _allocator(device: torch.device) -> None:
    budget, x = 512 << 10, torch.randn(1, _WIDTH).to(device)
    with torch.no_grad():
        _layers().to(device)(x)  # The BLAS takes its workspace.
        before = torch.accelerator.memory_allocated(device)
        torch.accelerator.reset_peak_memory_stats(device)
        headrace.stream(_layers(), budget=budget, device=device)(x)
    taken = torch.accelerator.max_memory_allocated(device) - before
    if taken > budget * 9 // 8:
        raise HeadraceError(f"A model with a budget of {budget} bytes took {taken} from PyTorch's allocator.")


CHECKS: dict[str, Callable[[torch.device], None]] = {
    "first use": check_first_use,
    "float32, streamed": lambda device: _products(device, "fp32", None, "50%", 0.01),
    "float16, streamed": lambda device: _products(device, "fp16", "fp16", "50%", 0.01),
    "bfloat16, streamed": lambda device: _products(device, "bf16", "bf16", "50%", 0.05),
    "bfloat16, resident": lambda device: _products(device, "bf16", "bf16", "200%", 0.05),
    "fp8, streamed": lambda device: _products(device, "bf16", "fp8", "50%", 0.15),
    "fp8, resident": lambda device: _products(device, "bf16", "fp8", "400%", 0.15),
    "int8, streamed": lambda device: _products(device, "bf16", "int8", "50%", 0.05),
    "int4, streamed": lambda device: _products(device, "bf16", "int4", "50%", 0.3),
    "float32 gradients": lambda device: _gradients(device, torch.float32, 0.01),
    "bfloat16 gradients": lambda device: _gradients(device, torch.bfloat16, 0.05),
    "look-ups": _lookups,
    "the budget": _allocator,
}


def streaming_rate(device: torch.device) -> float:
    """The bytes a second that reach the device while half of a model of 256 MiB streams from the host's memory."""
    width = 2048
    layers = nn.Sequential(*(nn.Linear(width, width, bias=False, device="meta") for _ in range(16)))
    layers = layers.to_empty(device="cpu").requires_grad_(False)
    for weight in layers.parameters():
        weight.fill_(1 / width)
    model, x = headrace.stream(layers, budget="50%", device=device), torch.ones(1, width, device=device)
    rates = []
    for _ in range(5):
        before, start = headrace.stats(model).bytes_copied, time.perf_counter()
        model(x).cpu()
        rates.append((headrace.stats(model).bytes_copied - before) / (time.perf_counter() - start))
    return sorted(rates)[2]
