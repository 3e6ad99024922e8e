"""The engine's `Device`, on `torch.accelerator`. This is all that needs the hardware."""

import contextlib
import warnings
from typing import Any

import torch

from headrace._native import engine, torch_dtype
from headrace.errors import BudgetError


class TorchDevice:
    _has_warned = False

    def __init__(self, device: torch.device) -> None:
        self.device, self._side = device, torch.Stream(device)
        self._memory: Any = None

    def _stream(self, is_copy: bool) -> torch.Stream:
        return self._side if is_copy else torch.accelerator.current_stream(self.device)

    def flat(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self._memory[offset : offset + count * dtype.itemsize].view(dtype)  # type: ignore[no-any-return]

    def allocate(self, size: int) -> None:
        self._memory = None
        try:
            with torch.inference_mode(False):
                self._memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            raise BudgetError(
                f"{self.device} does not have {engine.format_size(size)} free. Use a smaller budget."
            ) from None
        # The caching allocator hands out blocks that work on the current stream may still be using.
        self.synchronize()

    def pin(self, address: int, size: int) -> bool:
        """In place: `pin_memory` would copy, and round the size up to a power of two. Flag 1 is for every device."""
        if self.device.type == "cuda":
            if int(torch.cuda.cudart().cudaHostRegister(address, size, 1)) == 0:
                return True
            with contextlib.suppress(RuntimeError):  # The next launch reports the error, and clears it.
                torch.ones(1, device=self.device)
        if not TorchDevice._has_warned:
            TorchDevice._has_warned = True
            warnings.warn(f"Host memory cannot be pinned for {self.device}, so copies to it are slower.", stacklevel=1)
        return False

    def unpin(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)

    def start_copy(self, host: memoryview, offset: int) -> None:
        with self._side:
            self.flat(offset, len(host), torch.uint8).copy_(
                torch.frombuffer(host, dtype=torch.uint8), non_blocking=True
            )

    def start_widening(
        self, source: int, format: engine.StorageFormat, rows: int, columns: int, offset: int, dtype: engine.DType
    ) -> None:
        wide = self.flat(offset, rows * columns, torch_dtype(dtype)).view(rows, columns)
        stored = self.flat(source, rows * (columns + 4 * format.scaled), torch_dtype(format.dtype)).view(rows, -1)
        wide.copy_(stored[:, :columns])
        if format.scaled:
            scales = stored.view(torch.uint8)[:, columns:].reshape(-1).clone()
            wide.mul_(scales.view(torch.float32)[:, None])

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
