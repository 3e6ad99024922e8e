"""The engine's `Device` for each kind of accelerator. This is all that depends on the kind."""

import contextlib
import functools

import torch

from headrace._native import engine
from headrace.streaming.device_memory import DeviceMemory


class CudaMemory(DeviceMemory):
    """On NVIDIA's devices the engine calls the driver itself, and needs only these."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()
        self.current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)

    def address(self) -> int:
        return self._memory.data_ptr()  # type: ignore[no-any-return]


class TorchDevice(DeviceMemory):
    """Any other accelerator, through `torch.accelerator`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.Stream(device)

    def _stream(self, is_copy: bool) -> torch.Stream:
        return self._side if is_copy else torch.accelerator.current_stream(self.device)

    def allocate(self, size: int) -> None:
        super().allocate(size)
        # The caching allocator hands out blocks that work on the current stream may still be using.
        self.synchronize()

    def pin(self, address: int, size: int) -> bool:
        """In place: `pin_memory` would copy, and round the size up to a power of two. Only ROCm offers that here."""
        if self.device.type == "cuda":
            with torch.accelerator.device_index(self.device.index):
                if int(torch.cuda.cudart().cudaHostRegister(address, size, 1)) == 0:  # Flag 1 is for every device.
                    return True
                with contextlib.suppress(RuntimeError):  # The next launch reports the error, and clears it.
                    torch.ones(1, device=self.device)
        self.warn_of_no_pinning()
        return False

    def unpin(self, address: int) -> None:
        with torch.accelerator.device_index(self.device.index):
            torch.cuda.cudart().cudaHostUnregister(address)

    def start_copy(self, host: memoryview, offset: int) -> None:
        with self._side:
            self.flat(offset, len(host), torch.uint8).copy_(
                torch.frombuffer(host, dtype=torch.uint8), non_blocking=True
            )

    def record(self, is_copy: bool) -> torch.Event:
        return self._stream(is_copy).record_event()

    def hold_back(self, is_copy: bool, until: torch.Event) -> None:
        self._stream(is_copy).wait_event(until)

    def is_done(self, event: torch.Event) -> bool:
        return event.query()

    def wait(self, event: torch.Event) -> None:
        if not event.query():
            event.synchronize()

    def synchronize(self) -> None:
        try:
            torch.accelerator.synchronize(self.device)
        except RuntimeError:  # Not every back end can. One that has failed raises here again.
            self._stream(True).synchronize()
            self._stream(False).synchronize()


def is_nvidia(device: torch.device) -> bool:
    """ROCm's devices are called "cuda" too."""
    return device.type == "cuda" and torch.version.cuda is not None


def open_device_store(device: torch.device, budget_bytes: int) -> tuple[DeviceMemory, engine.DeviceStore]:
    if is_nvidia(device):
        memory: DeviceMemory = CudaMemory(device)
        return memory, engine.DeviceStore.on_cuda(memory, device.index, budget_bytes)
    memory = TorchDevice(device)
    return memory, engine.DeviceStore(memory, budget_bytes)
