"""A few callers need something else of a handle than all other code does, and offer no hook for it.

PyTorch's hooks for state dicts do not serve. They belong to a module and not to a tensor, so they would miss a handle
that is put into another module, and a pickled model would need headrace. Each use has a test, most of them in
`test_callers.py`.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any


def _frame_of(method: Callable[..., Any], depth: int) -> Any:
    frame: Any = sys._getframe(2)
    for _ in range(depth):
        frame = frame.f_back
        if frame is None or frame.f_code is method.__code__:
            return frame
    return None


def called_from(method: Callable[..., Any], depth: int) -> bool:
    """Whether `method` is among the `depth` frames above the one that asks."""
    return _frame_of(method, depth) is not None


def calling_object(method: Callable[..., Any], depth: int) -> Any:
    """The `self` of such a frame, or None."""
    frame = _frame_of(method, depth)
    return None if frame is None else frame.f_locals["self"]


def calling_functions(depth: int) -> Iterator[tuple[str, str]]:
    """The module and the name of each of the `depth` functions above the one that asks."""
    frame: Any = sys._getframe(1)
    frames = itertools.islice(traceback.walk_stack(frame.f_back), depth)
    return ((str(each.f_globals.get("__name__")), each.f_code.co_name) for each, _ in frames)


def calling_module(depth: int = 1) -> str:
    """That of the code which is `depth` frames above the function that asks.

    A default device puts a frame of PyTorch's between a call and its caller, which does not count.
    """
    frame: Any = sys._getframe(1 + depth)
    while frame.f_back is not None and frame.f_globals.get("__name__") == "torch.utils._device":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
