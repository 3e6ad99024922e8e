"""Two stand-in accelerators that compute on the CPU and refuse to mix tensors. They take over the process."""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class TwoDevices(_DummyBackendModule):
    def device_count(self):
        return 2


_setup_privateuseone_for_python_backend("toy", TwoDevices())
torch.autograd.set_multithreading_enabled(False)
copies_to_devices = []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **shape)
        tensor.values_ = values
        return tensor

    def __tensor_flatten__(self):
        return ["values_"], self.device

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):
            return NotImplemented
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        if func is not aten.copy_.default and len({tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"{func} was given tensors on {sorted({str(tensor.device) for tensor in tensors})}")
        if func is aten.copy_.default and isinstance(args[0], cls):
            copies_to_devices.append(args[0].shape)
        device = kwargs.pop("device", None) or next(leaf.device for leaf in tree_leaves(args) if isinstance(leaf, cls))
        args_on_cpu, kwargs = tree_map(lambda leaf: leaf.values_ if isinstance(leaf, cls) else leaf, (args, kwargs))
        if func is aten.histc.default:  # Accelerators take integers, and the CPU does not.
            args_on_cpu = (args_on_cpu[0].float(), *args_on_cpu[1:])
        result = func(*args_on_cpu, **kwargs)
        if func._schema.is_mutable and func._schema.name.endswith("_"):
            return args[0]
        if device.type != "toy":
            return result.to(device)
        return tree_map(lambda leaf: cls(leaf, device) if isinstance(leaf, torch.Tensor) else leaf, result)


def _empty_strided(size, stride, dtype=None, layout=None, device=None, pin_memory=None):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype), torch.device("toy", device.index or 0))


def _empty(size, dtype=None, layout=None, device=None, pin_memory=None, memory_format=None):
    return _empty_strided(size, torch.empty(size).stride(), dtype, layout, device)


def _arange(*bounds, dtype=None, layout=None, device=None, pin_memory=None):
    return torch.arange(*bounds, dtype=dtype).to(device)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies with subclasses switched off."""
    target.values_.copy_(source)
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty_strided", _empty_strided, "PrivateUse1")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for overload in ("arange", "arange.start", "arange.start_step"):
    _library.impl(overload, _arange, "PrivateUse1")
