"""Whole diffusers pipelines. diffusers puts each one together, and its calls for the models are answered by ours."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from headrace import patching
from headrace._native import engine, path_argument
from headrace.checkpoints.reading import open_checkpoint
from headrace.errors import ArgumentError, CheckpointError, HeadraceError, PipelineFoundError, describe
from headrace.loading import single_files
from headrace.loading.files import clean_view
from headrace.loading.hub import Source
from headrace.loading.hub_files import MODEL_INDEX
from headrace.loading.options import unknown_arguments
from headrace.loading.pretrained import Loaders
from headrace.streaming.devices import CPU, device_argument

# What a pipeline's loader takes for itself, beside its components and the arguments of its constructor.
_OF_THE_LOADER = {"custom_pipeline", "custom_revision", "load_connected_pipeline", "use_safetensors", "disable_mmap"}
_OF_THE_LOADER |= {"low_cpu_mem_usage", "offload_state_dict", "config", "original_config"}


def is_model_class(model_class: Any) -> bool:
    """Pipelines are no modules, and transformers' Auto classes have `from_config` but no `from_pipe`."""
    return model_class is not None and not hasattr(model_class, "from_pipe")


def is_for_a_pipeline(path: Path, model_class: Any) -> bool:
    """Whether the caller has named a single file and a pipeline's class."""
    return model_class is not None and not is_model_class(model_class) and path.is_file()


def _from_file(path: Path, source: Source, model_class: Any, options: dict[str, Any]) -> Any:
    import diffusers

    config: Any = options.pop("config", None) or (path.parent if path.with_name(MODEL_INDEX).exists() else None)
    if config is None and model_class is None:
        config = single_files.published_home(open_checkpoint(path).tensors)[1]["pretrained_model_name_or_path"]
    if model_class is None:
        index = diffusers.DiffusionPipeline.load_config(os.fspath(config), **source.hub_options())
        model_class = getattr(diffusers, index["_class_name"])
    given = None if config is None else os.fspath(path_argument(config))
    return model_class.from_single_file(str(path), config=given, **source.hub_options(), **options)


def _from_folder(source: Source, model_class: Any, options: dict[str, Any]) -> Any:
    import diffusers

    loader = (model_class or diffusers.DiffusionPipeline).from_pretrained
    options |= {"variant": source.variant, "trust_remote_code": source.trust_remote_code}
    if source.is_hub_name():
        if source.subfolder:
            raise ArgumentError("diffusers downloads no pipeline from a subfolder. Download it, and give its folder.")
        return loader(source.name, revision=source.revision, **source.hub_options(), **options)
    with clean_view(source.folder()) as clean:
        pipeline = loader(str(clean), **source.hub_options(), **options)
    pipeline.register_to_config(_name_or_path=os.fspath(source.name))
    return pipeline


def load_pipeline(source: Source, model_class: Any, own: dict[str, Any], options: dict[str, Any]) -> Any:
    """`own` are `load`'s arguments for every component, and `options` those for the pipeline's loader."""
    label, path = engine.printable(os.fspath(source.name)), path_argument(source.name)
    if importlib.util.find_spec("diffusers") is None:
        raise CheckpointError(f"{label} is a diffusers pipeline. Run 'pip install diffusers'.")
    asked, options = set(options), dict(options)
    if isinstance(own.get("dtype"), Mapping):  # It has one for each component.
        options["torch_dtype"], own = own["dtype"], own | {"dtype": None}
    try:
        with patching.redirected(Loaders(own, as_the_library=False).redirection):
            if path.is_file():
                pipeline = _from_file(path, source, model_class, options)
            else:
                pipeline = _from_folder(source, model_class, options)
    except PipelineFoundError:  # diffusers looks for a component beside the index if it has no folder.
        raise CheckpointError(
            f"{label} lacks the folder of a model that its {MODEL_INDEX} names. Download it, or pass that component."
        ) from None
    except HeadraceError:
        raise
    except Exception as error:
        remedy = f"Check its {MODEL_INDEX}, that all its components are there, and that diffusers is recent enough."
        if path.is_file():
            remedy = "Pass config=, the name or folder of a pipeline that has the same configuration."
        raise CheckpointError(f"diffusers cannot open the pipeline {label} ({describe(error)}). {remedy}") from error
    unknown = {name for name in asked - _OF_THE_LOADER if options.get(name) is not None and name not in pipeline.config}
    if unknown and not path.is_file():  # diffusers only logs these. For a file, they also go to the components.
        raise unknown_arguments(unknown, type(pipeline))
    device = device_argument(own.get("device"))
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module) and device != CPU:
            torch.nn.Module.to(component, device)
    return pipeline
