"""Load and run models that are larger than memory.

The public interface is the names in ``__all__`` and the packages under ``headrace.compat``. Every other module is
private. Importing this package imports neither PyTorch nor the engine: each name is loaded on first use.
"""

import importlib

from headrace._version import __version__
from headrace.errors import BudgetError, CheckpointError, HeadraceError

_HOMES: dict[str, str] = {}

__all__ = [
    "BudgetError",
    "CheckpointError",
    "HeadraceError",
    "__version__",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
