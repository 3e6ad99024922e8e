"""The device that training runs on, which is the CPU."""

import os

import torch


class CpuAccelerator:
    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    current_device_name = current_device = device_name

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def communication_backend_name(self) -> str:
        return "gloo"

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def is_available(self) -> bool:
        return True

    is_bf16_supported = is_fp16_supported = is_available

    def synchronize(self, device_index: int | None = None) -> None:
        """A CPU has no queue to wait for, no cache to empty and no device to choose."""

    set_device = empty_cache = synchronize


def get_accelerator() -> CpuAccelerator:
    return CpuAccelerator()
