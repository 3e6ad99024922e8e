"""What a model with quantized weights remembers of its checkpoint, for saving."""

import collections
import dataclasses
import json
import uuid
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

import torch

from headrace._native import engine, torch_dtype
from headrace.checkpoints.stored import Stored
from headrace.checkpoints.writing import Outgoing
from headrace.loading.files import without_quantization
from headrace.loading.hub_files import CONFIG
from headrace.loading.matching import Offer, Pairing
from headrace.origins import Origin, Record
from headrace.streaming import spawning
from headrace.streaming.install import Settings
from headrace.streaming.views import CellView

_DTYPE, _CHECKPOINT = "_headrace_original_dtype", "_headrace_original_checkpoint"


class _Place(NamedTuple):
    shape: torch.Size
    format: engine.StorageFormat
    record: Record


def _identity_of(handle: CellView) -> Hashable:
    return handle._cell.mark, handle._sizes, handle._strides, handle._offset


def _is_as_it_was(tensor: Any, before: Any) -> bool:
    """A cast of the whole model, which leaves streamed weights as they rest, is no change to a buffer either."""
    if isinstance(tensor, CellView) or not torch.is_tensor(before):
        return isinstance(tensor, CellView) and not torch.is_tensor(before) and _identity_of(tensor) == before
    return torch.is_tensor(tensor) and not tensor.is_meta and torch.equal(tensor.cpu(), before.to(tensor.dtype))


def _put_back(config: dict[str, Any], declaring: dict[str, Any], plain: dict[str, Any]) -> None:
    """Gives `config` the entries that `declaring` has and `plain` lacks."""
    for key, value in declaring.items():
        if key not in plain:
            config[key] = value
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            _put_back(config[key], value, plain[key])


@dataclasses.dataclass(frozen=True)
class OriginalCheckpoint:
    """It keeps the files open, and holds no weight."""

    places: dict[str, _Place]
    ties: dict[str, str]
    metadata: dict[str, str]
    declaring_files: dict[str, str]
    # For each entry of the state dict after loading: a handle's identity, or a copy of any other tensor.
    loaded: dict[str, Any]

    @staticmethod
    def of(model: torch.nn.Module, stored: Stored) -> "OriginalCheckpoint | None":
        """None unless all the tensors rest in files."""
        homes: dict[Origin, str] = {}
        ties = {name: home for name, x in stored.tensors.items() if (home := homes.setdefault(x, name)) != name}
        places = {name: _Place(x.shape, x.format, x.record) for x, name in homes.items() if x.record is not None}
        state = model.state_dict(keep_vars=True)
        if stored.path is None or len(places) < len(homes) or not all(map(torch.is_tensor, state.values())):
            return None
        for tensor in state.values():
            if isinstance(tensor, CellView):
                tensor._cell.mark = uuid.uuid4().hex
        loaded = {
            name: _identity_of(x) if isinstance(x, CellView) else None if x.is_meta else x.detach().cpu().clone()
            for name, x in state.items()
        }
        files = engine.declaring_files(stored.path.parent, stored.pending_files)
        return OriginalCheckpoint(places, ties, stored.metadata or {}, files, loaded)

    def describes(self, state: Mapping[str, Any]) -> bool:
        """Whether no tensor of a state dict differs from what was loaded."""
        return state.keys() == self.loaded.keys() and all(_is_as_it_was(state[n], self.loaded[n]) for n in state)

    def tensors(self) -> dict[str, Outgoing]:
        return {name: Outgoing(Origin.of_record(*place), place.format) for name, place in self.places.items()}

    def declared_in(self, companions: dict[str, str]) -> dict[str, str]:
        """The files that a model writes beside its weights, with the declarations of these."""
        files = self.declaring_files | companions
        if CONFIG in self.declaring_files and CONFIG in companions:
            config, declaring = json.loads(companions[CONFIG]), json.loads(self.declaring_files[CONFIG])
            _put_back(config, declaring, without_quantization(declaring))
            files[CONFIG] = json.dumps(config, indent=2, sort_keys=True) + "\n"
        return files

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Any pickle but a spawned process's holds the weights' values, and so has no use for this."""
        parts = [part for place in self.places.values() for part in place.record]
        if spawning.is_starting_a_process() and spawning.can_be_sent(parts):
            return OriginalCheckpoint, tuple(getattr(self, field.name) for field in dataclasses.fields(self))
        return type(None), ()


def _is_encoded(format: engine.StorageFormat) -> bool:
    return not (format.is_plain or format.scaled)


def _dtype_before_quantizing(offer: Offer | None, pairing: Pairing) -> torch.dtype:
    """The one that config.json names, or that the layout shows, or that most of the plain values have."""
    raw, decoding = (offer.raw, offer.decoding) if offer else (None, None)
    if raw and raw.path and (named := engine.configured_dtype(raw.path.parent, raw.pending_files)) is not None:
        return torch_dtype(named)
    if decoding and decoding.original_dtype:
        return decoding.original_dtype
    counts: collections.Counter[torch.dtype] = collections.Counter()
    origins = [slot.origin.at_rest for slot in pairing.slots]
    if decoding:  # Here the weights that are decoded as they load would pass for float32.
        origins = [x for x in decoding.stored.tensors.values() if x.record is not None or x.tensor is not None]
    for origin in origins:
        if origin.format.is_plain and origin.dtype.is_floating_point and origin.dtype.itemsize > 1:
            counts[origin.dtype] += origin.shape.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


def remember_original(model: torch.nn.Module, offer: Offer | None, pairing: Pairing, settings: Settings) -> None:
    """Call it once the model has its weights. A GGUF file does not tell what they were before."""
    if offer is None and _DTYPE in vars(model):
        return
    vars(model).pop(_DTYPE, None)
    vars(model).pop(_CHECKPOINT, None)
    raw, decoding = (offer.raw, offer.decoding) if offer else (None, None)
    formats = [x._cell.layout.format for x in model.parameters() if isinstance(x, CellView)]
    formats += [slot.origin.format for slot in pairing.slots]
    if (raw and raw.is_gguf) or not (decoding or any(map(_is_encoded, formats))):
        return
    if offer is None and any(_is_encoded(slot.origin.at_rest.format) for slot in pairing.slots):
        return
    vars(model)[_DTYPE] = _dtype_before_quantizing(offer, pairing)
    if raw and decoding and settings.storage_dtype is None and not pairing.missing:
        vars(model)[_CHECKPOINT] = OriginalCheckpoint.of(model, raw)


def original_dtype(model: torch.nn.Module) -> torch.dtype | None:
    """What the weights were before they were quantized. None if they are not."""
    return vars(model).get(_DTYPE)


def original_checkpoint(model: torch.nn.Module) -> OriginalCheckpoint | None:
    return vars(model).get(_CHECKPOINT)
