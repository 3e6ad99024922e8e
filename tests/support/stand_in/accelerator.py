"""Makes the stand-in PyTorch's accelerator: `torch.accelerator`, `torch.Stream`, `torch.Event` and `torch.toy`."""

import contextlib

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from support.stand_in import memory, randomness, streams


def _exchange_device(device):
    before, streams.current.index = streams.current.index, streams.index_of(device)
    return before


def _statistics(index):
    """Nothing is cached, so what is reserved is what is allocated."""
    counts = {"all": {"current": memory.usage[index].live_bytes, "peak": memory.usage[index].peak_bytes}}
    return {"allocated_bytes": counts, "reserved_bytes": counts}


def _reset_peak(index):
    memory.usage[index].peak_bytes = memory.usage[index].live_bytes


class _DeviceModule(_DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Stream, Event = streams.Stream, streams.Event
    current_stream, default_stream = staticmethod(streams.current_stream), staticmethod(streams.default_stream)
    set_device, synchronize = staticmethod(_exchange_device), staticmethod(streams.synchronize)

    def device_count(self):
        return streams.COUNT

    def current_device(self):
        return streams.current.index

    def device(self, device):
        return torch.accelerator.device_index(streams.index_of(device))

    def stream(self, stream):
        return stream or contextlib.nullcontext()

    def empty_cache(self):
        """Nothing is cached."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in randomness.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return randomness.generators[streams.index_of(device)].get_state()

    def set_rng_state(self, state, device=None):
        randomness.generators[streams.index_of(device)].set_state(state)


# `torch.accelerator` is a thin layer over these functions of `torch._C`, and keeps its own checks of arguments.
_NATIVE = {
    "getDeviceIndex": lambda: streams.current.index,
    "setDeviceIndex": _exchange_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "synchronizeDevice": streams.synchronize,
    "isAllocatorInitialized": lambda: True,
    "emptyCache": lambda: None,
    "getDeviceStats": _statistics,
    "resetPeakStats": _reset_peak,
    "getMemoryInfo": lambda index: memory.usage[index].free_and_total(),
}


def _storage_on(device, storage):
    """PyTorch would ask the device's allocator, which a back end written in Python cannot have."""
    values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return values.to(device, copy=True).untyped_storage()


def install():
    _setup_privateuseone_for_python_backend(streams.TYPE, _DeviceModule())
    # The autograd engine would start a thread for one device only.
    torch.autograd.set_multithreading_enabled(False)
    # OpenMP's threads would spin between the kernels, which are small and far apart.
    torch.set_num_threads(1)
    for name, function in _NATIVE.items():
        assert hasattr(torch._C, f"_accelerator_{name}"), name
        setattr(torch._C, f"_accelerator_{name}", function)
    torch.Stream, torch.Event, torch.Tensor.record_stream = streams.Stream, streams.Event, memory.record_stream
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: (
        _storage_on(self.device, self) if self.device.type == streams.TYPE else clone(self)
    )
    torch.serialization.register_package(
        0,
        lambda _: None,
        lambda storage, place: _storage_on(place, storage) if place.startswith(streams.TYPE) else None,
    )
