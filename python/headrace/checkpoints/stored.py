"""An open checkpoint, wherever it came from."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.state_dicts import check_plain
from headrace.origins import Origin


@dataclasses.dataclass
class Stored:
    tensors: dict[str, Origin]  # Tied names have the same Origin.
    # From a save that was killed just before it could rename them.
    pending_files: dict[str, Path] = dataclasses.field(default_factory=dict)
    declared: engine.Quantization | None = None  # What the files say of themselves.
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)  # Modules' extra state that is not a tensor.
    versions: Mapping[str, Any] | None = None  # A state dict's `_metadata`, by which load hooks tell old layouts.
    path: Path | None = None  # The file or the index.
    metadata: dict[str, str] | None = None  # Set for safetensors.
    is_gguf: bool = False

    @staticmethod
    def of_state_dict(state: Mapping[str, Any], label: str, origin_of: Callable[[torch.Tensor], Origin]) -> "Stored":
        stored = Stored({}, versions=getattr(state, "_metadata", None))
        for name, value in state.items():
            if torch.is_tensor(value):
                check_plain(name, value, label)
                stored.tensors[name] = origin_of(value)
            else:
                stored.objects[name] = value
        return stored
