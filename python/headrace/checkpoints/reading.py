"""Opening a checkpoint, and reading its tensors into ordinary memory."""

import torch

from headrace._native import DTypeLike, PathLike, dtype_argument, engine, path_argument
from headrace.bulk_reads import read_all
from headrace.checkpoints import pickles
from headrace.checkpoints.gguf_files import stored_in_gguf
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError
from headrace.origins import Origin


def _open(entry: engine.CheckpointEntry) -> Stored:
    if entry.is_pickle:
        return pickles.open_pickles(entry)
    checkpoint = engine.Checkpoint.open(entry.path)
    if engine.is_gguf(checkpoint):
        return stored_in_gguf(checkpoint, engine.GgufNames.stored)
    tensors = {tensor.name: Origin.of_file(tensor) for tensor in checkpoint.tensors}
    aliases = {alias: tensors[name] for alias, name in checkpoint.ties.items()}
    pending, declared = engine.pending_companions(checkpoint), engine.declared_for(checkpoint)
    return Stored(tensors | aliases, pending, declared, path=checkpoint.path.absolute(), metadata=checkpoint.metadata)


def open_checkpoint(path: PathLike, variant: str | None = None, stem: str = "") -> Stored:
    return _open(engine.find_checkpoint(path_argument(path), variant or "", stem))


def _cast_of(own: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked if asked and own.is_floating_point and own != torch.float4_e2m1fn_x2 else own


def load_state_dict(
    path: PathLike, *, variant: str | None = None, dtype: DTypeLike | None = None
) -> dict[str, torch.Tensor]:
    """Reads a file, an index or a folder into ordinary CPU tensors. `dtype` casts the floating-point ones."""
    asked = None if dtype is None else dtype_argument(dtype)
    if asked is not None and not asked.is_floating_point:
        raise ArgumentError(f"Weights cannot be loaded as {asked}. Use a floating-point dtype.")
    entry = engine.find_checkpoint(path_argument(path), variant or "")
    if entry.is_pickle and asked is None:
        return pickles.read_pickles(entry)
    stored = _open(entry)
    origins = stored.tensors
    unique = list(dict.fromkeys(origins.values()))
    values = dict(zip(unique, read_all([(origin, _cast_of(origin.dtype, asked)) for origin in unique]), strict=True))
    return {name: values[origin] for name, origin in origins.items()} | stored.objects
