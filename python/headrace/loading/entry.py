"""`load` and `stream`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from headrace._native import DTypeLike, PathLike, Size, engine, path_argument
from headrace.budget import Budget
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.state_dicts import origin_in_state_dict, weights_in
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.adapters import Adapter, AdapterArgument, adapter_beside, locate
from headrace.loading.building import build
from headrace.loading.conventions import Conventions
from headrace.loading.files import read_json_object
from headrace.loading.filling import fill, offer_to
from headrace.loading.from_gguf import build_from_gguf, stored_for
from headrace.loading.hooks import restored_after_an_error
from headrace.loading.hub import Source
from headrace.loading.hub_files import refuse_only_gguf
from headrace.loading.libraries import conventions_of
from headrace.loading.matching import check_has_shapes
from headrace.loading.offloaded import check_not_offloaded
from headrace.loading.saving import replace_save_pretrained
from headrace.loading.tokenizers import note_home
from headrace.regions.compiling import compile_regions
from headrace.streaming.install import Settings
from headrace.streaming.views import origin_of

Model = TypeVar("Model", bound=torch.nn.Module)


def _add_extra_files(stored: Stored, folder: Path, conventions: Conventions) -> None:
    for name in conventions.extra_files():
        if os.path.lexists(folder / name):
            stored.tensors |= open_checkpoint(folder / name).tensors


def _build_from_folder(folder: Path, source: Source, settings: Settings, model_class: Any) -> tuple[Any, Stored]:
    """The model without its weights, and those."""
    if (folder / "model_index.json").exists() and not (folder / "config.json").exists():
        raise CheckpointError(
            f"{engine.printable(str(folder))} is a diffusers pipeline, not one model. Choose a subfolder, such as "
            "'unet' or 'transformer'."
        )
    if not (folder / "config.json").exists() and os.access(folder, os.R_OK):
        refuse_only_gguf(folder, os.listdir(folder))
    config = read_json_object(folder / "config.json")
    engine.check_quantization(folder)
    diffusers_own = "_class_name" in config and any(folder.glob(f"{engine.DIFFUSERS_STEM}*"))
    stored = open_checkpoint(folder, source.variant, engine.DIFFUSERS_STEM if diffusers_own else "")
    if "config.json" in stored.pending_files:
        config = read_json_object(stored.pending_files["config.json"])
    settings.follow_checkpoint(stored.tensors.values(), config.get("dtype") or config.get("torch_dtype"))
    label = engine.printable(str(folder / "config.json"))
    model = build(folder, config, stored, source, model_class, settings.dtype or torch.float32, label)
    _add_extra_files(stored, folder, conventions_of(model))
    return model, stored


def load_located(path: Path, source: Source, settings: Settings, model_class: Any, adapter_folder: Path | None) -> Any:
    adapter = Adapter(adapter_folder) if adapter_folder else None
    model, stored = (_build_from_folder if path.is_dir() else build_from_gguf)(path, source, settings, model_class)
    if adapter:
        adapter.check_can_go_on(model)
    conventions = conventions_of(model)
    check_has_shapes(model)
    # Neither library's from_pretrained runs the hooks of load_state_dict.
    offer = offer_to(conventions, stored, str(path), runs_hooks=False)
    fill(conventions, offer, settings, runs_hooks=False, spare=adapter.replacements() if adapter else None)
    if path.is_dir():
        conventions.finish_loading(path, source.trust_remote_code)
    if adapter:
        adapter.apply_to(model)
    replace_save_pretrained(model)
    note_home(model, source, path, adapter_folder)
    return model.eval()


def load(
    source: PathLike,
    *,
    budget: Size | Budget | None = None,
    host_budget: Size | Budget | None = None,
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
    adapter: AdapterArgument = None,
    gguf_file: PathLike | None = None,
    exact: bool = False,
) -> Any:
    """Opens a transformers or diffusers model, by Hub name or folder, with at most `budget` of its weights in memory.

    The result is the library's own class, in evaluation mode. `budget` is bytes, text such as "200MB" or "50%", or a
    `Budget` that models share. Those with none share what the machine has free. `dtype` is what the model computes in
    (float32), and `storage_dtype` what its weights rest in (the file's). `io` is "auto", "direct" or "cached".
    `compile` applies `compile_regions`.

    `device` is by default the accelerator, if there is one. `budget` is then on it, `host_budget` is the memory between
    it and the disk, and `dtype` defaults to the file's.

    A tensor that the checkpoint lacks is an error, unless `allow_missing` lets the model initialise it.

    `adapter` is a peft adapter to apply, by Hub name or folder. By default it is the one in `source`, which may also
    be an adapter alone. With False none is applied.

    `source` may also be a GGUF file, or a repository or folder in which `gguf_file` names one. Where no gradient is
    needed, products with its quantized weights round their activations to 8 bits, unless `exact` is true.
    """
    settings = Settings.of(budget, host_budget, dtype, storage_dtype, device, io, offload_dir, allow_missing, exact)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"load takes a name or a folder, not a {type(source).__name__}. For a model, use stream.")
    where = Source(source, variant, subfolder, revision, token, cache_dir, local_files_only, trust_remote_code)
    where, path, adapter_folder = locate(where, adapter, gguf_file)
    model = load_located(path, where, settings, model_class, adapter_folder)
    return compile_regions(model) if compile else model


def stream(
    model: Model,
    checkpoint: PathLike | Mapping[str, torch.Tensor] | None = None,
    *,
    budget: Size | Budget | None = None,
    host_budget: Size | Budget | None = None,
    dtype: DTypeLike | None = None,
    storage_dtype: DTypeLike | None = None,
    device: Any = None,
    io: str = "auto",
    offload_dir: PathLike | None = None,
    allow_missing: bool = False,
    exact: bool = False,
) -> Model:
    """Makes any module keep at most `budget` of its weights in memory, and returns it.

    `checkpoint` is a safetensors or GGUF file, an index, a folder or a state dict. Without one the model keeps its own
    values, and those that exceed the budget go to `offload_dir`. The other arguments are as for `load`. After an error
    the model is unchanged. With a checkpoint, the model's hooks for `load_state_dict` run.
    """
    settings = Settings.of(budget, host_budget, dtype, storage_dtype, device, io, offload_dir, allow_missing, exact)
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"stream takes a module, not a {type(model).__name__}. For a name or a folder, use load.")
    check_has_shapes(model)
    check_not_offloaded(model, settings.device)
    conventions, adapter = conventions_of(model), None
    if checkpoint is None:
        stored, label = None, ""
    elif isinstance(checkpoint, Mapping):
        label = "The state dict"
        stored = Stored.of_state_dict(weights_in(checkpoint, label), label, origin_in_state_dict)
    elif engine.is_gguf_file(path_argument(checkpoint)):
        stored, label = stored_for(model, engine.Checkpoint.open(path_argument(checkpoint))), os.fspath(checkpoint)
    else:
        stored, label = open_checkpoint(checkpoint), os.fspath(checkpoint)
        _add_extra_files(stored, path_argument(checkpoint), conventions)
        adapter = adapter_beside(checkpoint, model)
    settings.follow_checkpoint(map(origin_of, model.parameters()) if stored is None else stored.tensors.values())
    with restored_after_an_error(model):
        offer = None if stored is None else offer_to(conventions, stored, label, runs_hooks=True)
        fill(conventions, offer, settings, runs_hooks=True, spare=adapter.replacements() if adapter else None)
        if adapter:
            adapter.apply_to(model)
    if offer is not None and offer.decoding:
        conventions.forget_quantization()
    replace_save_pretrained(model)
    return model
