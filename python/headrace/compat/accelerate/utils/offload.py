"""Offload folders: a file of raw bytes for each tensor, and an index."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from headrace._native import PathLike, engine, engine_dtype, path_argument
from headrace.checkpoints.quantized import decode
from headrace.checkpoints.reading import open_checkpoint
from headrace.compat.accelerate.utils.operations import Device, as_device
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.files import read_json_object
from headrace.origins import Origin
from headrace.streaming.views import CellView

Index = dict[str, dict[str, Any]]


def _write_privately(path: Path, data: Any) -> None:
    """Replaces a file without changing the old one, which a model may still be reading."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    # Always the same name, so that the next offload clears away what a killed one left.
    aside = path.with_name(f".{path.name}.part")
    try:
        aside.unlink(missing_ok=True)
        with open(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        aside.replace(path)
    except OSError as error:
        aside.unlink(missing_ok=True)
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Use another offload folder.") from None


def _data_file(folder: PathLike, name: str) -> Path:
    if "/" in name or "\0" in name:
        raise ArgumentError(f"The tensor name {name!r} cannot be a file's. Rename its module.")
    return path_argument(folder) / f"{name}.dat"


def _index_file(folder: PathLike) -> Path:
    return path_argument(folder) / "index.json"


def offload_weight(weight: torch.Tensor, weight_name: str, offload_folder: PathLike, index: Index | None = None) -> Any:
    values = (weight._values() if isinstance(weight, CellView) else weight.detach().cpu()).contiguous()
    data = values.flatten().view(torch.uint8).numpy() if values.numel() else b""
    _write_privately(_data_file(offload_folder, weight_name), data)
    if index is not None:
        index[weight_name] = {"dtype": str(weight.dtype).removeprefix("torch."), "shape": list(weight.shape)}
    return index


def read_offload_index(folder: PathLike | None) -> Index:
    return read_json_object(path) if folder is not None and (path := _index_file(folder)).exists() else {}


def save_offload_index(index: Index | None, offload_folder: PathLike) -> None:
    """Keeps the entries that are there for other names."""
    if index:
        merged = read_offload_index(offload_folder) | index
        _write_privately(_index_file(offload_folder), json.dumps(merged, indent=2).encode())


def offload_state_dict(save_dir: PathLike, state_dict: Mapping[str, torch.Tensor]) -> None:
    index: Index = {}
    for name, tensor in state_dict.items():
        offload_weight(tensor, name, save_dir, index)
    save_offload_index(index, save_dir)


def _raw_origin(path: PathLike, info: Any) -> Origin:
    label = engine.printable(str(path))
    try:
        format, shape = engine.StorageFormat(engine_dtype(getattr(torch, info["dtype"]))), list(info["shape"])
        needed = engine.stored_bytes(format, shape)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"The offload index has no dtype and shape for {label}. Offload the model again."
        ) from None
    file = engine.File.open(path_argument(path))
    if needed and file.size_bytes != needed:
        raise CheckpointError(
            f"{label} has {file.size_bytes} bytes, and its index says {needed}. Offload the model again."
        )
    return Origin.in_place(shape, format, [engine.file_extent(file, 0, needed)])


def load_offloaded_weight(weight_file: PathLike, weight_info: dict[str, Any]) -> torch.Tensor:
    return _raw_origin(weight_file, weight_info).read()


class OffloadedWeightsLoader(Mapping[str, torch.Tensor]):
    """The tensors of a state dict, and those of an offload folder, which are read when they are asked for."""

    def __init__(
        self,
        state_dict: Mapping[str, torch.Tensor] | None = None,
        save_folder: PathLike | None = None,
        index: Mapping[str, Any] | None = None,
        device: Device | None = None,
    ) -> None:
        if state_dict is None and save_folder is None and index is None:
            raise ArgumentError("There is nowhere to load weights from. Give a state_dict, a save_folder or an index.")
        self.state_dict = {} if state_dict is None else state_dict
        self.save_folder, self.device = save_folder, device
        self.index = read_json_object(_index_file(save_folder)) if index is None and save_folder else index or {}
        self._origins: dict[str, Origin] = {}
        self._checkpoints: dict[tuple[str, bool], dict[str, Origin]] = {}

    def origin(self, key: str) -> Origin:
        """Where an entry of the index rests. Its file stays open from now on."""
        if key not in self._origins:
            info = self.index[key] if isinstance(self.index[key], dict) else {}
            name = str(info.get("weight_name", key))
            if file := info.get("safetensors_file"):
                origin = self._in_checkpoint(str(file), name, decodes=False)
            elif file := info.get("quantized_checkpoint"):
                origin = self._in_checkpoint(str(file), name, decodes=True)
            else:
                origin = _raw_origin(_data_file(self.save_folder or "", key), info)
            self._origins[key] = origin
        return self._origins[key]

    def _in_checkpoint(self, file: str, name: str, decodes: bool) -> Origin:
        if (file, decodes) not in self._checkpoints:
            stored = open_checkpoint(file)
            self._checkpoints[file, decodes] = (decode(stored, file).stored if decodes else stored).tensors
        if name not in self._checkpoints[file, decodes]:
            raise CheckpointError(engine.printable(f"{file} no longer holds '{name}'. Load the model again."))
        return self._checkpoints[file, decodes][name]

    def __getitem__(self, key: str) -> torch.Tensor:
        if key in self.state_dict:
            return self.state_dict[key]
        values, info = self.origin(key).read(), self.index[key]
        dtype = getattr(torch, str(info.get("dtype")), values.dtype)
        return values.to(as_device("cpu" if self.device is None else self.device), dtype)

    def __contains__(self, key: object) -> bool:
        return key in self.state_dict or key in self.index

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.state_dict, *self.index]))

    def __len__(self) -> int:
        return len({*self.state_dict, *self.index})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class PrefixedDataset(Mapping[str, torch.Tensor]):
    """The entries of a mapping whose keys start with `prefix`, without it."""

    def __init__(self, dataset: Mapping[str, torch.Tensor], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> torch.Tensor:
        return self.dataset[self.prefix + key]

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}{key}" in self.dataset

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)
