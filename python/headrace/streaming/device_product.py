"""One product on a device, put together from the parts of its weight."""

from typing import Any

import torch

from headrace.streaming.device_memory import DeviceMemory
from headrace.streaming.torch_device import is_nvidia


class DeviceProduct:
    """`x @ weight + bias`. The engine passes the weight to `add_part` in blocks of rows, in order.

    Each part is written where it belongs, so the output is allocated once. `out` is a contiguous matrix for it.
    """

    def __init__(
        self, memory: DeviceMemory, x: torch.Tensor, outputs: int, bias: torch.Tensor | None, out: torch.Tensor | None
    ) -> None:
        self._memory, self._x, self._outputs, self._bias, self._out = memory, x, outputs, bias, out
        self._inputs = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        self._sums: torch.Tensor | None = None  # In float32, so that no partial sum is rounded to 16 bits.

    def add_part(
        self, offset: int, rows: int, columns: int, stride: int, first: int, out_in: bool, widening: Any
    ) -> None:
        x, scales = self._inputs, None
        if widening is not None:
            wide, scales = self._memory.widen_unscaled(*widening)
            # A short input's outputs are fewer than the weights. But float16 could overflow before they are scaled.
            if scales is not None and not (out_in and len(x) < columns and x.dtype is not torch.float16):
                wide.mul_(scales[:, None])
                scales = None
        if out_in:
            self._write(self._memory.view(offset, (columns, rows), (1, stride), x.dtype), first, scales)
        elif rows == x.shape[1]:
            self._write(self._memory.view(offset, (rows, columns), (stride, 1), x.dtype), 0, None)
        else:
            self._add(x[:, first : first + rows], self._memory.view(offset, (rows, columns), (stride, 1), x.dtype))

    def _write(self, part: torch.Tensor, first: int, scales: torch.Tensor | None) -> None:
        """The outputs from `first` on."""
        x, bias, out, count = self._inputs, self._bias, self._out, part.shape[1]
        if count < self._outputs:
            if out is None:
                out = self._out = x.new_empty((len(x), self._outputs))
            out, bias = out.narrow(1, first, count), None if bias is None else bias.narrow(0, first, count)
        out = torch.mm(x, part, out=out) if bias is None or scales is not None else torch.addmm(bias, x, part, out=out)
        if scales is not None:
            out.mul_(scales) if bias is None else torch.addcmul(bias, out, scales, out=out)
        if self._out is None:
            self._out = out

    def _add(self, x: torch.Tensor, part: torch.Tensor) -> None:
        if self._sums is None:
            self._sums = x.new_zeros((len(x), self._outputs), dtype=torch.float32)
        if x.dtype is torch.float32:
            self._sums.addmm_(x, part)
        elif is_nvidia(x.device) and (x.dtype is torch.float16 or _has_bfloat16_products(x.device)):
            torch.addmm(self._sums, x, part, out_dtype=torch.float32, out=self._sums)
        else:  # Elsewhere a product has the dtype of its operands.
            self._sums.add_(x @ part)

    def result(self) -> torch.Tensor:
        out = self._out
        if self._sums is not None:
            sums = self._sums if self._bias is None else self._sums.add_(self._bias)
            out = sums.to(self._x.dtype) if out is None else out.copy_(sums)
        assert out is not None
        if self._x is self._inputs:
            return out
        return _unsafe_view(out, (*self._x.shape[:-1], self._outputs))  # type: ignore[no-any-return]


# Autograd would take the result of `view` for a view of something that it has never seen.
_unsafe_view = torch.ops.aten._unsafe_view.default


def _has_bfloat16_products(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)
