"""Training checkpoints. Each rank saves its slices, and the manifest makes them a checkpoint once all have."""

import io
import json
import os
import pickle
import secrets
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from headrace._native import engine
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.writing import Outgoing, write
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.files import read_json_object
from headrace.loading.matching import is_persistent, listed, with_extra_state
from headrace.origins import Origin
from headrace.training.shards import Shard, publish

if TYPE_CHECKING:
    from headrace.training.trainer import Engine

_VERSION = 1
_PREFIX = "slices-"


def _put_whole(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.part")
    with aside.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _checked_tag(tag: object) -> str:
    if (name := str(tag)) in ("", ".", "..", "latest") or "/" in name or not name.isprintable():
        raise ArgumentError(f"The tag {name!r} cannot name a checkpoint's folder. Use a plain word, or none.")
    return name


def _pickled(value: Any) -> torch.Tensor:
    stream = io.BytesIO()
    torch.save(value, stream)
    data = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    try:
        _unpickled(data)
    except pickle.UnpicklingError:
        raise ArgumentError(
            "client_state or the scheduler's state holds objects that could not be loaded safely. Use numbers, "
            "strings, tensors, lists and dictionaries."
        ) from None
    return data


def _unpickled(data: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(data.numpy().tobytes()), weights_only=True)


def _buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in model.named_buffers() if is_persistent(model, name)}


def _own_tensors(trainer: "Engine", client_state: Any) -> dict[str, torch.Tensor]:
    ranks, optimizer = trainer._ranks, trainer.optimizer
    tensors = {f"buffer/{name}": tensor for name, tensor in _buffers(trainer.module).items()}
    for shard in trainer._shards:
        first, end = (edge - shard.first for edge in engine.owned_range(shard.shape, ranks.rank, ranks.size))
        tensors[f"weight/{shard.name}"] = shard.master[first:end]
        for key, value in (optimizer.state.get(shard.master, {}) if optimizer else {}).items():
            if value is not None:
                value = torch.as_tensor(value)
                tensors[f"{'slice' if value.dim() else 'scalar'}/{key}/{shard.name}"] = (
                    value[first:end] if value.dim() else value
                )
    groups = (
        [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups] if optimizer else []
    )
    scheduler = trainer.lr_scheduler.state_dict() if trainer.lr_scheduler else None
    extras = {key: module.get_extra_state() for key, module in with_extra_state(trainer.module).items()}
    objects = {"groups": groups, "scheduler": scheduler, "extra_state": extras, "client_state": client_state}
    return tensors | {"objects": _pickled(objects)}


def save(trainer: "Engine", root: Path, tag: object, client_state: Any, save_latest: bool) -> None:
    ranks, tag = trainer._ranks, _checked_tag(tag)
    ranks.meet(f"save_checkpoint with the tag {tag}")
    folder, is_first = root / tag, ranks.rank == 0
    slices = folder / ranks.links.share(_PREFIX + secrets.token_hex(6))[0]

    def write_own() -> None:
        outgoing = {name: Outgoing.of(tensor) for name, tensor in _own_tensors(trainer, client_state).items()}
        write(slices / f"rank-{ranks.rank}", outgoing, "1TB", None)

    def commit() -> None:
        if unseen := [rank for rank in range(ranks.size) if not (slices / f"rank-{rank}").is_dir()]:
            raise CheckpointError(
                f"Rank 0 does not see what rank {unseen[0]} saved in {root}. Use a folder that all share."
            )
        scaler = {name: getattr(trainer._scaler, name) for name in ("scale", "good_steps", "overflows")}
        manifest = {"version": _VERSION, "slices": slices.name, "world_size": ranks.size, "loss_scaler": scaler}
        manifest |= {name: getattr(trainer, name) for name in ("global_steps", "global_samples", "skipped_steps")}
        manifest["shapes"] = {shard.name: list(shard.shape) for shard in trainer._shards}
        _put_whole(folder / "manifest.json", json.dumps(manifest, indent=1))
        if save_latest:
            _put_whole(root / "latest", tag)
        for old in set(folder.glob(_PREFIX + "*")) - {slices}:
            shutil.rmtree(old)

    try:
        ranks.together(write_own)
    except Exception:
        if is_first:
            shutil.rmtree(slices, ignore_errors=True)
        raise
    ranks.together(commit if is_first else lambda: None)


class _Saved:
    """A checkpoint, of any number of ranks."""

    def __init__(self, folder: Path, trainer: "Engine") -> None:
        self._label = engine.printable(str(folder))
        self.manifest = manifest = read_json_object(folder / "manifest.json")
        if manifest.get("version") != _VERSION:
            raise CheckpointError(
                f"{self._label} has version {manifest.get('version')!r}, and this release reads {_VERSION}. "
                "Upgrade headrace."
            )
        kinds = {"slices": str, "shapes": dict, "loss_scaler": dict} | dict.fromkeys(
            ("world_size", "global_steps", "global_samples", "skipped_steps"), int
        )
        if wrong := [key for key, kind in kinds.items() if not isinstance(manifest.get(key), kind)]:
            raise CheckpointError(f"The manifest of {self._label} has no valid {wrong[0]!r}. Use another checkpoint.")
        own = {shard.name: list(shard.shape) for shard in trainer._shards}
        if differing := [name for name in own | manifest["shapes"] if own.get(name) != manifest["shapes"].get(name)]:
            raise CheckpointError(
                f"{self._label} and the model differ in {listed(differing)}. Use the model that it was saved from."
            )
        slices = folder / Path(manifest["slices"]).name
        self.files = [
            open_checkpoint(slices / f"rank-{rank}").tensors for rank in range(max(manifest["world_size"], 1))
        ]
        self.own = self.files[trainer._ranks.rank % len(self.files)]

    def origin(self, file: dict[str, Origin], key: str, shape: Any) -> Origin:
        if key not in file or file[key].shape != shape:
            raise CheckpointError(
                f"{self._label} lacks {listed([key])}, or has it in another shape. Use another checkpoint."
            )
        return file[key]

    def read_slice(self, key: str, shard: Shard) -> torch.Tensor:
        pieces = []
        for rank, file in enumerate(self.files):
            first, end = engine.owned_range(shard.shape, rank, len(self.files))
            origin, start = self.origin(file, key, (end - first,)), max(first, shard.first)
            count = max(0, min(end, shard.end) - start)
            pieces.append(
                origin._read(origin.open(), start - first, count) if count else torch.empty(0, dtype=origin.dtype)
            )
        return torch.cat(pieces)


def load(
    trainer: "Engine", root: Path, tag: object, with_optimizer: bool, with_scheduler: bool
) -> tuple[str | None, Any]:
    ranks, optimizer = trainer._ranks, trainer.optimizer
    ranks.meet("load_checkpoint")
    if tag is None:
        latest = root / "latest"
        tag = ranks.links.share(
            ranks.together(lambda: latest.read_text("utf-8-sig").strip() if latest.exists() else None)
        )[0]
        if tag is None:
            return None, None
    folder = root / _checked_tag(tag)
    saved: _Saved = ranks.together(lambda: _Saved(folder, trainer))
    state_keys: dict[str, list[list[str]]] = {}
    for kind, key, name in (name.split("/", 2) for name in saved.own if name.startswith(("slice/", "scalar/"))):
        state_keys.setdefault(name, []).append([kind, key])

    def read_own() -> Any:
        buffers = [
            (tensor, saved.origin(saved.own, f"buffer/{name}", tensor.shape))
            for name, tensor in _buffers(trainer.module).items()
        ]
        objects = _unpickled(saved.own["objects"].read())
        for tensor, origin in buffers:
            tensor.copy_(origin.read())
        for shard in trainer._shards:
            shard.own.copy_(shard.master.copy_(saved.read_slice(f"weight/{shard.name}", shard)))
            if optimizer and with_optimizer:
                optimizer.state.pop(shard.master, None)
                for kind, key in state_keys.get(shard.name, ()) if shard.master in trainer._trained else ():
                    name = f"{kind}/{key}/{shard.name}"
                    optimizer.state[shard.master][key] = (
                        saved.read_slice(name, shard) if kind == "slice" else saved.own[name].read()
                    )
        return objects

    objects = ranks.together(read_own)
    publish(ranks, trainer._shards)
    trainer.zero_grad()
    for key, module in with_extra_state(trainer.module).items():
        if key in objects["extra_state"]:
            module.set_extra_state(objects["extra_state"][key])
    if optimizer and with_optimizer:
        for group, values in zip(optimizer.param_groups, objects["groups"], strict=False):
            group.update(values)
        for name, value in saved.manifest["loss_scaler"].items() if trainer._scaler.is_dynamic else ():
            setattr(trainer._scaler, name, value)
    if trainer.lr_scheduler and with_scheduler and objects["scheduler"] is not None:
        trainer.lr_scheduler.load_state_dict(objects["scheduler"])
    for name in ("global_steps", "global_samples", "skipped_steps") if with_optimizer or with_scheduler else ():
        setattr(trainer, name, saved.manifest[name])
    trainer.micro_steps = trainer.global_steps * trainer.gradient_accumulation_steps()
    return str(folder), objects["client_state"]
