"""Two stand-in accelerators, `toy:0` and `toy:1`, that compute on the CPU and are as strict as CUDA.

Importing this takes over the process. Their tensors are ordinary ones, and `torch.accelerator` describes them.

- Work is queued, and runs only when something waits for it. Pinned host memory is read and written only then.
- Work on two streams that touches the same memory with no event between raises `RaceError`.
- Mixed devices are refused, and so is a copy across the edge of a pinned range.
- Every allocation is counted in `usage[index]`, whose `capacity_bytes` a test may set.
- `pinning.is_failing = True` makes pinning in place fail.
- PyTorch and transformers take the branches that they keep for GPUs.
"""

import torch

from support.stand_in import accelerator, autocast, copies, for_transformers, kernels, memory, pinning, races, recurrent

RaceError, usage, copies_to_devices = races.RaceError, memory.usage, copies.to_devices

_library = torch.library.Library("aten", "IMPL")
accelerator.install()
for part in (autocast, kernels, pinning, recurrent):
    part.install(_library)
for_transformers.install()
