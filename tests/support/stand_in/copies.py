"""Copies to, from and between devices, which wait for what CUDA's wait for and for nothing else."""

import torch

from support.stand_in import memory, pinning, streams
from support.stand_in.exclusive import exclusive

to_devices = []  # The shape of each copy from the host.


def _is_pinned_transfer(host, on_device, non_blocking):
    """PyTorch gives the driver a pageable temporary, unless the host's side is one run of bytes that it can use."""
    is_alike = host.stride() == on_device.stride() and memory.span_of(host.shape, host.stride()) == host.numel()
    is_one_run = host.shape == on_device.shape and (host.is_contiguous() or is_alike)
    is_direct = is_one_run and (non_blocking or host.dtype == on_device.dtype)
    return is_direct and pinning.is_pinned(host.data_ptr(), host.nbytes)


def _queue(stream, target, source):
    """The aliases of host tensors keep their memory alive, as PyTorch's allocator of pinned memory does."""
    into, values = (each.detach() if each.is_cpu else memory.on_host(each) for each in (target, source))
    read, written = ([] if each.is_cpu else [each] for each in (source, target))
    memory.launch(stream, "a copy", lambda: into.copy_(values), read, written)


def _to_device(target, source, non_blocking):
    to_devices.append(target.shape)
    stream, is_pinned = streams.current_stream(target.device), _is_pinned_transfer(source, target, non_blocking)
    _queue(stream, target, source if is_pinned or not non_blocking else source.clone())
    if not non_blocking:
        stream.synchronize()


def _to_host(target, source, non_blocking):
    stream, is_pinned = streams.current_stream(source.device), _is_pinned_transfer(target, source, non_blocking)
    _queue(stream, target, source)
    if not (is_pinned and non_blocking):
        stream.synchronize()


def _between_devices(target, source):
    sending, receiving = streams.current_stream(source.device), streams.current_stream(target.device)
    sending.wait_stream(receiving)
    _queue(sending, target, source)
    receiving.wait_stream(sending)


def copy_(target, source, non_blocking=False):
    with exclusive():
        if not isinstance(source, torch.Tensor):
            return target.fill_(source)
        source.expand(target.shape)  # Shapes that do not agree are refused at once.
        if target.numel() == 0:
            return target
        if source.is_cpu:
            _to_device(target, source, non_blocking)
        elif target.is_cpu:
            _to_host(target, source, non_blocking)
        else:
            _between_devices(target, source)
        return target
