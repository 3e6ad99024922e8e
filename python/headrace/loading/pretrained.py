"""What runs in place of the libraries' own `from_pretrained` and `from_single_file`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from headrace import patching
from headrace._native import engine, size_argument
from headrace.budget import Budget
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, BudgetError, CheckpointError, HeadraceError
from headrace.loading import single_files, stand_in_files
from headrace.loading.adapters import locate
from headrace.loading.hub import Source
from headrace.loading.hub_files import MODEL_INDEX
from headrace.loading.opening import load_located
from headrace.loading.options import Request, check_honoured, place
from headrace.streaming.install import Settings

_OF_THE_SOURCE = ("variant", "subfolder", "revision", "token", "cache_dir", "local_files_only", "trust_remote_code")
_OF_THE_SETTINGS = ("budget", "host_budget", "dtype", "storage_dtype", "device", "io", "offload_dir", "exact")
_BUDGETS = ("budget", "host_budget")


def _is_share(size: Any) -> bool:
    return isinstance(size, str) and size.strip().endswith("%")


def _is_given(options: Mapping[str, Any], name: str) -> bool:
    """The libraries pass False on for flags that were not given, but None for trust_remote_code."""
    value = options.get(name)
    return value is not None and (value is not False or name == "trust_remote_code")


def _bytes_of(stored: Stored) -> int:
    return sum(engine.stored_bytes(x.at_rest.format, x.at_rest.shape) for x in set(stored.tensors.values()))


def _component_bytes(folder: Path, variant: str | None) -> int:
    """0 for a folder without weights, such as a tokenizer's."""
    for each in dict.fromkeys((variant, None, "fp16", "bf16")):
        with contextlib.suppress(CheckpointError):
            return _bytes_of(open_checkpoint(folder, each))
    return 0


class Loaders:
    """Streams the models that a program or a pipeline asks a library for, within one budget.

    `options` are `load`'s. With `as_the_library`, the library's defaults apply, and what cannot be streamed is left to
    it.
    """

    def __init__(self, options: Mapping[str, Any], as_the_library: bool) -> None:
        self._own = {name: options[name] for name in _OF_THE_SETTINGS if options.get(name) is not None}
        self._defaults = {name: x for name, x in options.items() if name not in _OF_THE_SETTINGS and x is not None}
        self._allows_missing = self._defaults.pop("allow_missing", as_the_library)
        self._compiles, self._as_the_library = self._defaults.pop("compile", False), as_the_library
        Settings.of(**self._own)  # A mistake in these is no reason to load plainly.
        for name in self._own.keys() & _BUDGETS:
            if not isinstance(size := self._own[name], Budget) and not _is_share(size):
                self._own[name] = Budget(size)
        self._shares: dict[tuple[str, Path], Budget] = {}

    def redirection(self, name: str) -> Callable[..., Any] | None:
        return {"from_pretrained": self._from_pretrained, "from_single_file": self._from_single_file}.get(name)

    def _chosen(self, options: dict[str, Any], usual_dtype: str | None) -> dict[str, Any]:
        """Takes the arguments of `Settings.of` out of a call's. Of the call's budget and this one, this one counts."""
        dtype, placed = options.pop("dtype", None), place(options)
        asked, own = dtype or placed.get("dtype"), self._own
        asked = asked.get("", torch.get_default_dtype()) if isinstance(asked, Mapping) else asked
        chosen = own | placed | {name: own[name] for name in (*_BUDGETS, "offload_dir") if name in own}
        chosen["dtype"] = own.get("dtype", asked or usual_dtype) if asked in (None, "auto") else asked
        if self._as_the_library:
            chosen.setdefault("device", torch.get_default_device())
        return chosen | {"allow_missing": self._allows_missing}

    def _settings(self, chosen: dict[str, Any], whole: Path | None, measure: Callable[[], int]) -> Settings:
        """The components of a pipeline, which is at `whole`, have one budget even if it is a share."""
        for name in _BUDGETS:
            if whole is not None and _is_share(chosen.get(name)):
                if (name, whole) not in self._shares:
                    self._shares[name, whole] = Budget(size_argument(chosen[name], measure()))
                chosen[name] = self._shares[name, whole]
        return dataclasses.replace(Settings.of(**chosen), saves_as_the_library=self._as_the_library)

    def _or_plainly(self, ours: Callable[[], Any], plain: Callable[[], Any], name: Any) -> Any:
        """If the library fails too, its error is the one that the program expects."""
        try:
            return ours()
        except HeadraceError as error:
            if isinstance(error, BudgetError) or not self._as_the_library:
                raise
            reason = str(error)
        with patching.redirected(lambda _: None):
            result = plain()
        label = engine.printable(os.fspath(name)) if isinstance(name, str | os.PathLike) else "This model"
        warnings.warn(
            f"headrace cannot stream {label}, so it is loaded whole, outside the budget: {reason}", stacklevel=4
        )
        return result

    def _from_pretrained(
        self, original: Any, cls: type, pretrained_model_name_or_path: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        name = pretrained_model_name_or_path
        return self._or_plainly(
            lambda: self._stream_folder(cls, name, args, dict(kwargs)),
            lambda: original(cls, name, *args, **kwargs),
            name,
        )

    def _stream_folder(self, cls: type, name: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        is_diffusers = hasattr(cls, "register_to_config")
        if not isinstance(name, str | os.PathLike):
            check_honoured(options)  # One of them, such as state_dict, is usually the reason.
            raise ArgumentError("It has no name or folder, so there are no files to stream from.")
        options |= {key: value for key, value in self._defaults.items() if not _is_given(options, key)}
        usual_dtype = ("float32" if is_diffusers else "auto") if self._as_the_library else None
        chosen, gguf_file = self._chosen(options, usual_dtype), options.pop("gguf_file", None)
        where = {key: options.pop(key) for key in _OF_THE_SOURCE if key in options}
        source = Source(name, **{key: value for key, value in where.items() if value not in (None, "")})
        request = Request.of(options, cls)
        request.model_arguments, request.is_from_pretrained = args, True
        source, path, adapter = locate(source, request.adapter_for(source), gguf_file)
        whole = path.absolute().parent

        def measure() -> int:
            return sum(_component_bytes(part, source.variant) for part in whole.iterdir() if part.is_dir())

        settings = self._settings(chosen, whole if (whole / MODEL_INDEX).exists() else None, measure)
        return load_located(path, source, settings, request, adapter, self._compiles)

    def _from_single_file(self, original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
        keys = ("pretrained_model_link_or_path_or_dict", "pretrained_model_link_or_path")
        name = args[0] if args else next((kwargs[key] for key in keys if key in kwargs), None)
        if isinstance(name, stand_in_files.OpenFile):  # It is a component's turn, in a pipeline that is being streamed.
            return original(cls, *args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key not in keys}
        return self._or_plainly(
            lambda: self._stream_file(original, cls, name, options), lambda: original(cls, *args, **kwargs), name
        )

    def _stream_file(self, original: Any, cls: type, name: Any, options: dict[str, Any]) -> Any:
        path = single_files.file_named(name, options)
        stored = stand_in_files.decoded(path)
        if stored.is_gguf and hasattr(options.get("quantization_config"), "compute_dtype"):
            options.setdefault("torch_dtype", options.pop("quantization_config").compute_dtype)
        check_honoured(options)
        if (device := options.pop("device", None)) is not None:
            options.setdefault("device_map", device)
        chosen = self._chosen(options, "float32" if self._as_the_library else None)
        settings = self._settings(chosen, path.absolute(), lambda: _bytes_of(stored))
        settings.follow_checkpoint(stored.tensors.values())
        options["torch_dtype"] = settings.dtype or torch.float32
        return stand_in_files.load(lambda file: original(cls, file, **options), path, stored, settings)
