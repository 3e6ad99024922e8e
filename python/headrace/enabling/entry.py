"""`enable`. Nothing here imports PyTorch before the program has."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from headrace import patching
from headrace.enabling import for_trainers
from headrace.enabling.deepspeed_name import standing_in_for_deepspeed
from headrace.errors import ArgumentError

if TYPE_CHECKING:
    from headrace.loading.pretrained import Loaders

# Each option reaches child processes in the variable of its name. cli/exec.cpp sets the same ones.
_PREFIX = "HEADRACE_ENABLE_"
_TEXTS = ["budget", "host_budget", "dtype", "storage_dtype", "device", "io", "offload_dir", "cache_dir"]
_TEXTS += ["attn_implementation", "experts_implementation"]
_FLAGS = ("exact", "compile", "allow_missing", "local_files_only", "trust_remote_code")
_SITE = str(Path(__file__).with_name("site"))


def _as_text(name: str, value: Any) -> str:
    if name in _FLAGS:
        return "1" if value else "0"
    if name.endswith("_dir"):
        return str(Path(value).expanduser().absolute())
    return str(getattr(value, "bytes", value)).removeprefix("torch.")


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Enabled:
    """It is in force from when it is made, and until the end of a `with` block if it is used in one."""

    def __init__(self, options: dict[str, Any], is_inherited: bool = False) -> None:
        self._options = options
        if "torch" in sys.modules and not is_inherited:  # Otherwise the options are checked when a model is loaded.
            _ = self._loaders
        with contextlib.ExitStack() as undo:
            # What a process has inherited comes into force late, and must not overrule the program's own call.
            undo.callback(patching.redirect_process(self._redirection, is_last_resort=is_inherited))
            undo.enter_context(standing_in_for_deepspeed())
            for name, value in {} if is_inherited else self._variables().items():
                undo.callback(_set_variable, name, os.environ.get(name))
                _set_variable(name, value)
            self._undo = undo.pop_all()

    @functools.cached_property
    def _loaders(self) -> "Loaders":
        from headrace.loading.pretrained import Loaders

        return Loaders(self._options, as_the_library=True)

    def _redirection(self, name: str) -> Callable[..., Any] | None:
        return for_trainers.REPLACEMENTS.get(name) or self._loaders.redirection(name)

    def _variables(self) -> dict[str, str | None]:
        given = {name: _as_text(name, value) for name, value in self._options.items()}
        others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", _SITE)]
        variables = {_PREFIX + name.upper(): given.get(name) for name in (*_TEXTS, *_FLAGS)}
        return variables | {"PYTHONPATH": os.pathsep.join([_SITE, *others])}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()


def enable(budget: Any = None, **load_options: Any) -> Enabled:
    """From now on transformers' and diffusers' `from_pretrained` stream, and `import deepspeed` gives headrace's.

    All their models share `budget`. `load_options` are those of `load` that can hold for every model, such as `io` and
    `storage_dtype`. Child processes are enabled too, each with a budget of its own. The end of a `with` block undoes
    it, and models that were loaded inside go on streaming.
    """
    if unknown := [name for name in load_options if name not in (*_TEXTS, *_FLAGS)]:
        raise ArgumentError(
            f"enable does not take {unknown[0]!r}. Pass it where the model is loaded. These hold for every model: "
            f"{', '.join((*_TEXTS, *_FLAGS))}."
        )
    return Enabled({name: value for name, value in (load_options | {"budget": budget}).items() if value is not None})


@functools.cache
def enable_as_inherited() -> Enabled:
    """With the options that `headrace exec`, or a parent's `enable`, has left in the environment."""
    found = {name: os.environ[key] for name in (*_TEXTS, *_FLAGS) if (key := _PREFIX + name.upper()) in os.environ}
    if wrong := [name for name in _FLAGS if found.get(name, "0") not in ("0", "1")]:
        raise ArgumentError(f"{_PREFIX}{wrong[0].upper()} is {found[wrong[0]]!r}. Set it to 1 or 0.")
    return Enabled({name: text == "1" if name in _FLAGS else text for name, text in found.items()}, is_inherited=True)
