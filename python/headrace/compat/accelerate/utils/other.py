"""Wrapping models for compilation, and unwrapping them."""

import sys
from typing import Any

import torch


def _wrapper_classes() -> tuple[type, ...]:
    """Of the libraries that are loaded: a model cannot be wrapped by one that is not."""
    optional = (("torch.distributed.fsdp", "FullyShardedDataParallel"), ("deepspeed", "DeepSpeedEngine"))
    found = (getattr(sys.modules.get(module), name, None) for module, name in optional)
    return torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel, *filter(None, found)


def extract_model_from_parallel(
    model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
) -> Any:
    """The model inside data-parallel wrappers, and unless `keep_torch_compile`, inside its compilation."""
    compiled = model if "_orig_mod" in model.__dict__ or "_orig_mod" in model._modules else None
    model = model if compiled is None else compiled._orig_mod
    while isinstance(model, _wrapper_classes()):
        model = model.module  # type: ignore[attr-defined]
    for name, child in list(model.named_children()) if recursive else ():
        setattr(model, name, extract_model_from_parallel(child, keep_fp32_wrapper, recursive=True))
    if not keep_fp32_wrapper and "_original_forward" in model.__dict__:
        model.forward = model.__dict__.pop("_original_forward")
    if compiled is None or not keep_torch_compile:
        return model
    (compiled.__dict__ if "_orig_mod" in compiled.__dict__ else compiled._modules)["_orig_mod"] = model
    return compiled
