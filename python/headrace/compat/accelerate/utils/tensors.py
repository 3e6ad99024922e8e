"""Listing, moving and tying a module's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from headrace._native import DTypeLike, dtype_argument
from headrace.checkpoints.contents import is_persistent
from headrace.compat.accelerate.utils.operations import Device, as_device
from headrace.errors import ArgumentError
from headrace.streaming.install import owner_of, put


def _get_proper_dtype(dtype: DTypeLike) -> torch.dtype:
    named = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else None
    return named if isinstance(named, torch.dtype) else dtype_argument(dtype)


def get_non_persistent_buffers(module: torch.nn.Module, recurse: bool = False, fqns: bool = False) -> set[str]:
    owners = module.named_modules() if recurse else [("", module)]
    return {
        f"{path}.{leaf}" if fqns and path else leaf
        for path, owner in owners
        for leaf in owner._non_persistent_buffers_set
    }


def named_module_tensors(
    module: torch.nn.Module, include_buffers: bool = True, recurse: bool = False, remove_non_persistent: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=recurse)
    for name, buffer in module.named_buffers(recurse=recurse) if include_buffers else ():
        if not remove_non_persistent or is_persistent(module, name):
            yield name, buffer


def table_of(module: torch.nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dictionary that holds a tensor, and its key there."""
    owner, leaf = owner_of(module, name)
    return (owner._parameters if leaf in owner._parameters else owner._buffers), leaf


def in_role_of(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` as a parameter if `old` is one."""
    if not isinstance(old, torch.nn.Parameter):
        return values
    return torch.nn.Parameter(
        values.detach(), old.requires_grad and (values.is_floating_point() or values.is_complex())
    )


def check_shape(name: str, old: torch.Tensor, shape: torch.Size) -> None:
    if shape != old.shape:
        raise ArgumentError(
            f'Trying to set a tensor of shape {shape} in "{name}" (which has shape {old.shape}), this looks incorrect.'
        )


def set_module_tensor_to_device(
    module: torch.nn.Module,
    tensor_name: str,
    device: Device,
    value: torch.Tensor | None = None,
    dtype: DTypeLike | None = None,
) -> None:
    """`value` takes the dtype of the tensor that it replaces, or if it is of a floating type, `dtype`."""
    try:
        table, leaf = table_of(module, tensor_name)
        old = table[leaf]
    except (AttributeError, KeyError):
        raise ArgumentError(f"{type(module).__name__} has no parameter or buffer named {tensor_name!r}.") from None
    target = as_device(device)
    if value is None and old.is_meta and target.type != "meta":
        raise ArgumentError(f"{tensor_name} is on the meta device, so it needs a `value` to be put on {device}.")
    values = old if value is None else value
    check_shape(leaf, old, values.shape)
    wanted = old.dtype if dtype is None else _get_proper_dtype(dtype) if values.is_floating_point() else values.dtype
    if values is not old or (old.device, old.dtype) != (target, wanted):
        with torch.no_grad():
            put(module, [tensor_name], in_role_of(old, values.to(target, wanted)))


def retie_parameters(model: torch.nn.Module, tied_params: list[list[str]]) -> None:
    for names in tied_params:
        members = [getattr(*owner_of(model, name)) for name in names]
        if (kept := next((member for member in members if not member.is_meta), None)) is not None:
            put(model, names, kept)


def is_within(name: str, module_name: str) -> bool:
    return module_name in ("", name) or name.startswith(module_name + ".")


def extract_submodules_state_dict(
    state_dict: Mapping[str, torch.Tensor], submodule_names: list[str]
) -> dict[str, torch.Tensor]:
    return {key: state_dict[key] for key in state_dict if any(is_within(key, name) for name in submodule_names)}
