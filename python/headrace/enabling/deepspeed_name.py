"""Makes `headrace.compat.deepspeed` answer to DeepSpeed's own name, as a module and as an installed package."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from headrace._version import DEEPSPEED_VERSION

_NAME, _HOME = "deepspeed", "headrace.compat."


class _Distribution(importlib.metadata.Distribution):
    """transformers and accelerate ask for its version before they import it."""

    def read_text(self, filename: str) -> str | None:
        is_asked = filename == "METADATA"
        return f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {DEEPSPEED_VERSION}\n" if is_asked else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / "compat" / path


class _Finder:
    """It is the modules' loader too."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _NAME or (name != _NAME and importlib.util.find_spec(_HOME + name) is None):
            return None
        return ModuleSpec(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def find_distributions(context: Any = None) -> list[importlib.metadata.Distribution]:
        return [_Distribution()] if getattr(context, "name", None) == _NAME else []

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """An import gives whatever is under its name by now, so both names lead to the same module."""
        sys.modules[module.__name__] = importlib.import_module(_HOME + module.__name__)


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}


_users = 0
_hidden: dict[str, ModuleType] = {}


@contextlib.contextmanager
def standing_in_for_deepspeed() -> Iterator[None]:
    """A real DeepSpeed that has been imported is hidden meanwhile."""
    global _users
    if not _users:
        _hidden.update(_take_modules())
        sys.meta_path.insert(0, _Finder)
        # transformers chooses its configuration's base class on import, by whether DeepSpeed was there.
        integration = sys.modules.get("transformers.integrations.deepspeed")
        if getattr(integration, "DeepSpeedConfig", None) is object:
            importlib.reload(integration)  # type: ignore[arg-type]
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            sys.meta_path.remove(_Finder)
            _take_modules()
            sys.modules.update(_hidden)
            _hidden.clear()
