"""Saving a whole model: ordinary, streamed or sharded."""

import collections
import json
import weakref
from pathlib import Path
from typing import Any

import torch

from headrace._native import DTypeLike, PathLike, Size, engine, path_argument, storage_argument, torch_dtype
from headrace.checkpoints.writing import Outgoing, as_shown, as_stored, split_ties, write
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading import adapters
from headrace.loading.conventions import Conventions
from headrace.loading.files import read_json_object
from headrace.loading.hub_files import ADAPTER_CONFIG
from headrace.loading.libraries import conventions_of
from headrace.loading.originals import added_names, original_checkpoint, original_dtype
from headrace.streaming.install import described
from headrace.streaming.loans import state_with_values
from headrace.training.exports import consolidated_models, export, ranks_sharing
from headrace.training.trainer import Engine


def _main_dtype(tensors: dict[str, Outgoing], original: torch.dtype | None) -> torch.dtype | None:
    """The dtype that most values are saved in, or `original` if that is one that nothing computes in.

    Values in blocks count as the `original` dtype too.
    """
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for each in tensors.values():
        dtype = original if each.format.is_blocks else torch_dtype(each.format.dtype)
        if each.origin.dtype.is_floating_point and dtype is not None:
            counts[dtype] += each.origin.shape.numel()
    return next((dtype for dtype, _ in counts.most_common(1) if dtype.itemsize > 1), original)


def plain_wrappers() -> tuple[type, ...]:
    """The classes that hold a model, with weights that can be read, as their `module`."""
    return torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel, Engine


def _unwrapped(model: Any) -> torch.nn.Module:
    if isinstance(model, plain_wrappers()):
        return _unwrapped(model.module)  # type: ignore[attr-defined]
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _check_nothing_overrides(folder: Path, conventions: Conventions) -> None:
    """Some files change what loads from a folder, though they are no part of its checkpoint."""
    label = engine.printable(str(folder))
    for name in conventions.extra_files():
        if (folder / name).exists():
            raise CheckpointError(
                f"{label} holds {name}, whose tensors would be loaded in place of the saved ones. Use another folder."
            )


def _own_adapter_config(folder: Path, model: torch.nn.Module) -> dict[str, str]:
    """The configuration of the model's own adapter. The engine refuses to save beside one that a save omits."""
    if not (hasattr(model, "peft_config") and adapters.adapter_in(folder)):
        return {}
    return {ADAPTER_CONFIG: json.dumps(read_json_object(folder / ADAPTER_CONFIG), indent=2)}


def _sensitivities(
    conventions: Conventions, unique: dict[str, torch.Tensor], ties: dict[str, str], storage: engine.DType | None
) -> dict[int, engine.Sensitivity]:
    """By the id of each tensor that must not be narrowed as its own shape and name would allow."""
    model = conventions.model
    kept, sensitivities = {name for name, _ in model.named_buffers()}, {}
    if storage is None:
        kept |= added_names(model, unique)
    names = {name: [name] for name in unique}
    for alias, home in ties.items():
        names[home].append(alias)
    for name, tensor in unique.items():
        if name in kept or conventions.is_kept_wide(name):
            sensitivities[id(tensor)] = engine.Sensitivity.keep_wide
        elif len(names[name]) > 1:
            sensitivities[id(tensor)] = engine.sensitivity_of(described(model, names[name], tensor.shape))
    return sensitivities


def _outgoing(
    conventions: Conventions,
    state: dict[str, torch.Tensor],
    base_names: dict[str, str],
    storage: engine.DType | None,
    is_as_shown: bool,
) -> tuple[dict[str, Outgoing], dict[str, str]]:
    """The entries of `state` that have `base_names`, and their ties, as the checkpoint should have them."""
    unique, own_ties = split_ties({name: state[name] for name in base_names})
    tensors, ties = conventions.for_saving(
        {base_names[name]: tensor for name, tensor in unique.items()},
        {base_names[alias]: base_names[home] for alias, home in own_ties.items()},
    )
    if is_as_shown:
        return as_shown(tensors), ties
    found, usual = _sensitivities(conventions, unique, own_ties, storage), engine.Sensitivity.none
    return as_stored(tensors, storage, lambda x: found.get(id(x), usual), original_dtype(conventions.model)), ties


def save(
    model: torch.nn.Module,
    folder: PathLike,
    *,
    max_shard_size: Size = "5GB",
    variant: str | None = None,
    storage_dtype: DTypeLike | None = None,
) -> None:
    """Writes a model's weights, and its configuration if it is of transformers or diffusers.

    Streamed weights pass through in panels, and are written as they rest unless `storage_dtype` is given. `folder` may
    be the one that they stream from. A crash leaves the old checkpoint or the new one, whole. For a sharded model it
    is collective, and rank 0 writes.

    A model from a quantized checkpoint is saved as that was, unless a tensor has changed. Then it is saved in the dtype
    that it had before it was quantized.
    """
    storage = storage_argument(storage_dtype)
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"save takes a module, not a {type(model).__name__}. For tensors, use save_state_dict.")
    _save(_unwrapped(model), None, folder, max_shard_size, variant, storage)


def _save(
    model: torch.nn.Module,
    given: dict[str, torch.Tensor] | None,
    folder: PathLike,
    max_shard_size: Size,
    variant: str | None,
    storage: engine.DType | None = None,
    is_as_shown: bool = False,
) -> None:
    """`given` is a state dict to save in place of the model's own. The call is then not collective.

    With `is_as_shown` each tensor is written in the dtype that it shows, as the libraries do, however it rests.
    """
    conventions = conventions_of(model)
    with_adapter = adapters.has_applied_adapter(model)
    _check_nothing_overrides(path_argument(folder), conventions)
    state = state_with_values(model) if given is None else given
    base_names = adapters.base_names(model, state) if with_adapter else {name: name for name in state}
    original, path = original_checkpoint(model), path_argument(folder)
    was_quantized = original_dtype(model) is not None
    may_be_original = storage is None and given is None
    if may_be_original and original and original.describes({base: state[name] for name, base in base_names.items()}):
        outgoing, ties, metadata = original.tensors(), original.ties, original.metadata
        companions = original.declared_in(conventions.companions(original_dtype(model)))
    else:
        (outgoing, ties), metadata = _outgoing(conventions, state, base_names, storage, is_as_shown), {}
        companions = conventions.companions(_main_dtype(outgoing, original_dtype(model)))
        if was_quantized:
            companions = engine.undeclared(path, companions, variant or "")
    companions |= _own_adapter_config(path, model)

    def write_all() -> None:
        write(folder, outgoing, max_shard_size, variant, conventions.stem, ties, companions, metadata)
        if was_quantized and not variant:
            engine.remove_declaring_files(path, companions)

    if given is None and (ranks := ranks_sharing(model)):
        export(model, ranks, write_all, "headrace.save")
    else:
        write_all()
    if with_adapter:
        adapters.save_adapter(model, folder)


class SavePretrained:
    """Stands in for a library's own method, which would hold a whole shard in memory, in the compute dtype.

    The library's method still saves adapters, a `state_dict` with other entries, and whatever takes further options.
    """

    _is_as_shown = False

    def __init__(self, model: torch.nn.Module) -> None:
        # A cycle would keep a dropped model's budget until the next collection. The twin serves `load(...).save_...`.
        self._model, self._twin = weakref.ref(model), object.__new__(type(model))
        self._twin.__dict__.update({name: value for name, value in model.__dict__.items() if name != "save_pretrained"})

    def _owner(self) -> torch.nn.Module:
        return self._twin if (model := self._model()) is None else model

    def __getstate__(self) -> Any:
        return self._owner(), self._twin

    def __setstate__(self, state: tuple[torch.nn.Module, torch.nn.Module]) -> None:
        self._model, self._twin = weakref.ref(state[0]), state[1]

    def __call__(
        self,
        save_directory: PathLike,
        is_main_process: bool = True,
        *,
        max_shard_size: Size = "5GB",
        variant: str | None = None,
        **others: Any,
    ) -> None:
        model = self._owner()
        usual = {"safe_serialization": True, "save_original_format": True, "push_to_hub": False}
        given = others.get("state_dict")
        # transformers passes over accelerate's function for writing, and diffusers uses it only for pickles.
        is_usual = all(
            x is usual.get(name) for name, x in others.items() if name not in ("state_dict", "save_function")
        )
        is_whole = given is None or given.keys() == model.state_dict(keep_vars=True).keys()
        is_left_to_rank_zero = "state_dict" in others and model in consolidated_models
        if not (is_usual and is_whole) or getattr(model, "_hf_peft_config_loaded", False):
            own: Any = type(model)
            own.save_pretrained(
                model, save_directory, is_main_process, max_shard_size=max_shard_size, variant=variant, **others
            )
        elif is_main_process or (given is None and ranks_sharing(model) and not is_left_to_rank_zero):
            _save(model, given, save_directory, max_shard_size, variant, None, self._is_as_shown or given is not None)


class SavePretrainedAsTheLibrary(SavePretrained):
    """Writes the compute dtype too, for a program that would load the result with the dtype that it names."""

    _is_as_shown = True


def replace_save_pretrained(model: torch.nn.Module, as_the_library: bool = False) -> None:
    home = getattr(getattr(type(model), "save_pretrained", None), "__module__", "")
    if home.startswith(("transformers.", "diffusers.")):
        model.__dict__["save_pretrained"] = (SavePretrainedAsTheLibrary if as_the_library else SavePretrained)(model)
