"""peft's adapters: finding one and its base model, applying it as transformers does, and saving the two."""

import dataclasses
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch

from headrace._native import PathLike, engine, path_argument
from headrace.checkpoints.reading import open_checkpoint
from headrace.errors import ArgumentError, CheckpointError, HeadraceError, describe
from headrace.loading.files import clean_view, read_json_object
from headrace.loading.hub import Source
from headrace.loading.hub_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_own_weights
from headrace.loading.hub_gguf import gguf_path
from headrace.loading.matching import listed
from headrace.origins import Origin

AdapterArgument = PathLike | Literal[False] | None

# peft moves a layer that it adapts into one of these attributes of a layer of its own.
_HOLDERS = ("base_layer", "original_module", "token_adapter")
_BASE_NAMES = "_headrace_names_before_adapter"


def adapter_in(folder: Path) -> Path | None:
    return folder if os.path.lexists(folder / ADAPTER_CONFIG) else None


def _has_an_adapter(model: torch.nn.Module) -> bool:
    return any(hasattr(module, "peft_config") for module in model.modules())


def warn_of_ignored_adapter(checkpoint: PathLike, model: torch.nn.Module) -> None:
    warning = engine.describe_ignored_adapter(path_argument(checkpoint), type(model).__name__)
    if warning and not _has_an_adapter(model):
        warnings.warn(warning, stacklevel=4)


def adapter_beside(checkpoint: PathLike, model: torch.nn.Module) -> "Adapter | None":
    """The adapter beside a checkpoint. It is applied only to a transformers model that has none yet."""
    folder = adapter_in(path_argument(checkpoint))
    if folder and Adapter.can_go_on(model) and not _has_an_adapter(model):
        return Adapter(folder)
    warn_of_ignored_adapter(checkpoint, model)
    return None


def _holds_a_model(folder: Path) -> bool:
    return has_own_weights(folder, os.listdir(folder))


def _base_of(source: Source, adapter: Path, gguf_file: PathLike | None) -> tuple[Source, Path]:
    config, label = read_json_object(adapter / ADAPTER_CONFIG), engine.printable(os.fspath(source.name))
    remedy = "Load the base model by its own name or folder, and give this one as the adapter."
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise CheckpointError(f"{label} is an adapter that does not name its base model. {remedy}")
    base = dataclasses.replace(source, name=name, subfolder=None, revision=str(revision) if revision else None)
    try:
        folder = gguf_path(base, gguf_file) or base.folder()
    except CheckpointError as error:
        raise CheckpointError(f"{label} is an adapter, whose base model cannot be opened: {error} {remedy}") from error
    if adapter_in(folder) and not _holds_a_model(folder):
        raise CheckpointError(f"{label} is an adapter, and so is what it names as its base model. {remedy}")
    return base, folder


def _given_adapter(source: Source, adapter: AdapterArgument) -> Path | None:
    """The folder of the adapter that the argument names."""
    if not (adapter is None or adapter is False or isinstance(adapter, str | os.PathLike)):
        raise ArgumentError(f"adapter takes a name, a folder or False, not {type(adapter).__name__}. Save it first.")
    if not adapter:
        return None
    if engine.is_gguf_file(path_argument(adapter)):
        raise CheckpointError(
            f"{engine.printable(os.fspath(adapter))} is a GGUF file, and adapters are read only as peft saves them. "
            "Give the folder that it was converted from."
        )
    given = dataclasses.replace(source, name=adapter, variant=None, subfolder=None, revision=None).folder()
    if not adapter_in(given):
        raise CheckpointError(
            f"{engine.printable(os.fspath(adapter))} is not an adapter: it has no {ADAPTER_CONFIG}. Give the "
            "folder that peft's save_pretrained wrote."
        )
    return given


def _names_a_file_of_its_base(source: Source, gguf_file: PathLike | None) -> bool:
    """Whether the source is a local adapter alone, which does not hold `gguf_file`."""
    if gguf_file is None:
        return False
    folder = path_argument(source.name) / (source.subfolder or "")
    return bool(adapter_in(folder)) and not os.path.lexists(folder / str(gguf_file)) and not _holds_a_model(folder)


def locate(source: Source, adapter: AdapterArgument, gguf_file: PathLike | None) -> tuple[Source, Path, Path | None]:
    """The base model's source, its folder or its one file, and the folder of the adapter that goes on it, if any."""
    given = _given_adapter(source, adapter)
    if not _names_a_file_of_its_base(source, gguf_file) and (path := gguf_path(source, gguf_file)):
        return source, path, given
    if path_argument(source.name).is_file():
        return source, path_argument(source.name), given
    folder = source.folder()
    own = adapter_in(folder)
    if own and not _holds_a_model(folder):
        if given:
            raise ArgumentError(
                f"{engine.printable(os.fspath(source.name))} is itself an adapter. Load its base model with one "
                "adapter, and add the other with model.load_adapter."
            )
        source, folder = _base_of(source, own, gguf_file)
    return source, folder, given or (own if adapter is None else None)


def has_tokenizer(adapter: Path) -> bool:
    """An adapter that was trained with new tokens or another chat template brings its own."""
    names = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
    return any((adapter / name).exists() for name in names)


class Adapter:
    """An adapter's files, checked before the base model is loaded."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._label = folder, engine.printable(str(folder))
        if importlib.util.find_spec("peft") is None:
            raise CheckpointError(
                f"{self._label} holds an adapter, which needs peft. Run 'pip install peft', or load the base model "
                "alone with adapter=False."
            )
        if read_json_object(folder / ADAPTER_CONFIG).get("num_virtual_tokens"):
            raise CheckpointError(
                f"{self._label} is an adapter that learns a prompt, which only peft's own model class can run. Load "
                "the base model with adapter=False, and give it to peft.PeftModel.from_pretrained."
            )
        weights = next((folder / name for name in ADAPTER_WEIGHTS if os.path.lexists(folder / name)), None)
        if weights is None:
            raise CheckpointError(
                f"{self._label} has an adapter's {ADAPTER_CONFIG}, but not its {ADAPTER_WEIGHTS[0]}. Download "
                "that too, or remove the former if the adapter has been merged."
            )
        self._tensors = open_checkpoint(weights).tensors

    def replacements(self) -> dict[str, Origin]:
        """The adapter's tensors by the base model's names. The base's files may lack a head that was trained here."""
        return {name.removeprefix("base_model.model."): origin for name, origin in self._tensors.items()}

    @staticmethod
    def can_go_on(model: torch.nn.Module) -> bool:
        modeling = sys.modules.get("transformers.modeling_utils")
        return modeling is not None and isinstance(model, modeling.PreTrainedModel)

    def check_can_go_on(self, model: torch.nn.Module) -> None:
        if not self.can_go_on(model):
            raise ArgumentError(
                f"The adapter in {self._label} can go only on a transformers model, which {type(model).__name__} is "
                "not. Load the model with adapter=False, then use its library's own method, such as load_lora_adapter."
            )

    def apply_to(self, model: Any, name: str = "default") -> None:
        names, conversions = list(model.state_dict(keep_vars=True)), model._weight_conversions
        remedy = (
            "Use the base model that it was trained on, and as model_class the class of its task. If it changed the "
            "vocabulary's size, or its method is one that transformers lacks, load the base model with adapter=False "
            "and give that to peft.PeftModel.from_pretrained."
        )
        # peft saves DoRA's magnitudes without the last part of their names, which transformers does not put back.
        state = {
            f"{key}.weight" if key.endswith("lora_magnitude_vector") else key: origin.read()
            for key, origin in self._tensors.items()
        }
        try:
            with clean_view(self._folder) as clean:
                report = model.load_adapter(str(clean), name, adapter_state_dict=state)
        except HeadraceError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"The adapter in {self._label} does not fit {type(model).__name__} ({describe(error)}). {remedy}"
            ) from error
        # transformers only logs these, and would run the model with part of the adapter, or with none.
        for problem, found in (("lacks", report.missing_keys), ("has no place in it for", report.unexpected_keys)):
            if found:
                raise CheckpointError(
                    f"The adapter in {self._label} does not fit {type(model).__name__}: it {problem} "
                    f"{listed(sorted(found))}. {remedy}"
                )
        # Saving reverses these on the base model's names, and load_adapter has put the adapter's in their place.
        model._weight_conversions = conversions
        model.__dict__[_BASE_NAMES] = names


def has_applied_adapter(model: torch.nn.Module) -> bool:
    return _BASE_NAMES in model.__dict__ and bool(getattr(model, "peft_config", None))


def base_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each of the base model's tensors, the name that it had before the adapter was applied."""
    bare = {".".join(part for part in name.split(".") if part not in _HOLDERS): name for name in names}
    inits = [getattr(config, "init_lora_weights", True) for config in model.peft_config.values()]
    # Most of the named initialisations, such as PiSSA, move part of each weight into the adapter on every load.
    is_changed = any(isinstance(init, str) and init != "gaussian" for init in inits)
    is_changed |= any(getattr(module, "merged_adapters", None) for module in model.modules())
    if is_changed or not bare.keys() >= set(model.__dict__[_BASE_NAMES]):
        raise ArgumentError(
            "This model's adapter has changed its base weights, so saving both would apply it twice. Save the adapter "
            "alone, with model.save_pretrained."
        )
    return {bare[name]: name for name in model.__dict__[_BASE_NAMES]}


def save_adapter(model: Any, folder: PathLike) -> None:
    """For a model with an adapter, transformers' method saves that alone. Some classes override it to save more."""
    sys.modules["transformers.modeling_utils"].PreTrainedModel.save_pretrained(model, path_argument(folder))
