"""Building transformers' models without their weights."""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from headrace._native import engine
from headrace.errors import ArgumentError, CheckpointError, describe
from headrace.loading.files import read_json_object
from headrace.loading.hub import Source
from headrace.loading.options import Request, unknown_arguments
from headrace.streaming.empty import init_empty_weights

# These are passed when the model is built, and are no overrides of its configuration.
_OF_THE_BUILD = ("attn_implementation", "experts_implementation")


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    architecture = (config.architectures or [""])[0]
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    for auto_class, reference in remote.items():
        if auto_class.startswith("AutoModel") and str(reference).endswith(f".{architecture}"):
            return getattr(transformers, auto_class)
    found = getattr(transformers, architecture, None) if architecture else None
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return _generating_class(config) if "LMHead" in architecture else transformers.AutoModel


def _generating_class(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def text_class(config: Any, label: str, sees_images: bool) -> Any:
    """A vision-language model is built without its vision if it can be, and no picture is coming."""

    def knows(auto_class: Any) -> bool:
        return type(config) in auto_class._model_mapping or auto_class.__name__ in getattr(config, "auto_map", {})

    auto_class, seeing = _generating_class(config), transformers.AutoModelForImageTextToText
    if knows(seeing) and (sees_images or not knows(auto_class)):
        auto_class = seeing
    elif sees_images and not hasattr(config, "vision_config"):
        raise ArgumentError(f"{label} describes a model that takes no pictures. Leave --image out.")
    saved_as = (config.architectures or ["a model"])[0]
    own = getattr(transformers, saved_as, None)
    if (
        not knows(auto_class)
        or saved_as.endswith("ForMaskedLM")
        or getattr(own, "main_input_name", "input_ids") != "input_ids"
    ):
        raise ArgumentError(
            f"{label} describes {engine.printable(saved_as)}, which does not continue text. Open it in Python, with "
            "headrace.load."
        )
    return auto_class


def _takes(model_class: Any, config: Any) -> bool:
    """A family may have a configuration class of its own, and another family's model classes."""
    mappings = (transformers.MODEL_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    if model_class.config_class is None or isinstance(config, model_class.config_class):
        return True
    relatives = (getattr(mapping.get(type(config), None), "config_class", None) for mapping in mappings)
    return not config.sub_configs and model_class.config_class in relatives


def _generation_config(folder: Path, name: str) -> Any:
    read_json_object(folder / "generation_config.json")
    try:
        return transformers.GenerationConfig.from_pretrained(folder)
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"The generation_config.json of {engine.printable(name)} has a value that transformers refuses "
            f"({describe(error)}). Correct it, or remove the file."
        ) from error


def _is_concrete(model_class: Any) -> bool:
    return isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)


def configure(folder: Path, source: Source, request: Request) -> tuple[Any, dict[str, Any]]:
    """The configuration with the request's overrides, and those of them that are left for the constructor."""
    overrides = {name: value for name, value in request.overrides.items() if name not in _OF_THE_BUILD}
    if isinstance(request.config, transformers.PretrainedConfig):
        return copy.deepcopy(request.config), overrides
    if not isinstance(request.config, str | os.PathLike | None):
        raise ArgumentError(
            f"config is a {type(request.config).__name__}. Give one of transformers' configurations, a name or a path."
        )
    home, hub = (folder, {}) if request.config is None else (request.config, source.hub_options())

    def read(reader: Any, **more: Any) -> tuple[Any, dict[str, Any]]:
        config, unused = reader.from_pretrained(home, return_unused_kwargs=True, **hub, **more, **overrides)
        return config, {name: value for name, value in unused.items() if name in overrides}

    own = request.model_class.config_class if _is_concrete(request.model_class) else None
    if own is not None and request.is_from_pretrained:
        return read(own)
    config, unused = read(transformers.AutoConfig, trust_remote_code=source.trust_remote_code)
    return (config, unused) if own is None or _takes(request.model_class, config) else read(own)


def _named(model_class: type, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The constructor's positional arguments that follow the configuration, by name."""
    _, *others = inspect.signature(model_class).parameters.values()
    names = [each.name for each in others if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(arguments) > len(names):
        raise ArgumentError(f"{model_class.__name__} is given positional arguments that have no names. Name them.")
    return dict(zip(names, arguments, strict=False))


def _construct(model_class: Any, config: Any, source: Source, request: Request, options: dict[str, Any]) -> Any:
    # Under ZeRO-3 transformers would shard random values, and `initialize` shards the streamed ones later.
    # As on its own meta device, constructors that draw values leave the generator where it was.
    with init_empty_weights(), transformers.modeling_utils.set_zero3_state(), torch.random.fork_rng(devices=[]):
        if _is_concrete(model_class):
            return model_class._from_config(config, **_named(model_class, request.model_arguments), **options)
        code = {"code_revision": request.code_revision} if request.code_revision else {}
        return model_class.from_config(config, trust_remote_code=source.trust_remote_code, **code, **options)


def _set_generation_config(model: Any, folder: Path, name: str, request: Request) -> None:
    if request.generation_config is not None:
        model.generation_config = copy.deepcopy(request.generation_config)
        return
    if (folder / "generation_config.json").exists():
        model.generation_config = _generation_config(folder, name)
    elif (folder / "config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(
            folder, config_file_name="config.json", _from_model_config=True
        )
    if _is_concrete(request.model_class):  # An Auto class uses its overrides up on the configuration.
        own = vars(model.generation_config)
        own.update({key: value for key, value in request.overrides.items() if key in own})


def build(
    folder: Path, config: Any, unused: dict[str, Any], source: Source, request: Request, dtype: torch.dtype
) -> Any:
    """`config` and `unused` are what `configure` has returned."""
    model_class = request.model_class or _model_class(config, source.trust_remote_code)
    chosen = {name: request.overrides[name] for name in _OF_THE_BUILD if request.overrides.get(name) is not None}
    try:
        model = _construct(model_class, config, source, request, unused | chosen | {"dtype": dtype})
    except TypeError as error:
        if unknown := [name for name in unused if f"unexpected keyword argument '{name}'" in str(error)]:
            raise unknown_arguments(unknown, model_class) from None
        raise
    name = os.fspath(source.name)
    model.config.name_or_path = model.name_or_path = name
    if model.can_generate():
        _set_generation_config(model, folder, name, request)
    return model
