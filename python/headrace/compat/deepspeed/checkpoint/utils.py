"""Copying a state dict out of the engine's memory."""

from collections.abc import Mapping
from typing import Any

import torch

from headrace.training.exports import copied

__all__ = ["clone_tensors_for_torch_save"]


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """The same structure, with copies of its tensors on `device`."""
    leaves, structure = torch.utils._pytree.tree_flatten(dict(item) if isinstance(item, Mapping) else item)
    copies = copied({str(number): leaf for number, leaf in enumerate(leaves)}).values()
    return structure.unflatten([each.to(device) if torch.is_tensor(each) else each for each in copies])
