"""Building diffusers' models, and any others with the same `from_config`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from headrace._native import engine, path_argument
from headrace.errors import CheckpointError, describe
from headrace.loading.hub import Source
from headrace.loading.hub_files import CONFIG
from headrace.loading.options import Request, unknown_arguments
from headrace.streaming.empty import init_empty_weights


def read_config(name: str, subfolder: Any, source: Source) -> dict[str, Any]:
    """From a file, a folder or a repository, with the source's options for the Hub."""
    import diffusers

    reader: Any = diffusers.UNet2DModel  # Every model's class reads any config.json.
    return dict(reader.load_config(name, subfolder=subfolder or None, **source.hub_options()))


def _read(given: Any, source: Source) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    inside = "" if path_argument(given).is_file() or (path_argument(given) / CONFIG).exists() else source.subfolder
    return read_config(os.fspath(given), inside, source)


def given_config(request: Request, source: Source) -> dict[str, Any] | None:
    """The configuration that the caller names: itself, its file, or a folder or a repository that holds it."""
    try:
        return None if request.config is None else _read(request.config, source)
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"config= cannot be read ({describe(error)}). Check the name, and subfolder=.") from error


def build(config: dict[str, Any], source: Source, request: Request) -> torch.nn.Module:
    config, model_class = given_config(request, source) or config, request.model_class
    if model_class is None:
        class_name = engine.printable(str(config["_class_name"]))
        try:
            import diffusers
        except ImportError:
            raise CheckpointError(
                f"{class_name} is a diffusers model. Run 'pip install diffusers', or pass its class as model_class."
            ) from None
        model_class = getattr(diffusers, class_name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
            raise CheckpointError(
                f"diffusers {diffusers.__version__} has no model called '{class_name}'. Upgrade it, or pass the class "
                "as model_class."
            )
    with init_empty_weights():
        model = model_class.from_config(config, **request.overrides)
    # diffusers itself passes over names that it does not know.
    if (unknown := request.overrides.keys() - model.config.keys()) and not request.is_from_pretrained:
        raise unknown_arguments(unknown, type(model))
    model.register_to_config(_name_or_path=os.fspath(source.name))
    return model  # type: ignore[no-any-return]
