"""Reading many tensors at once into ordinary memory."""

from collections.abc import Sequence

import torch

from headrace._native import buffer, engine, engine_dtype, warn_of_clamping
from headrace.origins import Origin

READING_THREADS = 8


def read_all(wanted: Sequence[tuple[Origin, torch.dtype]], threads: int = READING_THREADS) -> list[torch.Tensor]:
    """Tensors that lie in safetensors files are read together, and are cast as they are read."""
    tensors, reads = [], []
    for origin, dtype in wanted:
        if origin.info is None:
            tensors.append(origin.read().to(dtype))
            continue
        fused = dtype == origin.dtype or engine.can_cast(origin.format.dtype, engine_dtype(dtype))
        tensor = torch.empty(origin.shape, dtype=dtype if fused else origin.dtype, device="cpu")
        tensors.append(tensor)
        if tensor.numel():
            reads.append((origin.info, engine_dtype(tensor.dtype), buffer(tensor)))
    for (info, stored_as, _), count in zip(reads, engine.read_tensors(reads, threads), strict=True):
        warn_of_clamping(info.name, count, stored_as)
    return [
        tensor if tensor.dtype == dtype else tensor.to(dtype)
        for tensor, (_, dtype) in zip(tensors, wanted, strict=True)
    ]
