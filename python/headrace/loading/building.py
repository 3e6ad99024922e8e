"""Building a model without weights, from its configuration, with whichever library it belongs to."""

import dataclasses
import threading
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, CheckpointError, HeadraceError, describe
from headrace.loading import for_diffusers
from headrace.loading.files import clean_view, for_ordinary_layers
from headrace.loading.hub import Source
from headrace.loading.libraries import conventions_of
from headrace.loading.options import Request, check_honoured

# As a model class: whichever generates text for the configuration.
GENERATES_TEXT = object()

# While it builds a model, transformers changes the default dtype and patches torch.nn.init, for the whole process.
_building = threading.RLock()


def build(
    folder: Path,
    config: dict[str, Any],
    stored: Stored,
    source: Source,
    request: Request,
    dtype: torch.dtype,
    label: str,
) -> Any:
    """`config` is the folder's config.json, and `label` names where that came from."""
    model_class = request.model_class
    plain = for_ordinary_layers(config, stored.declared)
    try:
        with _building, clean_view(folder, stored.pending_files, None if plain is config else plain) as clean:
            if "_class_name" in config or hasattr(model_class, "register_to_config"):
                if model_class is GENERATES_TEXT:
                    raise ArgumentError(f"{label} describes a diffusers model. Open it in Python, with headrace.load.")
                return for_diffusers.build(plain, source, request)
            from headrace.loading import for_transformers

            parsed, unused = for_transformers.configure(clean, source, request)
            if model_class is GENERATES_TEXT:
                request = dataclasses.replace(
                    request, model_class=for_transformers.text_class(parsed, label, request.sees_images)
                )
            is_decoded = plain is not config or stored.is_gguf
            if not is_decoded and "quantization_config" not in config:
                check_honoured({"quantization_config": getattr(parsed, "quantization_config", None)})
            model = for_transformers.build(clean, parsed, unused, source, request, dtype)
            if is_decoded:  # A configuration that the caller has read still has the declaration.
                conventions_of(model).forget_quantization()
            return model
    except HeadraceError:
        raise
    except Exception as error:
        remedy = "Correct it, upgrade the model's library, or pass model_class."
        if request.overrides or request.config is not None:
            remedy = f"Check that the model takes {engine.list_names(list(request.overrides) or ['config'])} as given."
        if "auto_map" in config and not source.trust_remote_code:
            remedy = "The model brings its own code: if you trust it, allow that with trust_remote_code."
        raise CheckpointError(f"No model can be built from {label} ({describe(error)}). {remedy}") from error
