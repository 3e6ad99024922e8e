"""Writing a sharded model's whole weights as ordinary files. Rank 0 writes, a part at a time."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.writing import as_shown, identity_of, split_ties, write
from headrace.errors import ArgumentError, CheckpointError, describe
from headrace.streaming.cells import Cell
from headrace.streaming.handle import Handle, StateEntry
from headrace.streaming.views import CellView, origin_of
from headrace.training import signals
from headrace.training.archives import write_archive
from headrace.training.ranks import on_rank_zero
from headrace.training.shards import shard_of

# The names that loaders look for in a folder, and the stem of the safetensors files that each competes with.
_STEMS = {
    ("pytorch_model", ".bin"): engine.TRANSFORMERS_STEM,
    (engine.TRANSFORMERS_STEM, ".safetensors"): engine.TRANSFORMERS_STEM,
    (engine.DIFFUSERS_STEM, ".bin"): engine.DIFFUSERS_STEM,
    (engine.DIFFUSERS_STEM, ".safetensors"): engine.DIFFUSERS_STEM,
}


# Rank 0 has had the weights of these as a state dict since their last step, and saves that without the other ranks.
consolidated_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def ranks_sharing(model: torch.nn.Module) -> engine.Ranks | None:
    """The ranks among which the model's parameters are divided, or None if it is not sharded."""
    return next((shard.ranks for shard in map(shard_of, model.parameters()) if shard is not None), None)


def export(model: torch.nn.Module, ranks: engine.Ranks, action: Callable[[], None], call: str) -> None:
    """Collective. Runs `action` on rank 0 while no step can change the weights."""

    def check_whole() -> None:
        for shard in map(shard_of, model.parameters()):
            if shard is not None and shard.steps is not None:
                shard.steps.check_whole()

    with signals.undisturbed(except_ctrl_c=ranks.size == 1):
        signals.meet(ranks, call, signals.is_interruption())
        ranks.together(check_whole)
        on_rank_zero(ranks, action, call)


def _copy_on_host(tensor: Any) -> Any:
    """That of a sharded parameter rests within its shard's budget, and on the disk beyond that."""
    if not isinstance(tensor, CellView):
        return tensor.detach().to("cpu", copy=True) if torch.is_tensor(tensor) else tensor
    cell = tensor._cell
    weight, _ = cell.store.add_converted(cell.layout, origin_of(tensor).open(), torch.get_num_threads())
    return StateEntry.of(Handle.of_cell(Cell(cell.store, weight, None, None), tensor.dtype))


def copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict that later steps do not change. Tied entries stay tied."""
    keys = {name: identity_of(value) if torch.is_tensor(value) else name for name, value in state.items()}
    copies = {key: _copy_on_host(state[name]) for key, name in {key: name for name, key in keys.items()}.items()}
    return {name: copies[key] for name, key in keys.items()}


def consolidated(model: torch.nn.Module, ranks: engine.Ranks, without_frozen: bool) -> dict[str, Any] | None:
    """Collective. None on all ranks but the first."""
    found: list[dict[str, Any]] = []

    def copy() -> None:
        parameters = model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if without_frozen and not parameter.requires_grad}
        found.append(copied({name: value for name, value in model.state_dict().items() if name not in frozen}))

    export(model, ranks, copy, "consolidating the weights")
    consolidated_models.add(model)
    return found[0] if found else None


def _write_safetensors(state: dict[str, torch.Tensor], folder: Path, stem: str, variant: str, shard_size: str) -> None:
    tensors, ties = split_ties(state)
    write(folder, as_shown(tensors), shard_size, variant, stem, ties)


def _write_aside(state: dict[str, torch.Tensor], path: Path, aside: Path) -> Path:
    if path.suffix == ".safetensors":
        # The writer locks its folder, and `aside` is locked already.
        _write_safetensors(state, aside / "inner", engine.TRANSFORMERS_STEM, "", "1000TB")
        return aside / "inner/model.safetensors"
    try:
        with (aside / "archive").open("wb") as file:
            write_archive(state, file)
            file.flush()
            os.fsync(file.fileno())
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"{engine.printable(str(path))} cannot be written ({describe(error)}). Free some disk space, or choose "
            "another folder."
        ) from None
    return aside / "archive"


def write_one_file(state: dict[str, torch.Tensor], folder: Path, name: str) -> None:
    """If loaders look for this name, they find these weights afterwards, whatever the folder held before."""
    path = folder / name
    if path == folder or path.is_dir():
        raise ArgumentError(f"save_filename is {name!r}, which names a folder. Give a file's name.")
    first, _, variant = path.stem.partition(".")
    stem = _STEMS.get((first, path.suffix))
    if stem is not None and path.suffix == ".safetensors":  # This also retires the shards of an older save.
        _write_safetensors(state, path.parent, stem, variant, "1000TB")
        return
    engine.replace_file(path, lambda aside: _write_aside(state, path, Path(aside)))
    if stem is None:
        return
    # diffusers looks only for its own stem. Other loaders take any, or the file that config.json names.
    chosen = engine.find_checkpoint(path.parent, variant, stem if stem == engine.DIFFUSERS_STEM else "")
    if chosen.path.name == path.name:
        return
    hiding = engine.printable(f"Loaders prefer {chosen.path} to {path.name}")
    if chosen.is_pickle and chosen.stem:
        warnings.warn(f"{hiding}, and it is older. Remove it.", stacklevel=2)
        return
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    _write_safetensors(tensors, path.parent, chosen.stem or stem, variant, "5GB" if chosen.is_index else "1000TB")
    warnings.warn(f"{hiding}, so the new weights have been saved as safetensors too, in its place.", stacklevel=2)
