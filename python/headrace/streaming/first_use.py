"""The check that a device passes before any weight is trusted to it."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

from headrace._native import buffer, engine
from headrace.errors import HeadraceError
from headrace.origins import Origin
from headrace.streaming.device_product import DeviceProduct
from headrace.streaming.torch_device import open_device_store

# The weight is larger than the budget, so its pieces pass through the ring and reuse its slots.
_ROWS, _COLUMNS, _BUDGET = 768, 24, 64 << 10
_FLOAT = engine.DType.float32


@functools.cache
def check_first_use(device: torch.device) -> None:
    """Streams a small weight there the way that all go, and compares a copy, a product and decoding with the host's.

    The values are small integers, whose products are exact in any precision that PyTorch may have been told to use.
    """
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        values = torch.randint(-3, 4, (_ROWS, _COLUMNS), generator=torch.Generator().manual_seed(0), device="cpu")
        x = values[:2].float()
        host, (memory, store) = engine.WeightStore(1 << 20), open_device_store(device, _BUDGET)

        def stored(matrix: torch.Tensor, format: engine.StorageFormat) -> engine.Weight:
            layout = engine.WeightLayout("check", matrix.shape, format, engine.WeightUse.product, _FLOAT)
            return host.add_converted(layout, Origin.of_tensor(matrix.float()).open(), 1)[0]

        def arrives(weight: engine.Weight, expected: torch.Tensor) -> bool:
            count = len(expected)
            request = (weight, _FLOAT, 0, count, False)
            arrived = store.with_leases([request], 1, lambda at: memory.flat(at[0], count, torch.float32).cpu())
            return torch.equal(arrived, expected)  # type: ignore[arg-type]

        weight = stored(values, engine.StorageFormat(_FLOAT))
        if not arrives(weight, x.view(-1)):
            raise _refusal(device, "Values that were copied to it came back changed")
        product = DeviceProduct(memory, x.to(device), _ROWS, None, None)
        store.multiply(weight, engine.View((_COLUMNS, _ROWS), (1, _COLUMNS), 0), _FLOAT, 1, product.add_part)
        if not torch.equal(product.result().cpu(), (values[:2] @ values.T).float()):
            raise _refusal(device, "A product with streamed weights differs from the host's")
        packed = stored(values.view(-1, 256), engine.StorageFormat.named("Q4_K"))
        decoded = torch.empty(1024, dtype=torch.float32, device="cpu")
        packed.read(0, buffer(decoded), _FLOAT, 1)
        if not arrives(packed, decoded):
            raise _refusal(device, "It decodes quantized weights to other values than the host does")


def _refusal(device: torch.device, fault: str) -> HeadraceError:
    return HeadraceError(
        f"{device} has failed a check, so its results could not be trusted. {fault}. Use device='cpu', and report this "
        "with what 'headrace doctor' prints."
    )
