"""Autocast, for the commonest operators in CUDA's two lists. PyTorch gives a new back end none."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from support.stand_in import memory, streams

_KEY = "AutocastPrivateUse1"
_NARROW = (
    *("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
    *("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
)
_WIDE = (
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "nll_loss", "mse_loss"),
    *("sum", "sum.dim_IntList", "exp", "log", "rsqrt", "pow.Tensor_Scalar"),
)

_fallback = torch.library.Library("_", "IMPL")


def _with_casts(func, is_narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(streams.TYPE) if is_narrow else torch.float32

    def cast(tensor):
        is_eligible = memory.is_on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return func(*args, **kwargs)


def install(library):
    _fallback.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in (*_NARROW, *_WIDE):
        packet, _, overload = name.partition(".")
        func = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(func, functools.partial(_with_casts, func, name in _NARROW), _KEY)
