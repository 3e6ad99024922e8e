"""A kernel for each operator that the CPU has one for. PyTorch composes the rest, as it does on CUDA."""

import functools

import torch

from support.stand_in import copies, memory, operators
from support.stand_in.exclusive import exclusive

aten, _CPU = torch.ops.aten, torch._C.DispatchKey.CPU


def _empty_strided(size, stride, dtype=None, layout=None, device=None, pin_memory=None):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return memory.allocate(size, stride, dtype or torch.get_default_dtype(), device)


def _empty(size, memory_format=None, **options):
    with exclusive():
        return _empty_strided(size, torch.empty(size, device="meta", memory_format=memory_format).stride(), **options)


def _resize_(tensor, size, memory_format=None):
    """A tensor that outgrows its storage gets a new one, which its views do not follow."""
    with exclusive():
        if tensor.shape == tuple(size) and memory_format is None:
            return tensor
        like = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
        if tensor.storage_offset() * tensor.itemsize + like.nbytes > tensor.untyped_storage().nbytes():
            larger = tensor.new_empty(like.numel())
            kept = min(tensor.numel(), like.numel())
            larger[:kept].copy_(tensor.as_strided((kept,), (1,)))
            tensor.set_(larger)
        return tensor.as_strided_(size, like.stride())


def _can_share_an_object(*tensors):
    """`parameter.data = values` moves between the CPU and CUDA, so `Module.to` keeps its parameters' objects."""
    return all(each.layout is torch.strided and (each.is_cpu or memory.is_on_device(each)) for each in tensors)


def _histc(values, *args):
    return aten.histc(values.double(), *args).to(values.dtype)


def _in_float32(func):
    def multiply(*args, **options):
        *matrices, dtype = args
        return func(*(each.float() for each in matrices), **options).to(dtype)

    return multiply


_DIRECT = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.resize_.default: _resize_,
    aten.set_.default: lambda tensor: tensor.set_(tensor.new_empty(0)),
    aten.copy_.default: copies.copy_,
    aten.is_pinned.default: lambda *_: False,
    aten._has_compatible_shallow_copy_type.default: _can_share_an_object,
}
# The CPU lacks these, or takes fewer types than CUDA does.
_ON_THE_HOST = {
    aten.convolution.default: aten.convolution.default,
    aten.convolution_backward.default: aten.convolution_backward.default,
    aten.histc.default: _histc,
    **{func.dtype: _in_float32(func) for func in (aten.mm, aten.bmm, aten.addmm)},
}
_METADATA_ONLY = (aten.set_, aten.is_set_to, aten._efficientzerotensor)


def _with_cpu_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


def install(library):
    library.impl("_has_compatible_shallow_copy_type", _can_share_an_object, "AutogradPrivateUse1")
    for func in {*_with_cpu_kernels(), *_DIRECT, *_ON_THE_HOST}:
        if func in _DIRECT:
            kernel = _DIRECT[func]
        elif func.is_view or func.overloadpacket in _METADATA_ONLY:
            kernel = functools.partial(func._op_dk, _CPU)
        else:
            kernel = functools.partial(operators.launch, func, _ON_THE_HOST.get(func, func))
        library.impl(func, kernel, "PrivateUse1")
