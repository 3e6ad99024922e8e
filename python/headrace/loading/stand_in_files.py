"""Letting diffusers' own `from_single_file` arrange a file's tensors, while they stay in that file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.contents import every_tensor, is_persistent, tied_groups
from headrace.checkpoints.quantized import decode, quantization_of
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.stored import Stored
from headrace.errors import CheckpointError, HeadraceError, describe
from headrace.loading.filling import fill
from headrace.loading.libraries import conventions_of
from headrace.loading.matching import Offer
from headrace.loading.saving import replace_save_pretrained
from headrace.loading.single_files import origin_behind, stand_ins_for
from headrace.origins import Origin
from headrace.rearranging import StandIn
from headrace.streaming.install import Settings, put


class OpenFile(dict[str, torch.Tensor]):
    """A file's tensors. A pipeline takes only a file's path, and then takes one that is a dictionary as it is."""

    def __init__(self, path: Path, stored: Stored) -> None:
        super().__init__(stand_ins_for(stored.tensors))
        self._path = path

    def __fspath__(self) -> str:
        return str(self._path)


def decoded(path: Path) -> Stored:
    """diffusers' converters drop the tensors that they do not know, so no scale may be left for them."""
    stored, label = open_checkpoint(path), engine.printable(str(path))
    if quantization_of(stored) is not None:
        stored = decode(stored, label).stored
        engine.refuse_quantization(quantization_of(stored), label)
    return stored


def _stream(model: torch.nn.Module, label: str, stored: Stored, settings: Settings) -> None:
    tensors: dict[str, Origin] = {}
    for names, tensor in tied_groups(every_tensor(model).items()):
        if tensor.is_meta or not is_persistent(model, names[0]):
            continue
        tensors |= dict.fromkeys(names, origin_behind(tensor))
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        put(model, names, torch.nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank)
    raw = Stored({}, is_gguf=stored.is_gguf)
    fill(conventions_of(model), Offer(label, tensors, {}, set(), [], raw), settings, runs_hooks=False)
    replace_save_pretrained(model, settings.saves_as_the_library)


def load(from_single_file: Callable[[OpenFile], Any], path: Path, stored: Stored, settings: Settings) -> Any:
    """The model or the pipeline that `from_single_file` makes of the file, streamed."""
    label = engine.printable(str(path))
    try:
        with torch.inference_mode(False):
            made = from_single_file(OpenFile(path, stored))
    except HeadraceError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"diffusers makes nothing of {label} ({describe(error)}). Pass config=, the name or folder of a model or "
            "pipeline that has the same configuration, and any component that the file lacks."
        ) from error
    for model in [made] if isinstance(made, torch.nn.Module) else made.components.values():
        if isinstance(model, torch.nn.Module) and any(isinstance(x, StandIn) for x in every_tensor(model).values()):
            _stream(model, label, stored, settings)
    return made
