"""Choosing a device, and how much of its memory to use."""

import contextlib
import os
from typing import Any

import torch

from headrace._native import engine
from headrace.errors import ArgumentError

CPU = torch.device("cpu")


def _default_device(accelerator: torch.device | None) -> torch.device:
    """A launcher's rank gets the device of its number, unless the program has chosen one or each rank sees its own."""
    # `launch --cpu` sets this, and accelerate takes any of these words for yes.
    if accelerator is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes", "on", "y", "t"):
        return CPU
    module, rank = torch.get_device_module(accelerator.type), engine.local_rank()
    if rank is None or rank >= module.device_count() or module.current_device() != 0:
        return accelerator
    return torch.device(accelerator.type, rank)


def device_argument(device: Any, usual_index: int | None = None) -> torch.device:
    """A device as users give it, with its index. By default it is the accelerator, if there is one."""
    accelerator = None if device == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        device = _default_device(accelerator)
    try:
        device = torch.device(f"{getattr(accelerator, 'type', 'cuda')}:{device}" if str(device).isdecimal() else device)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"{device!r} is not a device. Use a name such as 'cpu' or 'cuda:0'.") from None
    if device.type == "cpu":
        return CPU
    if accelerator is None or device.type != accelerator.type:
        remedy = f"'{accelerator.type}' or 'cpu'" if accelerator else "'cpu', or a PyTorch that was built for it"
        raise ArgumentError(f"PyTorch finds no device '{device}' to compute on. Use {remedy}.")
    module = torch.get_device_module(device.type)
    index = next(each for each in (device.index, usual_index, module.current_device()) if each is not None)
    if index >= module.device_count():
        raise ArgumentError(
            f"There is no device '{device.type}:{index}' among {module.device_count()}. Use a lower number."
        )
    return torch.device(device.type, index)


def has_host_memory(device: torch.device) -> bool:
    """Whether its memory is the host's own, as on a Jetson or a DGX Spark."""
    with contextlib.suppress(AttributeError):  # Not every back end says.
        return bool(torch.get_device_module(device.type).get_device_properties(device).is_integrated)
    return False


def default_device_bytes(device: torch.device) -> int:
    """What is free, less a fifth for activations."""
    if has_host_memory(device):
        # Such a device counts the page cache as used. The host's figure does not, and an eighth of it stays there.
        return engine.default_budget().bytes // 8 * 7
    with contextlib.suppress(RuntimeError, AttributeError):
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return (torch.accelerator.get_memory_info(device)[0] + cached) * 4 // 5
    return engine.default_budget().bytes


def default_host_bytes(device: torch.device, device_bytes: int) -> int | None:
    """What a device's budget leaves of memory that it shares with the host. None if the host's is its own."""
    if not has_host_memory(device):
        return None
    free = engine.default_budget().bytes
    return max(free - device_bytes, free // 8)
