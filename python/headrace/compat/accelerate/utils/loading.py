"""Reading a checkpoint onto the devices of a map."""

import logging
from pathlib import Path

import torch

from headrace._native import DTypeLike, PathLike, engine
from headrace.checkpoints.reading import READING_THREADS, open_checkpoint, read_all
from headrace.compat.accelerate.utils.offload import Index, offload_weight, save_offload_index
from headrace.compat.accelerate.utils.operations import as_device
from headrace.compat.accelerate.utils.planning import DeviceMap, device_of
from headrace.compat.accelerate.utils.tensors import _get_proper_dtype, check_shape, every_tensor, in_role_of
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.matching import listed, tied_groups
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


def slots_for(
    model: torch.nn.Module, checkpoint: PathLike, dtype: DTypeLike | None, kept_wide: list[str] | None, strict: bool
) -> list[Slot]:
    """The model's tensors that the checkpoint has, by their exact names."""
    stored, tensors = open_checkpoint(checkpoint).tensors, every_tensor(model)
    label, slots = engine.printable(str(checkpoint)), []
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
    found = {name for slot in slots for name in slot.names}
    extra = [name for name in stored if name not in tensors]
    missing = [name for name in model.state_dict(keep_vars=True) if name in tensors and name not in found]
    if strict and (extra or missing):
        raise KeyMismatchError(
            f"{label} does not match {type(model).__name__}. Unexpected keys: {listed(extra) or 'none'}. Missing keys: "
            f"{listed(missing) or 'none'}. Use the model that it was saved from."
        )
    if extra:
        logger.warning(f"Some tensors of {label} were not used when loading {type(model).__name__}: {listed(extra)}.")
    return slots


def _reference_to(origin: Origin, dtype: torch.dtype) -> dict[str, object] | None:
    if origin.info is None:
        return None
    place = {"safetensors_file": str(Path(origin.info.path).absolute()), "weight_name": origin.info.name}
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
    if offload_folder is None and (copied := [slot.names[0] for slot in on_disk if slot.origin.info is None]):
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
        raise ArgumentError("headrace does not run bitsandbytes models. Leave offload_8bit_bnb out.")
    if offload_folder is None and "disk" in (device_map or {}).values():
        raise ArgumentError("The device_map puts modules on the disk. Give an offload_folder for their index.")
    slots = slots_for(model, checkpoint, dtype, keep_in_fp32_modules, strict)
    place(model, slots, device_map, offload_folder, offload_buffers)
