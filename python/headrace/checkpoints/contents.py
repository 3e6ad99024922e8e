"""What of a model goes into its checkpoint."""

from collections.abc import Iterable, Iterator

import torch

from headrace.streaming.install import owner_of


def every_tensor(module: torch.nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    """Parameters and buffers, once for each of their names."""
    parameters = module.named_parameters(recurse=recurse, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(recurse=recurse, remove_duplicate=False)])


def is_persistent(model: torch.nn.Module, name: str) -> bool:
    owner, leaf = owner_of(model, name)
    return leaf not in owner._non_persistent_buffers_set


def with_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules that have `get_extra_state`, by its key in a state dict."""
    plain = torch.nn.Module.get_extra_state
    return {
        f"{path}._extra_state".lstrip("."): m
        for path, m in model.named_modules()
        if type(m).get_extra_state is not plain
    }


def tied_groups(named: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[list[str], torch.Tensor]]:
    """Each tensor once, with all its names."""
    groups: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in named:
        groups.setdefault(id(tensor), ([], tensor))[0].append(name)
    return iter(groups.values())
