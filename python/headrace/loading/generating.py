"""Keeps transformers' `generate` from compiling a streamed model unasked."""

import copy
from typing import Any

import torch

_MARK = "_headrace_disabled_compile"


def disable_automatic_compilation(model: torch.nn.Module) -> None:
    """On a GPU a static cache makes `generate` record CUDA graphs, which would replay one pass's places of weights."""
    for module in model.modules():
        config = vars(module).get("generation_config")
        if config is not None and getattr(config, "disable_compile", False) is None:
            config.disable_compile = vars(module)[_MARK] = True


def own_generation_config(model: Any) -> Any:
    """The model's settings without that default, which is no part of a checkpoint."""
    config = copy.copy(model.generation_config)
    if vars(model).get(_MARK) and config.disable_compile:
        config.disable_compile = None
    return config
