"""What a model with quantized weights remembers of its checkpoint, for saving."""

import dataclasses
import json
import uuid
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch

from headrace._native import engine, torch_dtype
from headrace.checkpoints.stored import Stored
from headrace.checkpoints.writing import Outgoing
from headrace.errors import CheckpointError
from headrace.loading.files import without_quantization
from headrace.loading.hub_files import CONFIG
from headrace.loading.matching import Offer
from headrace.origins import Origin, Record, is_quantized
from headrace.streaming import spawning
from headrace.streaming.install import Slot
from headrace.streaming.views import CellView, origin_of

_DTYPE, _CHECKPOINT = "_headrace_original_dtype", "_headrace_original_checkpoint"


class _Place(NamedTuple):
    shape: torch.Size
    format: engine.StorageFormat
    record: Record


def _identity_of(handle: CellView) -> Hashable:
    return handle._cell.mark, handle._sizes, handle._strides, handle._offset


def _remembered(tensor: torch.Tensor, origin: Origin | None) -> Any:
    if isinstance(tensor, CellView):
        return _identity_of(tensor)
    if tensor.is_meta or (origin and origin.tensor is None and isinstance(tensor, torch.nn.Parameter)):
        return origin
    return tensor.detach().cpu().clone()


def _has_values_of(tensor: torch.Tensor, origin: Origin) -> bool:
    if tensor.is_meta or tensor.shape != origin.shape:
        return False
    try:
        pairs = zip(origin_of(tensor).parts(), origin.parts(), strict=True)
        return all(torch.equal(now, then.to(now.dtype)) for now, then in pairs)
    except CheckpointError:  # The file has changed since, which need not keep a model in memory from being saved.
        return False


def _is_as_it_was(tensor: Any, before: Any) -> bool:
    """A cast of the whole model, which leaves streamed weights as they rest, is no change to a buffer either."""
    if isinstance(before, Origin):
        return torch.is_tensor(tensor) and _has_values_of(tensor, before)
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
    # For each entry of the state dict after loading: a handle's identity, the origin of any other parameter or of an
    # offloaded buffer, or a copy.
    loaded: dict[str, Any]

    @staticmethod
    def of(model: torch.nn.Module, stored: Stored, slots: list[Slot]) -> "OriginalCheckpoint | None":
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
        origins = {name: slot.origin for slot in slots for name in slot.names}
        loaded = {name: _remembered(tensor, origins.get(name)) for name, tensor in state.items()}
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
        is_streamed = not any(isinstance(each, Origin) for each in self.loaded.values())
        if is_streamed and spawning.is_starting_a_process() and spawning.can_be_sent(parts):
            return OriginalCheckpoint, tuple(getattr(self, field.name) for field in dataclasses.fields(self))
        return type(None), ()


def _dtype_before_quantizing(offer: Offer | None, slots: list[Slot]) -> torch.dtype:
    raw, decoding = (offer.raw, offer.decoding) if offer else (None, None)
    configured = engine.configured_dtype(raw.path.parent, raw.pending_files) if raw and raw.path else None
    origins = [slot.origin.at_rest for slot in slots]
    if decoding:  # Here the weights that are decoded as they load would pass for float32.
        origins = [x for x in decoding.stored.tensors.values() if x.record is not None or x.tensor is not None]
    shown = decoding.original_dtype if decoding else None
    return torch_dtype(engine.original_dtype(configured, shown, [(x.format, list(x.shape)) for x in origins]))


def remember_original(
    model: torch.nn.Module,
    offer: Offer | None,
    slots: list[Slot],
    is_complete: bool,
    storage: engine.DType | None = None,
) -> None:
    """Call it once the model has its weights. A GGUF file does not tell what they were before.

    `is_complete` says that the offer gave every tensor.
    """
    if offer is None and original_dtype(model):
        return
    for module in model.modules():
        vars(module).pop(_DTYPE, None)
    vars(model).pop(_CHECKPOINT, None)
    raw, decoding = (offer.raw, offer.decoding) if offer else (None, None)
    resting = [x._cell.layout.format for x in model.parameters() if isinstance(x, CellView)]
    if (raw and raw.is_gguf) or not (decoding or any(map(is_quantized, resting + [x.origin.format for x in slots]))):
        return
    if offer is None and any(is_quantized(slot.origin.at_rest.format) for slot in slots):
        return
    dtype = _dtype_before_quantizing(offer, slots)
    for module in model.modules():  # Each may be saved alone, or inside another model.
        vars(module)[_DTYPE] = dtype
    # Only its own checkpoint can hold a layout that a storage dtype has left alone.
    keeps_layout = storage is None or any(is_quantized(format) and not format.is_blocks for format in resting)
    if raw and decoding and is_complete and keeps_layout:
        vars(model)[_CHECKPOINT] = OriginalCheckpoint.of(model, raw, slots)


def original_dtype(model: torch.nn.Module) -> torch.dtype | None:
    """What the weights of the model, or of one inside it, were before they were quantized. None if they are not."""
    return next((vars(module)[_DTYPE] for module in model.modules() if _DTYPE in vars(module)), None)


def added_names(model: torch.nn.Module, names: Iterable[str]) -> set[str]:
    """Those of tensors that belong to a wrapper around a quantized model, such as peft's, and not to that model."""
    own = {path for path, module in model.named_modules(remove_duplicate=False) if _DTYPE in vars(module)}
    return {name for name in names if own and "" not in own and name.rpartition(".")[0] not in own}


def original_checkpoint(model: torch.nn.Module) -> OriginalCheckpoint | None:
    return vars(model).get(_CHECKPOINT)
