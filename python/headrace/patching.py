"""Every method of another library that `enable` replaces. `load` replaces the loaders too, while it opens a pipeline.

A replacement asks a *redirection* what to run, and otherwise runs the original. Nothing here imports those libraries:
one that has not been imported yet is patched when it is.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module, one of its classes and a method of that.
_TARGETS = {
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained"),
    "diffusers.models.modeling_utils": ("ModelMixin", "from_pretrained"),
    "diffusers.loaders.single_file_model": ("FromOriginalModelMixin", "from_single_file"),
    "diffusers.loaders.single_file": ("FromSingleFileMixin", "from_single_file"),
    "transformers.trainer": ("Trainer", "_load_optimizer_and_scheduler"),
    "accelerate.accelerator": ("Accelerator", "load_state"),
    "accelerate.state": ("PartialState", "_prepare_backend"),
}

# From a method's name to a function of the original and its arguments, or to None.
Redirection = Callable[[str], Callable[..., Any] | None]

_lock = threading.RLock()
_in_process: list[Redirection] = []
_in_context: contextvars.ContextVar[Redirection | None] = contextvars.ContextVar("redirection", default=None)
_patched: dict[tuple[type, str], tuple[Any, Any]] = {}  # Each method, and its replacement.
_users = 0


def _patch(module: ModuleType) -> None:
    class_name, name = _TARGETS[module.__name__]
    owner = getattr(module, class_name, None)
    if owner is None or name not in vars(owner) or (owner, name) in _patched:
        return
    method = vars(owner)[name]
    original = method.__func__ if isinstance(method, classmethod) else method

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        redirection = _in_context.get() or next(reversed(_in_process), None)
        ours = redirection(name) if redirection else None
        return original(*args, **kwargs) if ours is None else ours(original, *args, **kwargs)

    setattr(owner, name, classmethod(replacement) if isinstance(method, classmethod) else replacement)
    _patched[owner, name] = method, vars(owner)[name]


class _PatchingLoader:
    """Stands in for a module's own loader until that runs."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        with _lock:
            if _users:
                _patch(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _TARGETS:
            return None
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


def _count_user(change: int) -> None:
    """The methods are replaced for as long as there is a redirection."""
    global _users
    with _lock:
        _users += change
        if _users and _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
            for name in _TARGETS.keys() & sys.modules.keys():
                _patch(sys.modules[name])
        elif not _users:
            sys.meta_path.remove(_Finder)
            while _patched:
                (owner, name), (method, replacement) = _patched.popitem()
                # If someone has patched it since, their method calls ours, and both stay.
                if vars(owner).get(name) is replacement:
                    setattr(owner, name, method)


def redirect_process(redirection: Redirection, is_last_resort: bool) -> Callable[[], None]:
    """For all threads, until the function that this returns is called. Of several, the latest counts."""

    def undo() -> None:
        _in_process.remove(redirection)
        _count_user(-1)

    _count_user(1)
    _in_process.insert(0 if is_last_resort else len(_in_process), redirection)
    return undo


@contextlib.contextmanager
def redirected(redirection: Redirection) -> Iterator[None]:
    """For this thread alone. It comes before the process's."""
    _count_user(1)
    token = _in_context.set(redirection)
    try:
        yield
    finally:
        _in_context.reset(token)
        _count_user(-1)


@contextlib.contextmanager
def replacing_torch_load(ours: Callable[..., Any]) -> Iterator[None]:
    """`ours` gets the original and its arguments. PyTorch has been imported."""
    torch: Any = sys.modules["torch"]
    original, torch.load = torch.load, functools.partial(ours, torch.load)
    try:
        yield
    finally:
        torch.load = original
