"""Each device draws its own random numbers, and leaves the CPU's as they are."""

import contextlib

import torch

from support.stand_in import streams

generators = [torch.Generator().manual_seed(0) for _ in range(streams.COUNT)]


def next_seed(device):
    return int(torch.randint(1 << 62, (), generator=generators[streams.index_of(device)], device="cpu"))


@contextlib.contextmanager
def seeded(seed):
    """For a CPU kernel that stands in for a device's. With no seed it changes nothing."""
    if seed is None:
        yield
        return
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
