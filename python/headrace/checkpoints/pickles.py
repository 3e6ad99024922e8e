"""PyTorch's own format. It is only ever read with `weights_only=True`, which runs no code from the file."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace._native import engine, engine_dtype
from headrace.checkpoints.overwriting import keep_from_torch_save
from headrace.checkpoints.state_dicts import weights_in
from headrace.checkpoints.stored import Stored
from headrace.errors import CheckpointError, describe
from headrace.origins import Origin


def _load(path: Path, device: str) -> Mapping[str, Any]:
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
    return weights_in(value, label)


def _can_be_read_in_place(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            orders = [archive.read(name) for name in archive.namelist() if name.endswith("/byteorder")]
            return b"big" not in orders and all(part.compress_type == zipfile.ZIP_STORED for part in archive.infolist())
    except (OSError, zipfile.BadZipFile):
        return False


def _start_of(tensor: torch.Tensor, file: engine.File) -> int | None:
    """None unless the values lie in the file just as they would in memory."""
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    if (storage_start := getattr(tensor.untyped_storage(), "_checkpoint_offset", None)) is None:
        return None
    start: int = storage_start + tensor.storage_offset() * tensor.element_size()
    return start if start + tensor.nbytes <= file.size_bytes else None


def _place_of(tensor: torch.Tensor, file: engine.File) -> Origin:
    start = _start_of(tensor, file)
    assert start is not None
    format = engine.StorageFormat(engine_dtype(tensor.dtype))
    return Origin.in_place(tensor.shape, format, [engine.file_extent(file, start, tensor.nbytes)])


def _in_place(path: Path) -> Stored | None:
    """Loading onto the meta device tells where in the archive each tensor lies."""
    try:
        state = _load(path, "meta")
    except CheckpointError as error:
        if isinstance(error.__cause__, NotImplementedError):  # Quantized tensors have no meta form.
            return None
        raise
    file = engine.File.open(path)
    for value in state.values():
        is_placed = torch.is_tensor(value) and _start_of(value, file) is not None
        if not is_placed and any(map(torch.is_tensor, tree_leaves(value))):
            return None
    keep_from_torch_save(path)
    return Stored.of_state_dict(state, engine.printable(str(path)), lambda tensor: _place_of(tensor, file))


def load_in_place(path: Path, show: Callable[[Origin], torch.Tensor]) -> Any:
    """What `torch.load` gives, with what `show` makes of each tensor's place for that tensor. None if it cannot be."""
    if not _can_be_read_in_place(path):
        return None
    try:
        loaded, file = torch.serialization.load(path, map_location="meta", weights_only=True), engine.File.open(path)
    except pickle.UnpicklingError:  # Whether other objects may be loaded is for the caller to say.
        return None
    if any(torch.is_tensor(each) and _start_of(each, file) is None for each in tree_leaves(loaded)):
        return None
    return tree_map_only(torch.Tensor, lambda tensor: show(_place_of(tensor, file)), loaded)


def _files_of(entry: engine.CheckpointEntry) -> list[tuple[Path, list[str]]]:
    if not entry.is_index:
        return [(entry.path, [])]
    files = [(entry.path.with_name(shard.file_name), shard.tensor_names) for shard in engine.read_index(entry.path)]
    for path, _ in files:
        engine.check_not_an_impostor(path)
    return files


def _check_holds(path: Path, promised: list[str], found: Mapping[str, Any]) -> None:
    if absent := [name for name in promised if name not in found]:
        raise CheckpointError(
            engine.printable(f"{path} does not match its index: '{absent[0]}' is missing. Download both again.")
        )


def read_pickles(entry: engine.CheckpointEntry) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path, promised in _files_of(entry):
        found = {name: each.detach() if torch.is_tensor(each) else each for name, each in _load(path, "cpu").items()}
        _check_holds(path, promised, found)
        tensors = found | tensors | {name: found[name] for name in promised}
    return tensors


def open_pickles(entry: engine.CheckpointEntry) -> Stored:
    """A file that cannot be read in place is loaded whole."""
    whole = Stored({}, declared=engine.declared_in_folder(entry.path.parent), path=entry.path.absolute())
    for path, promised in _files_of(entry):
        part = _in_place(path) if _can_be_read_in_place(path) else None
        if part is None:
            part = Stored.of_state_dict(_load(path, "cpu"), engine.printable(str(path)), Origin.of_tensor)
        _check_holds(path, promised, part.tensors | part.objects)
        whole.tensors = (
            part.tensors | whole.tensors | {name: part.tensors[name] for name in promised if name in part.tensors}
        )
        whole.objects, whole.versions = part.objects | whole.objects, whole.versions or part.versions
    return whole
