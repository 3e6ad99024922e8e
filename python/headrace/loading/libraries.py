"""Telling which library a model belongs to, without importing one that the program has not."""

import sys

import torch

from headrace.loading.conventions import Conventions, DiffusersConventions


def conventions_of(model: torch.nn.Module) -> Conventions:
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(model, modeling.PreTrainedModel):
        from headrace.loading.transformers_conventions import TransformersConventions

        return TransformersConventions(model)
    return DiffusersConventions(model) if hasattr(model, "register_to_config") else Conventions(model)
