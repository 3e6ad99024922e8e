"""PyTorch's own format. It is only ever read with `weights_only=True`, which runs no code from the file."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine, engine_dtype
from headrace.errors import CheckpointError, describe
from headrace.origins import Origin


def _load(path: Path, device: str) -> dict[str, torch.Tensor]:
    label = engine.printable(str(path))
    engine.check_not_an_impostor(path)
    try:
        value: Any = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{label} is damaged, or holds objects other than tensors, and loading those could run code. Download it "
            "again, or save its state_dict() alone."
        ) from error
    except Exception as error:
        raise CheckpointError(
            f"{label} cannot be read by torch.load ({describe(error)}). Download it again."
        ) from error
    if isinstance(value, dict) and isinstance(value.get("state_dict"), dict):
        value = value["state_dict"]
    if not isinstance(value, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in value.items()):
        raise CheckpointError(f"{label} does not hold a dictionary of tensors. Save the model's state_dict() alone.")
    return {name: tensor.detach() for name, tensor in value.items()}


def _can_be_read_in_place(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            orders = [archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")]
            return b"big" not in orders and all(part.compress_type == zipfile.ZIP_STORED for part in archive.infolist())
    except (OSError, zipfile.BadZipFile):
        return False


def _in_place(path: Path) -> dict[str, Origin] | None:
    """Loading onto the meta device tells where in the archive each tensor lies."""
    file, origins = engine.File.open(path), {}
    for name, tensor in _load(path, "meta").items():
        start = (
            getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if tensor.layout == torch.strided else None
        )
        if start is None or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None
        start += tensor.storage_offset() * tensor.element_size()
        if start + tensor.nbytes > file.size_bytes:
            return None
        extents = [engine.file_extent(file, start, tensor.nbytes)]
        origins[name] = Origin.in_place(tensor.shape, engine.StorageFormat(engine_dtype(tensor.dtype)), extents)
    return origins


def _files_of(entry: engine.CheckpointEntry) -> list[tuple[Path, list[str]]]:
    if not entry.is_index:
        return [(entry.path, [])]
    files = [(entry.path.with_name(shard.file_name), shard.tensor_names) for shard in engine.read_index(entry.path)]
    for path, _ in files:
        engine.check_not_an_impostor(path)
    return files


def _check_holds(path: Path, promised: list[str], found: dict[str, Any]) -> None:
    if absent := [name for name in promised if name not in found]:
        raise CheckpointError(
            engine.printable(f"{path} does not match its index: '{absent[0]}' is missing. Download both again.")
        )


def read_pickles(entry: engine.CheckpointEntry) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path, promised in _files_of(entry):
        found = _load(path, "cpu")
        _check_holds(path, promised, found)
        tensors = found | tensors | {name: found[name] for name in promised}
    return tensors


def open_pickles(entry: engine.CheckpointEntry) -> dict[str, Origin]:
    """A file that cannot be read in place is loaded whole."""
    origins: dict[str, Origin] = {}
    for path, promised in _files_of(entry):
        found = _in_place(path) if _can_be_read_in_place(path) else None
        if found is None:
            found = {name: Origin.of_tensor(tensor) for name, tensor in _load(path, "cpu").items()}
        _check_holds(path, promised, found)
        origins = found | origins | {name: found[name] for name in promised}
    return origins
