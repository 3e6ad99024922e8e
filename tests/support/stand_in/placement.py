"""Which of an operator's tensors may be on the CPU while the others are on a device, by CUDA's rules."""

import functools

import torch

# These take a CPU tensor with no dimensions as a number. Other pointwise operators take one for any input.
_NUMBERS = {
    **{name: {"value"} for name in ("fill", "masked_fill", "index_fill")},
    **{name: {"values"} for name in ("index_put", "_index_put_impl")},
    **{f"_fused_{name}": {"lr"} for name in ("adam", "adamw", "sgd", "adagrad")},
    "addcmul": {"tensor2"},
    "addcdiv": set(),
    "lerp": {"weight"},
    "floor_divide": {"self", "other"},
}
# PyTorch copies these operators' indices to the device.
INDEXING = {"index", "index_put", "_index_put_impl"}


def stem_of(func):
    return func.overloadpacket.__name__.removesuffix("_")


@functools.cache
def _taken_as_numbers(func):
    if stem_of(func) in _NUMBERS:
        return _NUMBERS[stem_of(func)]
    forms = getattr(torch.ops.aten, stem_of(func), func.overloadpacket)
    is_pointwise = any(torch.Tag.pointwise in getattr(forms, each).tags for each in forms.overloads())
    return {each.name for each in func._schema.arguments if is_pointwise and not each.is_write}


def common_device(func, named_tensors):
    """The one device of a call, from pairs of an argument's name and a tensor in it."""
    device = next(tensor.device for _, tensor in named_tensors if not tensor.is_cpu)
    for name, tensor in named_tensors:
        is_number = tensor.is_cpu and tensor.dim() == 0 and name in _taken_as_numbers(func)
        if tensor.device != device and not is_number:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {func} got {name} on {tensor.device} and others "
                f"on {device}"
            )
    return device
