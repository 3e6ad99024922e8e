"""A pipeline's one block of memory on a device, and the tensors that view it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from headrace._native import engine, torch_dtype
from headrace.errors import BudgetError

Sizes = tuple[int, ...]

# Making a view costs the host half as much as a small product does. This many serve the largest models.
_MOST_KEPT_VIEWS = 1 << 14


def _view(block: torch.Tensor, offset: int, sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # The view is kept, and must take writes outside that mode too.
        return block.view(dtype).as_strided(sizes, strides, offset // dtype.itemsize)


def _constant(
    device: torch.device, offset: int, sizes: Sizes, strides: Sizes, dtype: torch.dtype, data: bytes
) -> torch.Tensor:
    with torch.inference_mode(False):
        return _view(torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device), offset, sizes, strides, dtype)


# Each takes a step's number, its output and its inputs.
_OPERATIONS: dict[engine.DeviceOperation, Callable[..., object]] = {
    engine.DeviceOperation.copy: lambda _, out, a: out.copy_(a),
    engine.DeviceOperation.shift: lambda _, out, a, b: torch.bitwise_right_shift(a, b, out=out),
    engine.DeviceOperation.mask: lambda number, out, a: torch.bitwise_and(a, number, out=out),
    engine.DeviceOperation.add_number: lambda number, out, a: torch.add(a, number, out=out),
    engine.DeviceOperation.add: lambda number, out, a, b: torch.add(a, b, alpha=number, out=out),
    engine.DeviceOperation.multiply: lambda _, out, a, b: torch.mul(a, b, out=out),
    engine.DeviceOperation.divide: lambda _, out, a, b: torch.div(a, b, out=out),
    engine.DeviceOperation.multiply_add: lambda _, out, a, b, c: torch.addcmul(c, a, b, out=out),
    engine.DeviceOperation.clamp: lambda number, out, a: torch.clamp(a, 0, number, out=out),
    engine.DeviceOperation.select: lambda number, out, a, b: torch.index_select(a, number, b, out=out),
}


class DeviceMemory:
    # Takes an offset in bytes, sizes, strides and a dtype. Callers share the tensor, so none may reshape it in place.
    view: Callable[[int, Sizes, Sizes, torch.dtype], torch.Tensor]

    _has_warned = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._memory: Any = None
        self._constant = functools.cache(functools.partial(_constant, device))  # A few tables of up to 2 KB.

    def allocate(self, size: int) -> None:
        if self._memory is not None:
            self._memory = None
            del self.view
            torch.accelerator.empty_cache()  # Or PyTorch would keep the smaller block beside the new one.
        try:
            with torch.inference_mode(False):
                block = self._memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            raise BudgetError(
                f"{self.device} does not have {engine.format_size(size)} free. Use a smaller budget."
            ) from None
        # Only a whole number of values can be viewed as a wider dtype. The engine places nothing in the rest.
        self.view = functools.lru_cache(_MOST_KEPT_VIEWS)(functools.partial(_view, block[: size // 16 * 16]))

    def flat(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A view that is the caller's alone."""
        return self._memory[offset : offset + count * dtype.itemsize].view(dtype)  # type: ignore[no-any-return]

    def start_widening(
        self, source: int, format: engine.StorageFormat, rows: int, columns: int, offset: int, dtype: engine.DType
    ) -> None:
        wide, scales = self.widen_unscaled(source, format, rows, columns, offset, dtype)
        if scales is not None:
            wide.mul_(scales[:, None])

    def widen_unscaled(
        self, source: int, format: engine.StorageFormat, rows: int, columns: int, offset: int, dtype: engine.DType
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The widened rows, and the scales that each of them has yet to be multiplied by."""
        stride = columns + 4 * format.scaled
        wide = self.view(offset, (rows, columns), (columns, 1), torch_dtype(dtype))
        wide.copy_(self.view(source, (rows, columns), (stride, 1), torch_dtype(format.dtype)))
        if not format.scaled:
            return wide, None
        if columns % 4 == 0:
            return wide, self.view(source + columns, (rows,), (stride // 4,), torch.float32)
        unaligned = self.view(source + columns, (rows, 4), (stride, 1), torch.uint8)
        return wide, unaligned.reshape(-1).clone().view(torch.float32)

    def start_steps(self, steps: list[tuple[engine.DeviceOperation, int, list[tuple[Any, ...]]]]) -> None:
        """Launches the steps that decode some quantized rows."""
        for operation, number, arrays in steps:
            _OPERATIONS[operation](number, *(self._array(*each) for each in arrays))

    def _array(
        self, offset: int, sizes: Sizes, strides: Sizes, dtype: engine.DType, data: bytes | None
    ) -> torch.Tensor:
        if data is None:
            return self.view(offset, sizes, strides, torch_dtype(dtype))
        return self._constant(offset, sizes, strides, torch_dtype(dtype), data)

    def warn_of_no_pinning(self) -> None:
        if not DeviceMemory._has_warned:
            DeviceMemory._has_warned = True
            warnings.warn(f"Host memory cannot be pinned for {self.device}, so copies to it are slower.", stacklevel=1)
