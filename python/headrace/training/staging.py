"""The way between an accelerator and training state that rests on the host."""

import collections
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from headrace.errors import describe

# PyTorch rounds pinned allocations up to a power of two.
MOST_BYTES = 256 << 20
_ALIGNMENT = 256


class _Copy(NamedTuple):
    start: int
    end: int
    done: torch.Event
    on_device: torch.Tensor  # While it is held, the allocator cannot give its memory to the computing stream.
    afterwards: Callable[[], object] | None


class Staging:
    """Blocking copies to and from ordinary memory."""

    def download(self, values: torch.Tensor, take: Callable[[torch.Tensor], object], keeps: bool) -> None:
        """Calls `take` with a copy of the flat `values` on the host, in order, and at the latest in `settle`.

        Unless `keeps` is set, that copy is good only during the call.
        """
        take(values.cpu())

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Later work on the current stream finds the flat `values` in `target`. They may be changed at once."""
        target.copy_(values)

    def settle(self) -> None:
        """Ends all the downloads."""


class PinnedStaging(Staging):
    """Copies on a side stream, through a ring of pinned memory. The host waits only when the ring is full."""

    def __init__(self, device: torch.device, size: int) -> None:
        with torch.inference_mode(False):
            self._ring = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._device, self._side = device, torch.Stream(device)
        self._copies: collections.deque[_Copy] = collections.deque()
        self._next = 0

    def _end_oldest(self) -> None:
        self._copies[0].done.synchronize()
        if afterwards := self._copies.popleft().afterwards:
            afterwards()

    def _claim(self, like: torch.Tensor) -> tuple[int, torch.Tensor]:
        """The next free place in the ring that is as large as `like`."""
        start = self._next if self._next + like.nbytes <= len(self._ring) else 0
        end = start + like.nbytes
        while any(copy.start < end and start < copy.end for copy in self._copies):
            self._end_oldest()
        self._next = -(-end // _ALIGNMENT) * _ALIGNMENT
        return start, self._ring[start:end].view(like.dtype)

    def _start(self, target: torch.Tensor, source: torch.Tensor) -> torch.Event:
        self._side.wait_stream(torch.accelerator.current_stream(self._device))
        with self._side:
            target.copy_(source, non_blocking=True)
        return self._side.record_event()

    def _pieces(self, values: torch.Tensor) -> list[slice]:
        """With several in the ring, the host copies one while another crosses."""
        step = len(self._ring) // 8 // values.itemsize
        return [slice(first, first + step) for first in range(0, len(values), step)]

    def _download_piece(self, values: torch.Tensor, take: Callable[[torch.Tensor], object]) -> None:
        start, place = self._claim(values)
        self._copies.append(_Copy(start, start + place.nbytes, self._start(place, values), values, lambda: take(place)))

    def download(self, values: torch.Tensor, take: Callable[[torch.Tensor], object], keeps: bool) -> None:
        while self._copies and self._copies[0].done.query():
            self._end_oldest()
        if not keeps and values.nbytes <= len(self._ring):
            self._download_piece(values, take)
            return
        whole = torch.empty(len(values), dtype=values.dtype, device="cpu")
        for piece in self._pieces(values):
            self._download_piece(values[piece], whole[piece].copy_)
        self._copies.append(_Copy(0, 0, self._side.record_event(), values, lambda: take(whole)))

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        for piece in self._pieces(target):
            start, place = self._claim(target[piece])
            done = self._start(target[piece], place.copy_(values[piece]))
            self._copies.append(_Copy(start, start + place.nbytes, done, target, None))
        torch.accelerator.current_stream(self._device).wait_stream(self._side)

    def settle(self) -> None:
        while self._copies:
            self._end_oldest()


def open_staging(device: torch.device, pins_memory: bool, total_bytes: int) -> Staging:
    """For gradients of so many bytes in all."""
    if pins_memory and total_bytes:
        try:
            return PinnedStaging(device, min(MOST_BYTES, 1 << max(total_bytes, 4096).bit_length()))
        except RuntimeError as error:
            warnings.warn(
                f"Host memory cannot be pinned for {device} ({describe(error)}), so offloading is slower. Set "
                "'pin_memory' to false to do without it.",
                stacklevel=3,
            )
    return Staging()
