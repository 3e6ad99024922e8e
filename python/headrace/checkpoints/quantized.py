"""A quantized checkpoint's weights, in the place of their codes and scales."""

import dataclasses
from collections.abc import Callable, Collection

import torch

from headrace._native import engine, torch_dtype
from headrace.checkpoints.stored import Stored
from headrace.origins import Decoded, Origin, extent_in_memory


@dataclasses.dataclass
class Decoding:
    stored: Stored  # It has the weights, and the tensors that are no part of one.
    weights: list[str]
    original_dtype: engine.DType | None  # If the layout shows it.


def quantization_of(stored: Stored) -> engine.Quantization | None:
    """What the checkpoint shows by itself, with no model to ask."""
    offered = [
        engine.OfferedTensor(engine.printable(name), origin.format, origin.shape, engine.Destination.unknown)
        for name, origin in stored.tensors.items()
    ]
    return engine.find_quantization(offered, stored.declared, False)


def _extent_of(origin: Origin) -> engine.Extent | None:
    if origin.tensor is None:
        extents = origin.extents or []
        return extents[0] if len(extents) == 1 else None
    if origin.tensor.layout != torch.strided or not origin.tensor.numel():
        return None
    return extent_in_memory(origin.tensor)


def _raw_tensors(stored: Stored, taken: Collection[Origin]) -> list[engine.RawTensor]:
    tensors = []
    for name, origin in stored.tensors.items():
        shape = list(origin.shape)
        if origin.format.dtype == engine.DType.float4_e2m1fn_x2 and shape:  # The engine counts single values.
            shape[-1] *= 2
        if name.encode(errors="replace").decode() == name and (extent := _extent_of(origin)) is not None:
            tensors.append(engine.RawTensor(name, origin.format, shape, extent, origin in taken))
    return tensors


def _origin_of(weight: engine.StoredWeight, stored: Stored, sources: list[Origin]) -> Origin:
    if any(source.tensor is not None for source in sources):
        # A store may not keep the caller's memory, which can change and lies outside the budget.
        return Origin.in_parts(weight.shown_shape, torch_dtype(weight.dtype), weight.shown_values)
    origin = Origin.of_stored(weight)
    if stored.path is not None and stored.metadata is not None:
        origin.decoded = Decoded(stored.path, weight.name)
    return origin


def decode(
    stored: Stored, label: str, taken: Collection[Origin] = (), is_wanted: Callable[[str], bool] = lambda _: True
) -> Decoding:
    """`taken` are the tensors that the model uses as they are. A weight that is not wanted is left as its tensors."""
    found = engine.quantized_weights(_raw_tensors(stored, taken), stored.declared, engine.printable(label))
    weights, replaced = {}, set(found.unneeded)
    for each in found.weights:
        weight, names = each.weight, each.stored_names
        if is_wanted(weight.name):
            weights[weight.name] = _origin_of(weight, stored, [stored.tensors[name] for name in names])
            replaced.update(names)
    tensors = {name: origin for name, origin in stored.tensors.items() if name not in replaced} | weights
    return Decoding(dataclasses.replace(stored, tensors=tensors), list(weights), found.original_dtype)
