"""Building a model without weights, from its configuration, with whichever library it belongs to."""

import os
import threading
from pathlib import Path
from typing import Any

import torch

from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, CheckpointError, HeadraceError, describe
from headrace.loading import for_diffusers
from headrace.loading.files import clean_view, for_ordinary_layers
from headrace.loading.hub import Source

# As a model class: whichever generates text for the configuration.
GENERATES_TEXT = object()

# While it builds a model, transformers changes the default dtype and patches torch.nn.init, for the whole process.
_building = threading.RLock()


def build(
    folder: Path,
    config: dict[str, Any],
    stored: Stored,
    source: Source,
    model_class: Any,
    dtype: torch.dtype,
    label: str,
) -> Any:
    """`config` is the folder's config.json, and `label` names where that came from."""
    name = os.fspath(source.name)
    plain = for_ordinary_layers(config, stored.declared)
    try:
        with _building, clean_view(folder, stored.pending_files, None if plain is config else plain) as clean:
            if "_class_name" in config or hasattr(model_class, "register_to_config"):
                if model_class is GENERATES_TEXT:
                    raise ArgumentError(f"{label} describes a diffusers model. Open it in Python, with headrace.load.")
                return for_diffusers.build(plain, model_class, name)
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
