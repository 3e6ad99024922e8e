"""A few callers need something else of a handle than all other code does, and offer no hook for it.

PyTorch's hooks for state dicts do not serve. They belong to a module and not to a tensor, so they would miss a handle
that is put into another module, and a pickled model would need headrace. `test_callers.py` has a test for each use.
"""

import sys
from collections.abc import Callable
from typing import Any


def called_from(method: Callable[..., Any], depth: int) -> bool:
    """Whether `method` is among the `depth` frames above the one that asks."""
    frame: Any = sys._getframe(1)
    for _ in range(depth):
        frame = frame.f_back
        if frame is None:
            return False
        if frame.f_code is method.__code__:
            return True
    return False


def calling_module(depth: int = 1) -> str:
    """That of the code which is `depth` frames above the function that asks.

    A default device puts a frame of PyTorch's between a call and its caller, which does not count.
    """
    frame: Any = sys._getframe(1 + depth)
    while frame.f_back is not None and frame.f_globals.get("__name__") == "torch.utils._device":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
