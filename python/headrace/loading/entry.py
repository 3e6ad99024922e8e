"""`load` and `stream`."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from headrace._native import DTypeLike, PathLike, Size, engine
from headrace.checkpoints.reading import open_checkpoint
from headrace.errors import ArgumentError, CheckpointError, HeadraceError, describe
from headrace.loading import for_diffusers
from headrace.loading.conventions import conventions_of
from headrace.loading.files import clean_view, read_json_object
from headrace.loading.hub import Source
from headrace.loading.matching import match, with_extra_state
from headrace.loading.saving import SavePretrained
from headrace.origins import Origin
from headrace.regions.compiling import compile_regions
from headrace.streaming.cells import origin_of
from headrace.streaming.install import Settings, install

Model = TypeVar("Model", bound=torch.nn.Module)

# As a model class: whichever generates text for the configuration.
GENERATES_TEXT = object()

# While it builds a model, transformers changes the default dtype and patches torch.nn.init, for the whole process.
_building = threading.RLock()


def _build(
    folder: Path, config: dict[str, Any], pending: dict[str, Path], source: Source, model_class: Any, dtype: torch.dtype
) -> Any:
    label, name = engine.printable(str(folder / "config.json")), os.fspath(source.name)
    if "config.json" in pending:
        config = read_json_object(pending["config.json"])
    if config.get("quantization_config"):
        raise CheckpointError(f"{label} describes a quantized model, which headrace does not run. Use the original.")
    try:
        with _building, clean_view(folder, pending) as clean:
            if "_class_name" in config or hasattr(model_class, "register_to_config"):
                if model_class is GENERATES_TEXT:
                    raise ArgumentError(f"{label} describes a diffusers model. Open it in Python, with headrace.load.")
                return for_diffusers.build(config, model_class, name)
            from headrace.loading import for_transformers

            parsed = for_transformers.read_config(clean, source.trust_remote_code)
            if model_class is GENERATES_TEXT:
                model_class = for_transformers.text_class(parsed, label)
            return for_transformers.build(clean, parsed, model_class, dtype, source.trust_remote_code, name)
    except HeadraceError:
        raise
    except Exception as error:
        remedy = "Correct it, upgrade the model's library, or pass model_class."
        if "auto_map" in config and not source.trust_remote_code:
            remedy = "The model brings its own code: if you trust it, allow that with trust_remote_code."
        raise CheckpointError(f"No model can be built from {label} ({describe(error)}). {remedy}") from error


def _fill(model: torch.nn.Module, stored: dict[str, Origin] | None, label: str, settings: Settings) -> None:
    owners = with_extra_state(model)
    states = [(module, stored.pop(key).read()) for key, module in owners.items() if stored and key in stored]
    install(model, match(conventions_of(model), stored, label, settings.dtype, settings.allow_missing), settings)
    for module, state in states:
        module.set_extra_state(state)
    if getattr(getattr(type(model), "save_pretrained", None), "__module__", "").startswith(
        ("transformers.", "diffusers.")
    ):
        model.__dict__["save_pretrained"] = SavePretrained(model)


def load_folder(folder: Path, source: Source, settings: Settings, model_class: Any) -> Any:
    if (folder / "model_index.json").exists() and not (folder / "config.json").exists():
        raise CheckpointError(
            f"{engine.printable(str(folder))} is a diffusers pipeline, not one model. Choose a subfolder, such as "
            "'unet' or 'transformer'."
        )
    config = read_json_object(folder / "config.json")
    own_file = config.get("transformers_weights")
    named = isinstance(own_file, str) and Path(own_file).name == own_file and not source.variant
    diffusers_own = "_class_name" in config and any(folder.glob(f"{engine.DIFFUSERS_STEM}*"))
    stored = open_checkpoint(
        folder / str(own_file) if named else folder, source.variant, engine.DIFFUSERS_STEM if diffusers_own else ""
    )
    settings.follow_checkpoint(stored.tensors.values())
    model = _build(folder, config, stored.pending_files, source, model_class, settings.dtype or torch.float32)
    _fill(model, stored.tensors, str(folder), settings)
    return model.eval()


def load(
    source: PathLike,
    *,
    budget: Size | None = None,
    host_budget: Size | None = None,
    dtype: DTypeLike | None = None,
    storage_dtype: DTypeLike | None = None,
    device: Any = None,
    io: str = "auto",
    offload_dir: PathLike | None = None,
    compile: bool = False,
    model_class: Any = None,
    variant: str | None = None,
    subfolder: PathLike | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
    allow_missing: bool = False,
) -> Any:
    """Opens a transformers or diffusers model, by Hub name or folder, with at most `budget` of its weights in memory.

    The result is the library's own class, in evaluation mode. `budget` is bytes, or text such as "200MB" or "50%"; by
    default it is what the machine has free. `dtype` is what the model computes in (float32), and `storage_dtype` what
    its weights rest in (the file's). `io` is "auto", "direct" or "cached". `compile` applies `compile_regions`.

    `device` is by default the accelerator, if there is one. `budget` is then on it, `host_budget` is the memory between
    it and the disk, and `dtype` defaults to the file's.

    A tensor that the checkpoint lacks is an error, unless `allow_missing` lets the model initialise it.
    """
    settings = Settings.of(budget, host_budget, dtype, storage_dtype, device, io, offload_dir, allow_missing)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"load takes a name or a folder, not a {type(source).__name__}. For a model, use stream.")
    where = Source(source, variant, subfolder, revision, token, cache_dir, local_files_only, trust_remote_code)
    model = load_folder(where.folder(), where, settings, model_class)
    return compile_regions(model) if compile else model


def stream(
    model: Model,
    checkpoint: PathLike | Mapping[str, torch.Tensor] | None = None,
    *,
    budget: Size | None = None,
    host_budget: Size | None = None,
    dtype: DTypeLike | None = None,
    storage_dtype: DTypeLike | None = None,
    device: Any = None,
    io: str = "auto",
    offload_dir: PathLike | None = None,
    allow_missing: bool = False,
) -> Model:
    """Makes any module keep at most `budget` of its weights in memory, and returns it.

    `checkpoint` is a file, an index, a folder or a state dict. Without one the model keeps its own values, and those
    that exceed the budget go to `offload_dir`. The other arguments are as for `load`. After an error the model is
    unchanged.
    """
    settings = Settings.of(budget, host_budget, dtype, storage_dtype, device, io, offload_dir, allow_missing)
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"stream takes a module, not a {type(model).__name__}. For a name or a folder, use load.")
    if checkpoint is None:
        stored, label = None, ""
    elif isinstance(checkpoint, Mapping):
        stored, label = {name: origin_of(tensor) for name, tensor in checkpoint.items()}, "The state dict"
    else:
        stored, label = open_checkpoint(checkpoint).tensors, os.fspath(checkpoint)
    settings.follow_checkpoint(map(origin_of, model.parameters()) if stored is None else stored.values())
    _fill(model, stored, label, settings)
    return model
