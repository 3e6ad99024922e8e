"""Weights' operations on an accelerator."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from headrace._native import Size, buffer, engine, engine_dtype, size_argument, torch_dtype
from headrace.budget import Budget
from headrace.streaming.device_product import DeviceProduct
from headrace.streaming.devices import CPU, default_device_bytes, default_host_bytes, device_argument
from headrace.streaming.first_use import check_first_use
from headrace.streaming.torch_device import is_nvidia, open_device_store

__all__ = ["CPU", "Pipeline", "device_argument", "open_pipeline"]

# A weight, a dtype, the first value and their number, and whether they will be written to.
Request = tuple[engine.Weight, engine.DType, int, int, bool]

# Fewer bytes cross as fast from pageable memory.
_LEAST_PINNED_BYTES = 1 << 18
# So many tokens use nearly all the experts that more would.
_MOST_ROUTED_ROWS = 64


class Pipeline:
    """A budget on one device. It launches what the engine has made ready."""

    def __init__(self, device: torch.device, budget_bytes: int) -> None:
        check_first_use(device)
        self.device, self.budget_bytes = device, budget_bytes
        self._memory, self.store = open_device_store(device, budget_bytes)
        host_bytes = default_host_bytes(device, budget_bytes)
        # What its models share on the host if they are given nothing. None stands for the process's default budget.
        self.default_host_budget = None if host_bytes is None else Budget(host_bytes)

    def multiply(
        self,
        weight: engine.Weight,
        view: engine.View,
        x: torch.Tensor,
        outputs: int,
        bias: torch.Tensor | None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y, router = self._product(weight, view, x, outputs, bias, out)
        if router is not None and y.numel():
            self._follow_router(weight, router.next, x, y)
        return y

    def _product(
        self,
        weight: engine.Weight,
        view: engine.View,
        x: torch.Tensor,
        outputs: int,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, engine.Router | None]:
        product = DeviceProduct(self._memory, x, outputs, bias, out)
        router = self.store.multiply(weight, view, engine_dtype(x.dtype), torch.get_num_threads(), product.add_part)
        return product.result(), router

    def _follow_router(
        self, router: engine.Weight, after: engine.Weight | None, x: torch.Tensor, scores: torch.Tensor
    ) -> None:
        """Runs the next layer's router on the same input. The host was about to wait for this one's choice anyway."""
        x, scores = (each.reshape(-1, each.shape[-1])[-_MOST_ROUTED_ROWS:] for each in (x, scores))
        next_scores = []
        if after is not None:
            rows, columns = after.layout.shape
            y, _ = self._product(after, engine.View((columns, rows), (1, columns), 0), x, rows)
            next_scores = y.flatten().tolist()
        self.store.guess_experts(router, scores.flatten().tolist(), next_scores, torch.get_num_threads())

    def with_leases(self, requests: list[Request], use: Callable[[list[torch.Tensor]], Any]) -> Any:
        def launch(offsets: list[int]) -> Any:
            pairs = zip(offsets, requests, strict=True)
            return use(
                [self._memory.flat(offset, count, torch_dtype(dtype)) for offset, (_, dtype, _, count, _) in pairs]
            )

        return self.store.with_leases(requests, torch.get_num_threads(), launch)

    def _gather_resident(
        self, weight: engine.Weight, shape: torch.Size, indices: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor | None:
        """Entries of the first dimension, if all of the weight rests here. Nothing checks the indices."""
        size = shape[1:].numel()

        def launch(offset: int) -> torch.Tensor:
            table = self._memory.view(offset, (shape[0], size), (size, 1), dtype)
            rows = table.index_select(0, indices.reshape(-1).to(self.device))
            return torch.ops.aten._unsafe_view.default(rows, (*indices.shape, *shape[1:]))  # type: ignore[no-any-return]

        return self.store.with_resident(weight, engine_dtype(dtype), launch)  # type: ignore[return-value]

    def gather(
        self, weight: engine.Weight, layout: engine.WeightLayout, indices: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Entries of the first dimension. Of a table that does not rest here, only those rows cross."""
        shape, numbers = torch.Size(layout.shape), indices.cpu().long().contiguous()
        if not numbers.numel() or not shape[1:].numel():
            return torch.empty((*indices.shape, *shape[1:]), dtype=dtype, device=self.device)
        least, most = numbers.aminmax()
        # The host's gather refuses a bad index by name. On the device it would end all use of the device.
        if int(least) >= 0 and int(most) < shape[0]:
            self.store.settle(weight, engine_dtype(dtype), torch.get_num_threads())
            if (rows := self._gather_resident(weight, shape, indices, dtype)) is not None:
                return rows
            is_stack = layout.use is engine.WeightUse.routed and len(shape) > 2
            if is_stack and 4 * shape[1:].numel() * dtype.itemsize <= self.budget_bytes:
                return self._gather_experts(weight, shape, numbers, dtype)
        narrow = torch_dtype(layout.format.dtype) if layout.format.is_plain else dtype
        size = numbers.numel() * shape[1:].numel() * narrow.itemsize
        is_pinned = size >= _LEAST_PINNED_BYTES and is_nvidia(self.device)
        rows = torch.empty((*indices.shape, *shape[1:]), dtype=narrow, device=CPU, pin_memory=is_pinned)
        weight.gather(buffer(numbers), buffer(rows), engine_dtype(narrow), torch.get_num_threads())
        return rows.to(self.device, non_blocking=is_pinned).to(dtype)

    def _gather_experts(
        self, weight: engine.Weight, shape: torch.Size, numbers: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Each expert comes from the device's residents or through its ring, once."""
        size, places = shape[1:].numel(), dict[int, list[int]]()
        for place, expert in enumerate(numbers.view(-1).tolist()):
            places.setdefault(expert, []).append(place)
        gathered = torch.empty((*numbers.shape, *shape[1:]), dtype=dtype, device=self.device)
        rows = gathered.view(-1, size)
        self.store.choose_experts(
            weight, [(each * size, (each + 1) * size) for each in places], torch.get_num_threads()
        )
        for expert, own in places.items():

            def spread(leased: list[torch.Tensor], own: list[int] = own) -> None:
                for place in own:
                    rows[place].copy_(leased[0])

            self.with_leases([(weight, engine_dtype(dtype), expert * size, size, False)], spread)
        return gathered


_by_default: weakref.WeakValueDictionary[torch.device, Pipeline] = weakref.WeakValueDictionary()


def open_pipeline(device: torch.device, budget: Size | Budget | None, whole_bytes: int = 0) -> Pipeline:
    """A new one for a size. The models on a device that have the same `Budget`, or none, share one."""
    if isinstance(budget, Budget):
        shared: weakref.WeakValueDictionary[torch.device, Pipeline] = budget._on_devices
        return shared.get(device) or shared.setdefault(device, Pipeline(device, budget.bytes))
    if budget is None:
        return _by_default.get(device) or _by_default.setdefault(device, Pipeline(device, default_device_bytes(device)))
    return Pipeline(device, size_argument(budget, whole_bytes))
