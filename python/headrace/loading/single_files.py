"""diffusers' models in one file, which has no configuration, and often the names of the model's original code."""

from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.errors import CheckpointError, describe
from headrace.loading.conventions import DiffusersConventions
from headrace.loading.files import read_json_object
from headrace.loading.hub import Source
from headrace.origins import Origin
from headrace.rearranging import StandIn, StandInSource

_COMFYUI_PREFIX = "model.diffusion_model."


def _stand_ins(tensors: dict[str, Origin]) -> dict[str, torch.Tensor]:
    """The floating-point ones all show one dtype, so that they can be joined."""
    return {
        name: StandIn.of(StandInSource(x, x.dtype), torch.float32 if x.dtype.is_floating_point else x.dtype)
        for name, x in tensors.items()
    }


def _conversions_of(model_class: type) -> dict[str, Any]:
    from diffusers.loaders import single_file_model as loader

    name = loader._get_single_file_loadable_mapping_class(model_class)
    return {} if name is None else loader.SINGLE_FILE_LOADABLE_CLASSES[name]


def configuration_of(path: Path, tensors: dict[str, Origin], model_class: Any, source: Source) -> dict[str, Any]:
    """That of a config.json beside the file, or else of the published model that diffusers takes it for."""
    beside = path.with_name("config.json")
    if beside.exists() and ("_class_name" in (config := read_json_object(beside)) or model_class is not None):
        return config
    label, remedy = engine.printable(str(path)), "If it is a diffusers model, put its config.json beside the file."
    try:
        import diffusers
        from diffusers.loaders import single_file_utils
    except ImportError:
        raise CheckpointError(
            f"{label} is no language model. If it is a diffusers model, run 'pip install diffusers'."
        ) from None
    recognising: Any = single_file_utils
    kind = recognising.infer_diffusers_model_type(_stand_ins(tensors))
    is_unet = any(name.endswith("input_blocks.0.0.weight") for name in tensors)
    # diffusers takes whatever it does not recognise for Stable Diffusion 1.
    if kind == "v1" and not is_unet:
        raise CheckpointError(f"{label} is neither a language model nor one that diffusers recognises. {remedy}")
    home = recognising.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]
    repository = home["pretrained_model_name_or_path"]
    by_class = _conversions_of(model_class).get("default_subfolder") if model_class else None
    subfolder = by_class or home.get("subfolder") or ("unet" if is_unet else "transformer")
    try:
        reader: Any = diffusers.UNet2DModel  # Every model's class reads any config.json.
        return dict(
            reader.load_config(
                repository,
                subfolder=subfolder,
                token=source.token,
                cache_dir=source.cache_dir,
                local_files_only=source.local_files_only,
            )
        )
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
    bare = {name.removeprefix(_COMFYUI_PREFIX): origin for name, origin in tensors.items()}
    if bare.keys() >= model.state_dict(keep_vars=True).keys():
        return bare
    if (convert := _conversions_of(type(model)).get("checkpoint_mapping_fn")) is None:
        return tensors
    try:
        with torch.inference_mode(False), torch.no_grad():
            stand_ins = _stand_ins(tensors)
            unchanged = {id(stand_ins[name]): origin for name, origin in tensors.items()}
            made = convert(config=dict(model.config), checkpoint=dict(stand_ins))
    except Exception as error:
        raise CheckpointError(
            f"The tensors of {engine.printable(label)} cannot be given {type(model).__name__}'s names "
            f"({describe(error)}). Check that the file and the configuration are of the same model."
        ) from error
    return {
        name: unchanged.get(id(x)) or (x.origin() if isinstance(x, StandIn) else Origin.of_tensor(x))
        for name, x in made.items()
    }
