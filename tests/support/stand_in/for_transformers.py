"""Has transformers take the branches that it keeps for GPUs. It finds a GPU by the name of the device's type."""

import importlib.machinery
import sys
import types
from unittest import mock

from support.stand_in import streams

# An H100's bytes a second, and that it has a kernel for grouped products.
_STRATEGY = 3.35e12, True


def _as_on_cuda(should_compile):
    def decide(model, *args, **kwargs):
        device = types.SimpleNamespace(type="cuda") if model.device.type == streams.TYPE else model.device
        with mock.patch.object(type(model), "device", device):
            return should_compile(model, *args, **kwargs)

    return decide


def _patch_generation(module):
    mixin = module.GenerationMixin
    mixin._valid_auto_compile_criteria = _as_on_cuda(mixin._valid_auto_compile_criteria)


def _patch_experts(module):
    """Releases without this table decode with `batched_mm` on every device but the CPU."""
    getattr(module, "_DEVICE_STRATEGIES", {})[streams.TYPE] = lambda device: _STRATEGY


def _patch_pipelines(module):
    """A pipeline that is told no device takes the first GPU, unless the model has a device map."""
    start = module.Pipeline.__init__

    def start_on_the_first_device(pipeline, model, *args, device=None, **kwargs):
        is_default = device is None and not hasattr(model, "hf_device_map")
        start(pipeline, model, *args, device=f"{streams.TYPE}:0" if is_default else device, **kwargs)

    module.Pipeline.__init__ = start_on_the_first_device


_PATCHES = {
    "transformers.generation.utils": _patch_generation,
    "transformers.integrations.moe": _patch_experts,
    "transformers.pipelines.base": _patch_pipelines,
}


class _PatchingFinder:
    """Importing transformers takes seconds, which a process that never uses it should not spend."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def install():
    sys.meta_path.insert(0, _PatchingFinder)
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
