"""The section inside which the stand-in keeps its books and computes."""

import contextlib
import gc
import threading

import torch

_Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
_INCLUDED = _KeySet(_Key.BackendSelect)
_EXCLUDED = _KeySet(_Key.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastPrivateUse1", "Python"):
    _EXCLUDED = _EXCLUDED.add(getattr(_Key, _name))
_lock, _ALREADY_INSIDE = threading.RLock(), contextlib.nullcontext()


def exclusive():
    """One thread at a time, unseen by autograd and by modes."""
    return _ALREADY_INSIDE if _lock._is_owned() else _entered()


@contextlib.contextmanager
def _entered():
    """The collector is off, because a store that it destroys waits for the device and would run work out of order."""
    with _lock, torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED), torch._C.DisableTorchFunction():
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
