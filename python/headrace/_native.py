"""The way to the C++ engine, and the conversions between PyTorch's objects and its types."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from headrace.errors import ArgumentError

# The engine shares the OpenMP runtime that PyTorch has loaded. A wheel's engine finds it among the global symbols,
# where not every build of PyTorch puts it.
with contextlib.suppress(OSError):
    ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD | os.RTLD_GLOBAL)

from headrace import _engine as engine

__all__ = [
    "DTypeLike",
    "PathLike",
    "Size",
    "buffer",
    "dtype_argument",
    "engine",
    "engine_dtype",
    "keep_from_dynamo",
    "memory_of",
    "path_argument",
    "quantizing_bar",
    "size_argument",
    "storage_argument",
    "torch_dtype",
    "warn_of_clamping",
]

Size = int | float | str
DTypeLike = torch.dtype | str
PathLike = str | os.PathLike[str]

_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in engine.DType if hasattr(torch, dtype.name)}
_ENGINE_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}


def engine_dtype(dtype: torch.dtype) -> engine.DType:
    if dtype not in _ENGINE_DTYPES:
        raise ArgumentError(f"{dtype} has no safetensors type. Convert the tensor to another dtype first.")
    return _ENGINE_DTYPES[dtype]


def torch_dtype(dtype: engine.DType) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise ArgumentError(f"PyTorch {torch.__version__} has no {dtype.name} type. Use weights of another dtype.")
    found: torch.dtype = _TORCH_DTYPES[dtype]
    return found


def dtype_argument(value: DTypeLike) -> torch.dtype:
    """A dtype as users give it: PyTorch's object, or a name such as "bf16"."""
    return value if isinstance(value, torch.dtype) else torch_dtype(engine.parse_dtype(str(value)))


def storage_argument(value: DTypeLike | None) -> engine.DType | None:
    if value is None:
        return None
    dtype = engine_dtype(dtype_argument(value))
    engine.check_storage_dtype(dtype)
    return dtype


def warn_of_clamping(name: str, count: int, dtype: engine.DType) -> None:
    if count:
        warnings.warn(engine.describe_clamping(name, count, dtype), stacklevel=3)


@contextlib.contextmanager
def quantizing_bar(is_quantizing: bool) -> Iterator[Callable[[int, int], None] | None]:
    """A function that shows how many bytes are done of how many, if standard error is a terminal."""
    bar = engine.ProgressBar("Quantizing")
    try:
        yield bar.show if is_quantizing else None
    finally:
        bar.wipe()


def path_argument(value: PathLike) -> Path:
    """A path as users give it, where "~" is the home folder. A "~name" that is no user's stays as it is."""
    return Path(os.path.expanduser(value))


def size_argument(value: Size, whole_bytes: int | None = None) -> int:
    """A size as users give it: bytes, or text such as "200MB". A percentage needs `whole_bytes`."""
    return engine.parse_size(str(value), whole_bytes)


def buffer(tensor: torch.Tensor) -> Any:
    """The memory of a contiguous CPU tensor as a DLPack capsule, good for one call into the engine."""
    if tensor.element_size() == 1:  # Not every PyTorch release exports the 8-bit floats.
        tensor = tensor.view(torch.uint8)
    return torch._C._to_dlpack(tensor)


def memory_of(tensor: torch.Tensor) -> Any:
    """As `buffer`, for reading any dense tensor's values. They are copied if they have to be."""
    return buffer(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())


def keep_from_dynamo(*functions: Any, and_its_callees: bool = True) -> None:
    """When compiled code falls back to eager, Dynamo goes on to compile what that calls. Unlike its `disable`,
    this neither imports it nor stops it from inlining the functions."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    for function in functions:
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(skip, skip if and_its_callees else default)
        )
