"""How the models of each library relate to their checkpoints."""

import copy
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.origins import Origin
from headrace.streaming.install import owner_of

Tensors = dict[str, torch.Tensor]


class Conventions:
    """The rules for a plain module."""

    stem: str = engine.TRANSFORMERS_STEM
    unties_unequal_weights = False
    report_type: type = list  # What the library's `output_loading_info` gives names in.
    key_mapping: dict[str, str] | None = None  # The caller's own patterns for renaming stored tensors.

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.new_names: dict[str, str] = {}  # `rename` notes here which of the model's tensors each stored one goes to.

    def extra_files(self) -> tuple[str, ...]:
        """Files beside the checkpoint whose tensors are added to it, or take the place of its own."""
        return ()

    def rename(self, stored: dict[str, Origin]) -> dict[str, Origin]:
        """The checkpoint under the model's names."""
        return stored

    def names_for(self, stored: Iterable[str]) -> dict[str, str]:
        """The name of the model's tensor that each stored one would go to, as far as names alone tell."""
        return {name: name for name in stored}

    def forget_quantization(self) -> None:
        """Takes the declaration out of the configuration of a model whose layers hold decoded weights."""

    def initialise_all_but(self, stored: Collection[str]) -> None:
        """Gives a new model's other tensors the values that the library's `from_pretrained` would, if it has any."""

    def finish_loading(self, folder: Path, trust_remote_code: bool, runs_override: bool) -> None:
        """What the library's `from_pretrained` does once the weights are in place, and a class's override of it."""

    def may_be_missing(self, name: str) -> bool:
        return engine.may_be_missing(name)

    def may_be_unused(self, name: str) -> bool:
        return False

    def initial_value(self, name: str, empty: torch.Tensor, is_new: bool) -> torch.Tensor | None:
        """What a tensor that was built without values should hold, if the model knows. A new one is to be trained.

        It runs the model's own initialiser on a stand-in for the module, and checks that it set every value.
        """
        owner, leaf = owner_of(self.model, name)
        if (initialise := self.initialiser(name, is_new)) is None:
            return None
        unset = torch.nan if empty.is_floating_point() else True if empty.dtype == torch.bool else -(1 << 7)
        stand_in = copy.copy(owner)
        for table in ("_parameters", "_buffers"):
            blanks = {key: old if old is None else old.to("meta") for key, old in getattr(owner, table).items()}
            if leaf in blanks:
                blanks[leaf] = torch.full_like(empty, unset, device="cpu")
            stand_in.__dict__[table] = blanks
        with torch.no_grad():
            initialise(stand_in)
        value: torch.Tensor = getattr(stand_in, leaf)
        if value.is_meta or (value.isnan().any() if value.is_floating_point() else (value == unset).all()):
            return None
        return value

    def initialiser(self, name: str, is_new: bool) -> Callable[[Any], None] | None:
        """The function that initialises a tensor's module. None for a module with children, which it would change."""
        owner = owner_of(self.model, name)[0]
        return getattr(type(owner), "reset_parameters", None) if is_new and not owner._modules else None

    def is_kept_wide(self, name: str) -> bool:
        return any(f".{part}." in f".{name}." for part in getattr(self.model, "_keep_in_fp32_modules", None) or ())

    def dtype_of(self, name: str, tensor: torch.Tensor, asked: torch.dtype | None) -> torch.dtype:
        """The dtype in which a floating-point tensor computes."""
        if self.is_kept_wide(name):
            return torch.float32
        return asked or (torch.float64 if tensor.dtype == torch.float64 else torch.float32)

    def for_saving(self, tensors: Tensors, ties: dict[str, str]) -> tuple[Tensors, dict[str, str]]:
        """The model's tensors and their further names, as the checkpoint should have them."""
        return tensors, ties

    def companions(self, saved_dtype: torch.dtype | None) -> dict[str, str]:
        """The text of the files that are saved beside the weights."""
        return {}


class DiffusersConventions(Conventions):
    stem = engine.DIFFUSERS_STEM
    model: Any

    def rename(self, stored: dict[str, Origin]) -> dict[str, Origin]:
        renamed = dict(stored)
        if hasattr(self.model, "_fix_state_dict_keys_on_load"):
            self.model._fix_state_dict_keys_on_load(renamed)
        moved = {origin: name for name, origin in renamed.items() if name not in stored}
        self.new_names = {name: moved[origin] for name, origin in stored.items() if origin in moved}
        return renamed

    def forget_quantization(self) -> None:
        config = vars(self.model).get("_internal_dict", {})
        if "quantization_config" in config:
            kept = {key: value for key, value in config.items() if key != "quantization_config"}
            vars(self.model)["_internal_dict"] = type(config)(kept)

    def may_be_unused(self, name: str) -> bool:
        patterns = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, name) for pattern in patterns)

    def companions(self, saved_dtype: torch.dtype | None) -> dict[str, str]:
        return {"config.json": self.model.to_json_string()}
