"""diffusers' models in one file, which has no configuration, and often the names of the model's original code."""

import dataclasses
import importlib.util
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.quantized import quantization_of
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, CheckpointError, describe
from headrace.loading.conventions import DiffusersConventions
from headrace.loading.files import read_json_object
from headrace.loading.for_diffusers import read_config
from headrace.loading.hub import Source
from headrace.origins import Origin
from headrace.rearranging import StandIn, StandInSource

# Where the original code of Stable Diffusion and its successors keeps the denoiser, and the autoencoder.
_DENOISER, _AUTOENCODERS = "model.diffusion_model.", ("first_stage_model.", "vae.")


def holds_a_pipeline(names: Collection[str]) -> bool:
    return all(any(name.startswith(prefix) for name in names) for prefix in (_DENOISER, _AUTOENCODERS))


def stand_ins_for(tensors: dict[str, Origin]) -> dict[str, torch.Tensor]:
    """The floating-point ones all show one dtype, so that they can be joined."""
    sources = {name: StandInSource(x, x.dtype, may_be_read=True) for name, x in tensors.items()}
    return {name: StandIn.of(x, torch.float32 if x.dtype.is_floating_point else x.dtype) for name, x in sources.items()}


def origin_behind(tensor: torch.Tensor) -> Origin:
    return tensor.origin() if isinstance(tensor, StandIn) else Origin.of_tensor(tensor.detach())


def file_named(name: Any, options: dict[str, Any]) -> Path:
    """The local file for what `from_single_file` is given: a path, or the address of a file on the Hub."""
    from diffusers.loaders.single_file_utils import _extract_repo_id_and_weights_name
    from huggingface_hub import hf_hub_download

    if not isinstance(name, str | os.PathLike):
        raise ArgumentError("Its tensors are given in place of a file, and are in memory already.")
    if os.path.isfile(name):
        return Path(name)
    hub = {key: options[key] for key in ("revision", "token", "cache_dir", "local_files_only") if options.get(key)}
    try:
        return Path(hf_hub_download(*_extract_repo_id_and_weights_name(os.fspath(name)), **hub))
    except Exception as error:
        raise CheckpointError(
            f"'{engine.printable(os.fspath(name))}' is no file, here or on the Hub ({describe(error)}). Check it."
        ) from error


def published_home(tensors: dict[str, Origin]) -> tuple[str, dict[str, str]]:
    """The kind of model that diffusers takes a file for, and where it looks for that one's configuration."""
    from diffusers.loaders import single_file_utils

    kind = single_file_utils.infer_diffusers_model_type(stand_ins_for(tensors))
    return kind, single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]


def _conversions_of(model_class: type) -> dict[str, Any]:
    from diffusers.loaders import single_file_model as loader

    name = loader._get_single_file_loadable_mapping_class(model_class)
    return {} if name is None else loader.SINGLE_FILE_LOADABLE_CLASSES[name]


def configuration_of(path: Path, tensors: dict[str, Origin], model_class: Any, source: Source) -> dict[str, Any]:
    """That of a config.json beside the file, or else of the published model that diffusers takes it for."""
    beside = path.with_name("config.json")
    if beside.exists() and ("_class_name" in (config := read_json_object(beside)) or model_class is not None):
        return config
    if beside.exists() and not engine.is_gguf_file(path):
        raise CheckpointError(
            f"'{engine.printable(str(path))}' is not a folder. Give the folder that holds config.json."
        )
    label, remedy = engine.printable(str(path)), "If it is a diffusers model, put its config.json beside the file."
    if importlib.util.find_spec("diffusers") is None:
        raise CheckpointError(f"{label} is no language model. If it is a diffusers model, run 'pip install diffusers'.")
    kind, home = published_home(tensors)
    is_unet = any(name.endswith("input_blocks.0.0.weight") for name in tensors)
    # diffusers takes whatever it does not recognise for Stable Diffusion 1.
    if kind == "v1" and not is_unet and not hasattr(model_class, "from_single_file"):
        raise CheckpointError(f"{label} is neither a language model nor one that diffusers recognises. {remedy}")
    repository = home["pretrained_model_name_or_path"]
    by_class = _conversions_of(model_class).get("default_subfolder") if model_class else None
    subfolder = by_class or home.get("subfolder") or ("unet" if is_unet else "transformer")
    try:
        return read_config(repository, subfolder, source)
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{label} has no configuration, and {subfolder}/config.json of '{repository}' cannot be downloaded "
            f"({describe(error)}). Get access to that repository, or put the config.json beside the file."
        ) from error


def _is_of_diffusers(model: Any) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__)


def has_original_names(model: Any, tensors: dict[str, Origin]) -> bool:
    """Whether a diffusers model would miss tensors that its class's converter may find under other names."""
    if not _is_of_diffusers(model):
        return False
    found, own = DiffusersConventions(model).rename(tensors).keys(), model.state_dict(keep_vars=True).keys()
    return not (own <= found or found <= own)


def under_own_names(model: Any, tensors: dict[str, Origin], label: str) -> dict[str, Origin]:
    """Runs diffusers' converter for the model's class on stand-ins, so that rows which it only moves stay in place."""
    if not _is_of_diffusers(model):
        return tensors
    bare = {name.removeprefix(_DENOISER): origin for name, origin in tensors.items()}
    if bare.keys() >= model.state_dict(keep_vars=True).keys():
        return bare
    if (convert := _conversions_of(type(model)).get("checkpoint_mapping_fn")) is None:
        return tensors
    try:
        with torch.inference_mode(False), torch.no_grad():
            stand_ins = stand_ins_for(tensors)
            unchanged = {id(stand_ins[name]): origin for name, origin in tensors.items()}
            made = convert(config=dict(model.config), checkpoint=dict(stand_ins))
    except Exception as error:
        raise CheckpointError(
            f"The tensors of {engine.printable(label)} cannot be given {type(model).__name__}'s names "
            f"({describe(error)}). Check that the file and the configuration are of the same model."
        ) from error
    return {name: unchanged.get(id(x)) or origin_behind(x) for name, x in made.items()}


def for_model(model: Any, stored: Stored, label: str) -> Stored:
    """A file's tensors under the names that suit the model. Quantized ones get theirs when they are decoded."""
    if quantization_of(stored) is not None or not has_original_names(model, stored.tensors):
        return stored
    return dataclasses.replace(stored, tensors=under_own_names(model, stored.tensors, label))
