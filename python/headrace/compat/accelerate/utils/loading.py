"""Reading a checkpoint onto the devices of a map."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from headrace._native import DTypeLike, PathLike
from headrace.bulk_reads import READING_THREADS, read_all
from headrace.checkpoints.contents import every_tensor, tied_groups
from headrace.checkpoints.reading import open_checkpoint
from headrace.compat.accelerate.utils.offload import Index, offload_weight, save_offload_index
from headrace.compat.accelerate.utils.operations import as_device
from headrace.compat.accelerate.utils.planning import DeviceMap, device_of
from headrace.compat.accelerate.utils.tensors import _get_proper_dtype, check_shape, in_role_of
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading import hooks
from headrace.loading.adapters import warn_of_ignored_adapter
from headrace.loading.conventions import Conventions
from headrace.loading.filling import offer_to, set_extra_state
from headrace.loading.libraries import conventions_of
from headrace.loading.matching import listed
from headrace.loading.originals import remember_original
from headrace.loading.saving import replace_save_pretrained
from headrace.origins import Origin
from headrace.streaming.install import Slot, put

logger = logging.getLogger("accelerate.utils.modeling")


class KeyMismatchError(CheckpointError, RuntimeError):
    """A RuntimeError too, as from a strict `load_state_dict`."""


def load_state_dict(checkpoint_file: PathLike, device_map: DeviceMap | None = None) -> dict[str, torch.Tensor]:
    origins = open_checkpoint(checkpoint_file).tensors
    devices = [device_of(name, device_map or {}) for name in origins]
    targets = [as_device("cpu" if device in (None, "disk") else device) for device in devices]
    tensors = read_all([(origin, origin.dtype) for origin in origins.values()])
    return {name: tensor.to(target) for name, tensor, target in zip(origins, tensors, targets, strict=True)}


def _slots_for(
    model: torch.nn.Module, stored: dict[str, Origin], dtype: DTypeLike | None, kept_wide: list[str] | None
) -> list[Slot]:
    """The model's tensors that the checkpoint has, by their exact names."""
    tensors, slots = every_tensor(model), []
    for names, tensor in tied_groups(tensors.items()):
        if (name := next((name for name in names if name in stored), None)) is not None:
            check_shape(name, tensor, stored[name].shape)
            wanted = tensor.dtype if dtype is None or not tensor.is_floating_point() else _get_proper_dtype(dtype)
            if (
                dtype is not None
                and tensor.is_floating_point()
                and any(f".{k}." in f".{name}." for k in kept_wide or ())
            ):
                wanted = torch.float32
            slots.append(Slot(names, isinstance(tensor, torch.nn.Parameter), stored[name], wanted))
    return slots


def _report(model: torch.nn.Module, label: str, missing: list[str], extra: list[str], strict: bool) -> None:
    if strict and (extra or missing):
        raise KeyMismatchError(
            f"{label} does not match {type(model).__name__}. Unexpected keys: {listed(extra) or 'none'}. Missing keys: "
            f"{listed(missing) or 'none'}. Use the model that it was saved from."
        )
    if extra:
        logger.warning(f"Some tensors of {label} were not used when loading {type(model).__name__}: {listed(extra)}.")


@contextlib.contextmanager
def slots_for(
    model: torch.nn.Module,
    checkpoint: PathLike,
    dtype: DTypeLike | None,
    kept_wide: list[str] | None,
    strict: bool,
    runs_hooks: bool,
) -> Iterator[list[Slot]]:
    """Fill the slots inside. accelerate goes through `load_state_dict`, and so runs its hooks, only without a map."""
    stored = open_checkpoint(checkpoint)
    warn_of_ignored_adapter(checkpoint, model)
    with hooks.restored_after_an_error(model) if runs_hooks else contextlib.nullcontext():
        offer = offer_to(Conventions(model), stored, str(checkpoint), runs_hooks, unwraps=not strict)
        slots, tensors = _slots_for(model, offer.tensors, dtype, kept_wide), every_tensor(model)
        found = {name for slot in slots for name in slot.names} | offer.excused
        extra = [name for name in offer.tensors if name not in tensors] + offer.extra
        missing = [name for name in model.state_dict(keep_vars=True) if name in tensors and name not in found]
        has_post_hooks = runs_hooks and hooks.has_post_hooks(model)
        if not has_post_hooks:
            _report(model, offer.label, missing, extra, strict)
        yield slots
        set_extra_state(model, offer)
        remember_original(model, offer, slots, is_complete=not missing)
        if offer.decoding:
            conventions_of(model).forget_quantization()
            replace_save_pretrained(model)
        if has_post_hooks:
            hooks.run_post_hooks(model, missing, extra)
            _report(model, offer.label, missing, extra, strict)


def _reference_to(origin: Origin, dtype: torch.dtype) -> dict[str, object] | None:
    place: dict[str, object]
    if origin.info is not None:
        place = {"safetensors_file": str(Path(origin.info.path).absolute()), "weight_name": origin.info.name}
    elif origin.decoded is not None:
        # Under the usual key, another reader of the index would take the codes for the weight.
        place = {"quantized_checkpoint": str(origin.decoded.checkpoint), "weight_name": origin.decoded.name}
    else:
        return None
    return {**place, "dtype": str(dtype).removeprefix("torch."), "shape": list(origin.shape)}


def place(
    model: torch.nn.Module,
    slots: list[Slot],
    device_map: DeviceMap | None,
    offload_folder: PathLike | None,
    offload_buffers: bool,
    threads: int = READING_THREADS,
) -> Index:
    """Fills the slots, and returns where those for the disk rest. A safetensors file is not copied for that."""
    on_disk, in_memory = [], []
    for slot in slots:
        devices = [device_of(name, {"": "cpu"} if device_map is None else device_map) for name in slot.names]
        if None in devices:
            raise ArgumentError(f"The device_map gives no device for {listed(slot.names)}. Add it, or its module.")
        device = next((device for device in devices if device != "disk"), "disk")
        if device == "disk" and (slot.is_parameter or offload_buffers):
            on_disk.append(slot)
        else:
            in_memory.append((slot, as_device("cpu" if device == "disk" else device)))
    copied = [slot.names[0] for slot in on_disk if _reference_to(slot.origin, slot.dtype) is None]
    if offload_folder is None and copied:
        raise ArgumentError(f"{listed(copied)} must be written out to rest on the disk. Give an offload_folder.")

    index: Index = {}
    for slot in on_disk:
        for name in slot.names:
            if (reference := _reference_to(slot.origin, slot.dtype)) is not None:
                index[name] = reference
            else:
                offload_weight(slot.origin.read().to(slot.dtype), name, offload_folder or "", index)
    if offload_folder is not None:
        save_offload_index(index, offload_folder)
    values = [(slot, torch.empty(slot.origin.shape, dtype=slot.dtype, device="meta")) for slot in on_disk]
    for_cpu = [slot for slot, device in in_memory if device.type == "cpu"]
    values += zip(for_cpu, read_all([(slot.origin, slot.dtype) for slot in for_cpu], threads), strict=True)
    # One at a time, since host memory may be too small for them all.
    values += [
        (s, read_all([(s.origin, s.dtype)], threads)[0].to(device)) for s, device in in_memory if device.type != "cpu"
    ]
    old = every_tensor(model)
    for slot, value in values:
        put(model, slot.names, in_role_of(old[slot.names[0]], value))
    return index


def load_checkpoint_in_model(
    model: torch.nn.Module,
    checkpoint: PathLike,
    device_map: DeviceMap | None = None,
    offload_folder: PathLike | None = None,
    dtype: DTypeLike | None = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: list[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
) -> None:
    """Places the checkpoint's tensors, and adds no hooks. Loading holds no second copy, so `offload_state_dict` has
    nothing to do."""
    if offload_8bit_bnb:
        raise ArgumentError("headrace reads bitsandbytes' weights into ordinary layers. Leave offload_8bit_bnb out.")
    if offload_folder is None and "disk" in (device_map or {}).values():
        raise ArgumentError("The device_map puts modules on the disk. Give an offload_folder for their index.")
    with slots_for(model, checkpoint, dtype, keep_in_fp32_modules, strict, runs_hooks=device_map is None) as slots:
        place(model, slots, device_map, offload_folder, offload_buffers)
