"""Code that runs around a module's `forward`."""

from headrace.compat.accelerate._align import AlignDevicesHook, CpuOffload, UserCpuOffloadHook, attach_align_device_hook
from headrace.compat.accelerate._casting import LayerwiseCastingHook
from headrace.compat.accelerate._forward import (
    ModelHook,
    SequentialHook,
    add_hook_to_module,
    remove_hook_from_module,
    remove_hook_from_submodules,
)

__all__ = [
    "AlignDevicesHook",
    "CpuOffload",
    "LayerwiseCastingHook",
    "ModelHook",
    "SequentialHook",
    "UserCpuOffloadHook",
    "add_hook_to_module",
    "attach_align_device_hook",
    "remove_hook_from_module",
    "remove_hook_from_submodules",
]
