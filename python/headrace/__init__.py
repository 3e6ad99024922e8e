"""Load, run and train models that are larger than memory.

The public interface is the names in ``__all__`` and the packages under ``headrace.compat``. Every other module is
private. Importing this package imports neither PyTorch nor the engine: each name is loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING

from headrace._version import __version__
from headrace.errors import BudgetError, CheckpointError, HeadraceError

if TYPE_CHECKING:
    from headrace.budget import Budget
    from headrace.checkpoints.reading import load_state_dict
    from headrace.checkpoints.writing import save_state_dict
    from headrace.enabling.entry import enable
    from headrace.generating.entry import generate
    from headrace.loading.entry import load, stream
    from headrace.loading.from_file import load_tokenizer
    from headrace.loading.saving import save
    from headrace.regions.compiling import compile_regions, compile_report
    from headrace.regions.exporting import export_region
    from headrace.streaming.empty import init_empty_weights
    from headrace.streaming.statistics import stats
    from headrace.streaming.timelines import timeline
    from headrace.training.entry import initialize

_HOMES = {
    "Budget": "headrace.budget",
    "compile_regions": "headrace.regions.compiling",
    "compile_report": "headrace.regions.compiling",
    "enable": "headrace.enabling.entry",
    "export_region": "headrace.regions.exporting",
    "generate": "headrace.generating.entry",
    "init_empty_weights": "headrace.streaming.empty",
    "initialize": "headrace.training.entry",
    "load": "headrace.loading.entry",
    "load_state_dict": "headrace.checkpoints.reading",
    "load_tokenizer": "headrace.loading.from_file",
    "save": "headrace.loading.saving",
    "save_state_dict": "headrace.checkpoints.writing",
    "stats": "headrace.streaming.statistics",
    "stream": "headrace.loading.entry",
    "timeline": "headrace.streaming.timelines",
}

__all__ = [
    "Budget",
    "BudgetError",
    "CheckpointError",
    "HeadraceError",
    "__version__",
    "compile_regions",
    "compile_report",
    "enable",
    "export_region",
    "generate",
    "init_empty_weights",
    "initialize",
    "load",
    "load_state_dict",
    "load_tokenizer",
    "save",
    "save_state_dict",
    "stats",
    "stream",
    "timeline",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
