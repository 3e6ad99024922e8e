"""Layers that a library makes from streamed ones, such as a resized head or fused projections, join their budget.

Any other new layer is the program's own, or an adapter, and stays ordinary.
"""

import functools

import torch
from torch.nn.modules import module as module_hooks

from headrace._native import engine, engine_dtype
from headrace.origins import Origin
from headrace.streaming.callers import calling_functions
from headrace.streaming.handle import Handle
from headrace.streaming.install import described, put
from headrace.streaming.placing import new_cell
from headrace.streaming.views import CellView


def _is_deriving() -> bool:
    return any(
        (module.startswith("transformers.") and name.lstrip("_").startswith("resize_"))
        or (module.startswith("diffusers.") and name == "fuse_projections")
        for module, name in calling_functions(8)
    )


def _join_budget(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    # A forward pass that slices its list of blocks comes here for each, and must not pay for a look at the stack.
    if child is None or (isinstance(parent, torch.nn.ModuleList) and not child._parameters) or not _is_deriving():
        return
    cells = [(path, x._cell) for path, x in parent.named_parameters() if isinstance(x, CellView)]
    if not (streamed := [(path, cell) for path, cell in cells if not cell.is_bound_to_source]):
        return
    path, beside = streamed[0]
    for leaf, old in list(child.named_parameters()):
        if type(old) is not torch.nn.Parameter or old.device != beside.device or not old.is_floating_point():
            continue
        full_name, dtype = f"{beside.layout.name.removesuffix(path)}{name}.{leaf}", engine_dtype(old.dtype)
        use = engine.use_of(described(child, [leaf], old.shape))
        layout = engine.WeightLayout(full_name, old.shape, engine.StorageFormat(dtype), use, dtype)
        cell = new_cell(beside.store, layout, Origin.of_tensor(old), beside.pipeline)
        put(child, [leaf], torch.nn.Parameter(Handle.of_cell(cell, old.dtype), old.requires_grad))


@functools.cache
def watch_new_layers() -> None:
    """The hook stays, and does nothing to a model that is not streamed."""
    module_hooks.register_module_module_registration_hook(_join_budget)
