"""Pinned host memory: ranges that were registered in place, and tensors that were made with `pin_memory`."""

import warnings
import weakref

import torch

from headrace.streaming.torch_device import TorchDevice
from support.stand_in import streams

ranges = {}  # The end of each, by its first address.
is_failing = False

_pin_without_cuda = TorchDevice.pin


def is_pinned(address, size=1):
    """CUDA refuses a copy that lies only partly in a pinned range, even if the rest lies in another."""
    for first, end in ranges.copy().items():
        if first <= address and address + size <= end:
            return True
        if first < address + size and address < end:
            raise RuntimeError(
                f"invalid argument: a copy of {size} bytes at {address - first} from the start of a pinned range "
                f"crosses an edge of its {end - first} bytes"
            )
    return False


def _pin(device, address, size):
    overlaps = any(first < address + size and address < end for first, end in ranges.copy().items())
    if is_failing or overlaps:
        return _pin_without_cuda(device, address, size)
    ranges[address] = address + size
    return True


def _unpin(device, address):
    """The memory may be unmapped next, and a queued copy would then end the process."""
    streams.finish_everything()
    del ranges[address]


def _pinned(tensor):
    storage = tensor.untyped_storage()
    if storage.nbytes():
        ranges[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
        weakref.finalize(storage, ranges.pop, storage.data_ptr()).atexit = False
    return tensor


def _pinning_on_request(name):
    usual = torch.library.get_kernel(f"aten::{name}", "CPU")

    def allocate(keys, *args, pin_memory=None, **options):
        tensor = usual.call_boxed(keys, *args, **options)
        return _pinned(tensor) if pin_memory else tensor

    return allocate


def _pin_memory(tensor, device=None):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def install(library):
    TorchDevice.pin, TorchDevice.unpin = _pin, _unpin
    library.impl("is_pinned", lambda tensor, device=None: is_pinned(tensor.untyped_storage().data_ptr()), "CPU")
    library.impl("_pin_memory", _pin_memory, "CPU")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("empty.memory_format", "empty_strided"):
            library.impl(name, _pinning_on_request(name), "CPU", with_keyset=True, allow_override=True)
