"""Device memory: host memory that PyTorch takes for a device's, counted as CUDA's allocator counts it."""

import ctypes
import dataclasses
import weakref

import torch

from support.stand_in import streams
from support.stand_in.exclusive import exclusive
from support.stand_in.races import Access, History, RaceError

aten, _CPU = torch.ops.aten, torch._C.DispatchKey.CPU

_GRANULE = 512
# A default budget is gigabytes that a small model never touches.
_MOST_POISONED = 16 << 20
_NOMINAL_CAPACITY = 4 << 30
_DLPACK_EXTENSION_DEVICE = 12

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclasses.dataclass
class Usage:
    live_bytes: int = 0
    peak_bytes: int = 0
    capacity_bytes: int | None = None  # An allocation beyond it raises `torch.OutOfMemoryError`.

    def free_and_total(self):
        total = _NOMINAL_CAPACITY if self.capacity_bytes is None else self.capacity_bytes
        return max(0, total - self.live_bytes), total


usage = [Usage() for _ in range(streams.COUNT)]
_blocks = {}  # By address.


class Block:
    """One allocation. Queued work keeps its bytes alive, but it counts only while a tensor has it."""

    def __init__(self, size, index):
        self.size, self.index = -(-size // _GRANULE) * _GRANULE, index
        account = usage[index]
        if account.capacity_bytes is not None and account.live_bytes + self.size > account.capacity_bytes:
            raise torch.OutOfMemoryError(
                f"{streams.TYPE}:{index} is out of memory: {size} bytes were asked for, and {account.live_bytes} of "
                f"{account.capacity_bytes} are in use"
            )
        self.bytes = torch.empty(max(self.size, _GRANULE), dtype=torch.uint8, device="cpu")
        self.address = self.bytes.data_ptr()
        _blocks[self.address] = self
        # These bytes are NaN in every floating type, so values that were never written show.
        ctypes.memset(self.address, 0xFF, min(self.size, _MOST_POISONED))
        account.live_bytes += self.size
        account.peak_bytes = max(account.peak_bytes, account.live_bytes)
        self.stream, self.history, self.recorded_streams = streams.current_stream(index), History(), set()
        # A caching allocator hands out memory that earlier work on the same stream may still be using.
        self.history.note(self.stream, self.stream.launched, Access("the memory's last owner", 0, self.size, True))

    def free(self):
        with exclusive():
            del _blocks[self.address]
            usage[self.index].live_bytes -= self.size
            reuse = Access("the next owner of freed memory", 0, self.size, True)
            try:
                self.history.check(self.stream, reuse, self.recorded_streams)
            except RaceError as error:
                streams.report_later(error)


def _relabelled(host, index):
    """DLPack is the only way from Python to an ordinary tensor on a device without an allocator."""
    capsule = torch._C._to_dlpack(host)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    device[:] = _DLPACK_EXTENSION_DEVICE, index
    return torch._C._from_dlpack(capsule)


def span_of(sizes, strides):
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def allocate(sizes, strides, dtype, device):
    with exclusive():
        size, index = span_of(sizes, strides) * dtype.itemsize, streams.index_of(device)
        block = Block(size, index)
        flat = _relabelled(block.bytes[: size or dtype.itemsize], index)
        weakref.finalize(flat.untyped_storage(), block.free).atexit = False
        return aten.as_strided.default._op_dk(_CPU, flat.view(dtype), sizes, strides, 0)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == streams.TYPE


def _place_of(tensor):
    """Its block, and how many bytes into that it starts. A slice of a storage is another storage in the same block."""
    address = tensor.untyped_storage().data_ptr()
    block = _blocks.get(address) or next((b for b in list(_blocks.values()) if 0 < address - b.address < b.size), None)
    if block is None:
        raise RuntimeError("illegal memory access: a kernel was given a tensor that has no device memory")
    return block, address - block.address + tensor.storage_offset() * tensor.itemsize


def on_host(tensor):
    """The same memory as a CPU tensor, whether or not the work that fills it has run."""
    block, first = _place_of(tensor)
    view = block.bytes.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), first // tensor.itemsize)
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def launch(stream, what, work, read, written):
    """Queues work that touches these device tensors, unless it would race with another stream's."""
    accesses = []
    for tensors, is_write in ((read, False), (written, True)):
        for tensor in tensors:
            if span := span_of(tensor.shape, tensor.stride()):
                block, first = _place_of(tensor)
                access = Access(what, first, first + span * tensor.itemsize, is_write, span <= tensor.numel())
                accesses.append((block.history, access))
    for history, access in accesses:
        history.check(stream, access)
    for history, access in accesses:
        history.note(stream, stream.launched + 1, access)
    stream.launch(work)


def record_stream(tensor, stream):
    _place_of(tensor)[0].recorded_streams.add(stream)
