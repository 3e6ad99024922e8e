"""The check that a device passes before any weight is trusted to it."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

from headrace._native import engine
from headrace.errors import HeadraceError
from headrace.origins import Origin
from headrace.streaming.device_product import DeviceProduct
from headrace.streaming.torch_device import open_device_store

# The weight is larger than the budget, so its pieces pass through the ring and reuse its slots.
_ROWS, _COLUMNS, _BUDGET = 768, 24, 64 << 10
_FLOAT = engine.DType.float32


@functools.cache
def check_first_use(device: torch.device) -> None:
    """Streams a small weight there the way that all go, and compares a copy and a product with the host's.

    The values are small integers, whose products are exact in any precision that PyTorch may have been told to use.
    """
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        values = torch.randint(-3, 4, (_ROWS, _COLUMNS), generator=torch.Generator().manual_seed(0), device="cpu")
        x = values[:2].float()
        layout = engine.WeightLayout(
            "check", values.shape, engine.StorageFormat(_FLOAT), engine.WeightUse.product, _FLOAT
        )
        weight, _ = engine.WeightStore(1 << 20).add_converted(layout, Origin.of_tensor(values.float()).open(), 1)
        memory, store = open_device_store(device, _BUDGET)

        def has_arrived(offsets: list[int]) -> bool:
            return torch.equal(memory.flat(offsets[0], x.numel(), torch.float32).cpu(), x.view(-1))

        if not store.with_leases([(weight, _FLOAT, 0, x.numel(), False)], 1, has_arrived):
            raise _refusal(device, "Values that were copied to it came back changed")
        product = DeviceProduct(memory, x.to(device), _ROWS, None, None)
        store.multiply(weight, engine.View((_COLUMNS, _ROWS), (1, _COLUMNS), 0), _FLOAT, 1, product.add_part)
        if not torch.equal(product.result().cpu(), (values[:2] @ values.T).float()):
            raise _refusal(device, "A product with streamed weights differs from the host's")


def _refusal(device: torch.device, fault: str) -> HeadraceError:
    return HeadraceError(
        f"{device} has failed a check, so its results could not be trusted. {fault}. Use device='cpu', and report this "
        "with what 'headrace doctor' prints."
    )
