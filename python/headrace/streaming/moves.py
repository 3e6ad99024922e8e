"""What a handle does when its model is moved to another device, or offloaded by accelerate or diffusers.

It goes wherever the model computes, and is never offloaded: its values already rest outside that device.
"""

import torch

from headrace.streaming.callers import calling_functions
from headrace.streaming.placing import moved
from headrace.streaming.views import CellView

GROUP_OFFLOADING = "diffusers.hooks.group_offloading"
OF_ACCELERATE = ("accelerate.utils.modeling", "accelerate.big_modeling", "accelerate.hooks")


def with_its_model(handle: CellView, device: torch.device) -> CellView | None:
    """For `handle.to(device)`. None if it is not its model that moves, and an ordinary tensor is wanted there."""
    callers = list(calling_functions(12))
    modules = {module for module, _ in callers}
    if device.type == "meta":
        is_offloaded = ("accelerate.utils.modeling", "set_module_tensor_to_device") in callers
        return handle._viewed(handle._sizes, handle._strides, handle._offset) if is_offloaded else None
    if GROUP_OFFLOADING in modules and device.type == "cpu":
        return handle._viewed(handle._sizes, handle._strides, handle._offset)
    is_model = ("torch.nn.modules.module", "_apply") in callers or not modules.isdisjoint(OF_ACCELERATE)
    return moved(handle, device) if is_model else None


def follow_group(handle: CellView, values: torch.Tensor) -> CellView:
    """What a handle becomes when diffusers' group offloading gives it its own values back, on some device."""
    is_onloaded = values.device.type != "cpu" and values.device != handle.device
    elsewhere = moved(handle, values.device) if is_onloaded else None
    return handle if elsewhere is None else elsewhere
