"""Recurrent layers as they run on CUDA: cuDNN wants all the weights in one block, and without it cells are fused."""

import functools
import warnings
from unittest import mock

import torch

from support.stand_in import memory

aten = torch.ops.aten

_KEYS = ("AutogradPrivateUse1", "PrivateUse1")


def _is_acceptable(tensor):
    return torch.backends.cudnn.enabled and tensor.dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES


def _in_one_block(weights):
    parts = torch.cat([each.reshape(-1) for each in weights]).split([each.numel() for each in weights])
    return [part.view(each.shape) for part, each in zip(parts, weights, strict=True)]


def _flatten_weight(weights, *_):
    for weight, part in zip(weights, _in_one_block(weights), strict=True):
        weight.set_(part)


def _as_on_cuda(flatten_parameters):
    """PyTorch's own method runs, and gets CUDA's answers."""

    def flatten(module):
        with (
            mock.patch.object(torch.Tensor, "is_cuda", property(memory.is_on_device)),
            mock.patch.object(torch.cuda, "device_of", mock.MagicMock()),
            mock.patch.object(torch.backends.cudnn.m, "is_acceptable", _is_acceptable),
            mock.patch("torch.backends.cudnn.rnn.get_cudnn_mode", str),
            mock.patch.multiple(torch, _use_cudnn_rnn_flatten_weight=lambda: True),
            mock.patch.multiple(torch, _cudnn_rnn_flatten_weight=_flatten_weight),
        ):
            flatten_parameters(module)

    return flatten


def _layers(func, place, *args):
    """`place` is that of the weights among the arguments."""
    weights = args[place]
    if _is_acceptable(args[0]) and len({torch._C._storage_id(each) for each in weights}) > 1:
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory", stacklevel=1)
        args = (*args[:place], _in_one_block(weights), *args[place + 1 :])
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (hidden - candidate), candidate


def install(library):
    torch.nn.RNNBase.flatten_parameters = _as_on_cuda(torch.nn.RNNBase.flatten_parameters)
    for key in _KEYS:
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for packet in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            for func, place in ((packet.input, 2), (packet.data, 3)):
                library.impl(func, functools.partial(_layers, func, place), key)
