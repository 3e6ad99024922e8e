"""Writing dictionaries of tensors, resident or streamed."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from headrace._native import (
    PathLike,
    Size,
    engine,
    engine_dtype,
    path_argument,
    quantizing_bar,
    size_argument,
    torch_dtype,
    warn_of_clamping,
)
from headrace.errors import ArgumentError
from headrace.origins import Origin
from headrace.rearranging import StandIn, StandInSource
from headrace.streaming.views import CellView, origin_of


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if isinstance(tensor, CellView):
        return tensor._cell, tensor._offset, tensor._sizes, tensor._strides
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.numel() == 0:
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def _check(name: Any, tensor: Any) -> None:
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise ArgumentError(
            f"A checkpoint maps names to tensors, but {name!r} is a {type(name).__name__} that maps to a "
            f"{type(tensor).__name__}. Save that entry some other way."
        )
    if tensor.is_meta:
        raise ArgumentError(
            f"{name!r} is on the meta device, so it has no values to save. Load or initialise it first."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArgumentError(f"{name!r} is not a dense tensor, which safetensors needs. Convert it to one first.")
    try:
        name.encode()
        engine_dtype(tensor.dtype)
    except ValueError as error:
        raise ArgumentError(f"{name!r} cannot be saved: {error}") from None


def split_ties(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Each tensor under its first name, and for each other name the first."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"Expected a dictionary of tensors, not a {type(tensors).__name__}. For a model, use save.")
    first_names: dict[Hashable, str] = {}
    unique, ties = {}, {}
    for name, tensor in tensors.items():
        _check(name, tensor)
        first = first_names.setdefault(identity_of(tensor), name)
        if first == name:
            unique[name] = tensor
        else:
            ties[name] = first
    return unique, ties


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    """A stand-in for a streamed weight. Other tensors, and shards that a device gathers, are returned as they are."""
    if not isinstance(tensor, CellView) or (tensor._cell.source is not None and not tensor.is_cpu):
        return tensor
    cell = tensor._cell
    dtype = (
        torch_dtype(cell.layout.format.dtype)
        if tensor._holds_exactly() and cell.layout.format.is_plain
        else tensor.dtype
    )
    # Without its record it is read through the store, which may have it in memory.
    source = StandInSource(dataclasses.replace(cell.origin(), record=None), dtype, tensor)
    return StandIn.of(source, tensor.dtype).as_strided(tensor._sizes, tensor._strides, tensor._offset)


def _handles_behind(tensor: torch.Tensor) -> list[CellView]:
    """The streamed weights that a tensor or a stand-in takes its values from."""
    tensors = [source.handle for source in tensor.sources.values()] if isinstance(tensor, StandIn) else [tensor]
    return [each for each in tensors if isinstance(each, CellView)]


def _stored_format(tensor: torch.Tensor) -> engine.StorageFormat | None:
    """The format that all of a tensor's values rest in. None if they rest in several, or if some are not streamed."""
    formats = [handle._cell.layout.format for handle in _handles_behind(tensor)]
    sources = len(tensor.sources) if isinstance(tensor, StandIn) else 1
    return formats[0] if formats and formats.count(formats[0]) == sources else None


def _rows_of_blocks(tensor: StandIn) -> Origin | None:
    """The stored bytes of a stand-in that only picks whole rows of blocks. Decoded, they would be quantized twice."""
    format = _stored_format(tensor)
    if format is None or not format.is_blocks:
        return None
    sources = {
        number: engine.ArrangedSource(x.origin.shape, format, [engine.extent_of_weight(x.origin.open())], None)
        for number, x in tensor.sources.items()
    }
    extents = engine.extents_in_place(tensor.arrangement, sources)
    return None if extents is None else Origin.in_place(tensor.shape, format, extents)


def _origin_of(tensor: torch.Tensor) -> Origin:
    """Where to read a tensor from. Stand-ins and views of streamed weights are put together a part at a time."""
    if isinstance(tensor, CellView) and not tensor._is_whole() and tensor._cell.source is None:
        tensor = stand_in_for(tensor)
    if not isinstance(tensor, StandIn):
        return origin_of(tensor)
    origin, handles = _rows_of_blocks(tensor) or tensor.origin(), _handles_behind(tensor)
    if not handles:
        return origin
    return dataclasses.replace(origin, open=functools.partial(origin.open_for, handles[0]._cell.store))


@dataclasses.dataclass
class Outgoing:
    """A tensor's values, and the format to write them in."""

    origin: Origin
    format: engine.StorageFormat


def as_shown(tensors: Mapping[str, torch.Tensor]) -> dict[str, Outgoing]:
    """Each tensor in the dtype that it shows, however a streamed one rests."""
    return {
        name: Outgoing(_origin_of(tensor), engine.StorageFormat(engine_dtype(tensor.dtype)))
        for name, tensor in tensors.items()
    }


def _described(name: str, tensor: torch.Tensor, sensitivity: engine.Sensitivity) -> engine.TensorToSave:
    cells = [handle._cell for handle in _handles_behind(tensor)]
    stored, was_widened = _stored_format(tensor), any(cell.lost_scales for cell in cells)
    is_from_gguf = any(x.layout.format.is_blocks and engine.rests_in_gguf_file(x.current_weight()) for x in cells)
    dtype, in_file = engine_dtype(tensor.dtype), stored is not None and all(x.record is not None for x in cells)
    return engine.TensorToSave(dtype, tensor.shape, stored, was_widened, sensitivity, name, is_from_gguf, in_file)


def as_stored(
    tensors: Mapping[str, torch.Tensor],
    storage: engine.DType | None = None,
    sensitivity_of: Callable[[torch.Tensor], engine.Sensitivity] = lambda _: engine.Sensitivity.none,
    original: torch.dtype | None = None,
) -> dict[str, Outgoing]:
    """A model's tensors in the formats that the engine chooses: streamed ones as they rest, where that is exact.

    `original` is the dtype that quantized weights had before.
    """
    described = [_described(name, x, sensitivity_of(x)) for name, x in tensors.items()]
    if original is None:
        formats = engine.saved_formats(described, storage)
    else:
        formats = engine.formats_in_original_dtype(described, storage, engine_dtype(original))
    return {
        name: Outgoing(_origin_of(tensor), format)
        for (name, tensor), format in zip(tensors.items(), formats, strict=True)
    }


def write(
    folder: PathLike,
    tensors: Mapping[str, Outgoing],
    max_shard_size: Size,
    variant: str | None,
    stem: str = engine.TRANSFORMERS_STEM,
    ties: Mapping[str, str] | None = None,
    companions: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    entries: list[tuple[str, engine.StorageFormat, list[int], Callable[[], engine.Weight], engine.StorageFormat]] = []
    for name, each in tensors.items():
        shape, read_as = list(each.origin.shape), each.format
        if each.format.dtype == engine.DType.float4_e2m1fn_x2:  # PyTorch counts pairs, and the format single values.
            shape, read_as = [*shape[:-1], 2 * shape[-1]] if shape else [2], engine.StorageFormat(engine.DType.uint8)
        entries.append((name, each.format, shape, each.origin.open, read_as))
    path = path_argument(folder) if folder != "" else folder
    limit = size_argument(max_shard_size)
    quantizes = any(each.format.is_blocks and each.format != each.origin.format for each in tensors.values())
    threads = torch.get_num_threads() if quantizes else 1
    with quantizing_bar(quantizes) as bar:
        texts = dict(ties or {}), dict(companions or {}), dict(metadata or {})
        clamped = engine.save_checkpoint(path, entries, limit, variant or "", stem, *texts, threads, bar)
    for name, count in clamped.items():
        warn_of_clamping(name, count, tensors[name].format.dtype)


def save_state_dict(
    tensors: Mapping[str, torch.Tensor], folder: PathLike, *, max_shard_size: Size = "5GB", variant: str | None = None
) -> None:
    """Writes model.safetensors, or shards and an index. A crash leaves the old checkpoint or the new one, whole.

    A tensor with several names is stored once, under the first, and `load_state_dict` restores the others.
    """
    unique, ties = split_ties(tensors)
    write(folder, as_shown(unique), max_shard_size, variant, ties=ties)
