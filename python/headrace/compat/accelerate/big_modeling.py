"""Spreading a model over accelerators, the CPU and the disk."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from headrace._native import DTypeLike, PathLike
from headrace.checkpoints.contents import every_tensor, tied_groups
from headrace.compat.accelerate._align import (
    AlignDevicesHook,
    CpuOffload,
    UserCpuOffloadHook,
    attach_together,
    can_be_offloaded,
    offloading_units,
)
from headrace.compat.accelerate._casting import attach_layerwise_casting_hooks
from headrace.compat.accelerate._forward import add_hook_to_module, guarded_move
from headrace.compat.accelerate._hook_store import WeightsMap
from headrace.compat.accelerate.utils import loading, planning
from headrace.compat.accelerate.utils.offload import (
    OffloadedWeightsLoader,
    PrefixedDataset,
    offload_state_dict,
    read_offload_index,
)
from headrace.compat.accelerate.utils.operations import Device, SkipKeys, as_device, find_device
from headrace.compat.accelerate.utils.planning import Budgets, DeviceMap, device_of
from headrace.compat.accelerate.utils.tensors import retie_parameters
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.matching import listed
from headrace.streaming.empty import init_empty_weights, init_on_device
from headrace.streaming.install import Slot
from headrace.streaming.loans import lenders_in

__all__ = [
    "attach_layerwise_casting_hooks",
    "cpu_offload",
    "cpu_offload_with_hook",
    "disk_offload",
    "dispatch_model",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
]

Model = TypeVar("Model", bound=torch.nn.Module)

AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def _check_not_offloaded(model: torch.nn.Module) -> None:
    if any(getattr(lender, "offload", False) for lender, _ in lenders_in(model)):
        raise ArgumentError("The model is offloaded already. Call remove_hook_from_submodules(model) first.")


def _on_disk(
    model: torch.nn.Module,
    names: Iterable[str],
    folder: PathLike | None,
    index: Mapping[str, Any] | None,
    given: WeightsMap,
) -> OffloadedWeightsLoader:
    """What the model holds is written afresh, so that a folder from an earlier model is never mistaken for it."""
    tensors = every_tensor(model)
    wanted = {name: tensors[name] for name in names if name not in given}
    if index is None and folder is not None:
        offload_state_dict(folder, {names[0]: t for names, t in tied_groups(wanted.items()) if not t.is_meta})
        index = read_offload_index(folder)
    elif unlisted := {name: tensor for name, tensor in wanted.items() if name not in (index or {})}:
        given = {**_snapshot(unlisted), **given}
    return OffloadedWeightsLoader(given, folder, index or {})


def _attach(
    model: torch.nn.Module,
    device_map: DeviceMap,
    main_device: Device,
    offloaded: list[Any],
    weights: WeightsMap,
    offload_buffers: bool,
    skip_keys: SkipKeys,
    preload_module_classes: list[str] | None,
) -> None:
    """`offloaded` are the values in the map that stand for offloading."""

    def runs_on(place: Any) -> Device:
        return main_device if place in (None, "cpu", "disk") else place

    hooks: dict[tuple[torch.nn.Module, Any], AlignDevicesHook] = {}
    for name, module, whole in offloading_units(model, preload_module_classes):
        prefix = name and name + "."
        for leaf in every_tensor(module, recurse=whole):
            place = device_of(prefix + leaf, device_map)
            away = place in offloaded
            if leaf in module._buffers and prefix + leaf in device_map:
                # A split module's buffers are planned last, but its own arithmetic runs where it begins.
                place = device_of(prefix + next(iter(every_tensor(module))), device_map)
            own_weights = PrefixedDataset(weights, prefix) if away else None
            hook = AlignDevicesHook(runs_on(place), away, False, own_weights, offload_buffers, whole, skip_keys)
            hook = hooks.setdefault((module, (away, runs_on(place))), hook)
            hook._only = (hook._only or set()) | {leaf}
    pairs = [(module, hook) for (module, _), hook in hooks.items()]
    # A block's own arithmetic, such as a residual sum, needs its inputs on its device too.
    hooked = {module for module, _ in pairs}
    for name, module in model.named_modules():
        if name and module not in hooked and device_of(name, device_map) is not None and every_tensor(module):
            pairs.append((module, AlignDevicesHook(runs_on(device_of(name, device_map)), skip_keys=skip_keys)))
    root = next((hook for module, hook in pairs if module is model), None)
    if root is None:
        pairs.append((model, root := AlignDevicesHook(main_device, skip_keys=skip_keys)))
    root.io_same_device = True
    attach_together(pairs)


def _offload_all(
    model: Model, device: Device | None, weights: Any, offload_buffers: bool, preload_module_classes: list[str] | None
) -> Model:
    """`weights` is called once the arguments are known to be good."""
    _check_not_offloaded(model)
    own = find_device([tensor for tensor in model.parameters() if not tensor.is_meta]) or "cpu"
    as_device(device := own if device is None else device)
    _attach(model, {"": "disk"}, device, ["disk"], weights(), offload_buffers, None, preload_module_classes)
    return model


def _leaving(model: torch.nn.Module, offload_buffers: bool) -> dict[str, torch.Tensor]:
    return {k: v for k, v in every_tensor(model).items() if can_be_offloaded(model, k, v, offload_buffers)}


def _snapshot(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    groups = tied_groups(tensors.items())
    return {
        name: copy for names, t in groups for copy in [t.detach() if t.is_meta else t.detach().cpu()] for name in names
    }


def cpu_offload(
    model: Model,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    state_dict: WeightsMap | None = None,
    preload_module_classes: list[str] | None = None,
) -> Model:
    """Keeps the weights in host memory, and brings each to `execution_device` for its module's call."""
    weights = _snapshot(_leaving(model, offload_buffers)) if state_dict is None else state_dict
    return _offload_all(model, execution_device, lambda: weights, offload_buffers, preload_module_classes)


def disk_offload(
    model: Model,
    offload_dir: PathLike,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: list[str] | None = None,
) -> Model:
    """Writes the weights to `offload_dir`, and streams them from there. Those that are `meta` must be there already."""
    weights = functools.partial(_on_disk, model, _leaving(model, offload_buffers), offload_dir, None, {})
    return _offload_all(model, execution_device, weights, offload_buffers, preload_module_classes)


def cpu_offload_with_hook(
    model: Model, execution_device: Device | None = None, prev_module_hook: UserCpuOffloadHook | None = None
) -> tuple[Model, UserCpuOffloadHook]:
    hook = CpuOffload(execution_device, prev_module_hook)
    return add_hook_to_module(model, hook, append=True), UserCpuOffloadHook(model, hook)


def _check_map(model: torch.nn.Module, device_map: DeviceMap) -> None:
    if not isinstance(device_map, Mapping):
        raise ArgumentError(f"{device_map!r} is not a device map. Give a dictionary, or one of {AUTOMATIC_MAPS}.")
    _check_not_offloaded(model)
    planning.check_device_map(model, device_map)
    for device in set(device_map.values()) - {"disk"}:
        as_device(device)


def dispatch_model(
    model: Model,
    device_map: DeviceMap,
    main_device: Device | None = None,
    state_dict: WeightsMap | None = None,
    offload_dir: PathLike | None = None,
    offload_index: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    skip_keys: SkipKeys = None,
    preload_module_classes: list[str] | None = None,
    force_hooks: bool = False,
) -> Model:
    """Puts each module where the map says. Those on "disk", and on "cpu" beside an accelerator, are offloaded."""
    _check_map(model, device_map)
    places = list(dict.fromkeys(device_map.values()))
    if len(places) == 1 and places != ["disk"] and not force_hooks:
        model.to(as_device(places[0]))
    else:
        main = next((p for p in places if p not in ("cpu", "disk")), "cpu") if main_device is None else main_device
        offloaded = ["disk"] if as_device(main).type in ("cpu", "mps") else ["disk", "cpu"]
        homes = {name: device_of(name, device_map) for name in every_tensor(model)}
        leaving = {
            name: tensor for name, tensor in _leaving(model, offload_buffers).items() if homes[name] in offloaded
        }
        for_disk = [name for name in leaving if homes[name] == "disk"]
        if for_disk and offload_dir is None and offload_index is None:
            raise ArgumentError(f"The device_map puts {listed(for_disk)} on the disk. Give an offload_dir.")
        if empty := [name for name, t in every_tensor(model).items() if t.is_meta and name not in leaving]:
            raise ArgumentError(f"{listed(empty)} are on the meta device, and not offloaded. Load their values first.")
        in_memory = _snapshot({name: tensor for name, tensor in leaving.items() if homes[name] == "cpu"})
        weights = _on_disk(
            model, for_disk, offload_dir if for_disk else None, offload_index, {**in_memory, **(state_dict or {})}
        )
        ties = [names for names in planning.find_tied_parameters(model) if len({homes[name] for name in names}) == 1]
        _attach(model, device_map, main, offloaded, weights, offload_buffers, skip_keys, preload_module_classes)
        retie_parameters(model, ties)
        for method in ("to", "cuda", "xpu"):
            model.__dict__[method] = functools.partial(guarded_move, model, method)
    model.__dict__["hf_device_map"] = dict(device_map)
    return model


def load_and_dispatch(
    model: Model,
    slots: list[Slot],
    device_map: DeviceMap | str,
    max_memory: Budgets | None,
    no_split_module_classes: list[str] | None,
    offload_folder: PathLike | None,
    offload_buffers: bool = False,
    **dispatching: Any,
) -> Model:
    if isinstance(device_map, str) and device_map in AUTOMATIC_MAPS:
        sizing: Any = {"no_split_module_classes": no_split_module_classes}
        sizing["special_dtypes"] = {name: slot.dtype for slot in slots for name in slot.names}
        if device_map != "sequential":
            max_memory = planning.get_balanced_memory(
                model, max_memory, low_zero=device_map == "balanced_low_0", **sizing
            )
        device_map = planning.infer_auto_device_map(model, max_memory, offload_buffers=offload_buffers, **sizing)
    checked: Any = device_map
    _check_map(model, checked)
    index = loading.place(model, slots, checked, offload_folder, offload_buffers)
    return dispatch_model(model, checked, None, None, offload_folder, index, offload_buffers, **dispatching)


def load_checkpoint_and_dispatch(
    model: Model,
    checkpoint: PathLike,
    device_map: DeviceMap | str | None = None,
    max_memory: Budgets | None = None,
    no_split_module_classes: list[str] | None = None,
    offload_folder: PathLike | None = None,
    offload_buffers: bool = False,
    dtype: DTypeLike | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: SkipKeys = None,
    preload_module_classes: list[str] | None = None,
    force_hooks: bool = False,
    strict: bool = False,
) -> Model:
    """Modules on "disk" stream from a safetensors checkpoint in place, which then needs no `offload_folder`."""
    with loading.slots_for(model, checkpoint, dtype, None, strict, runs_hooks=device_map is None) as slots:
        filled = {name for slot in slots for name in slot.names}
        if missing := [name for name, tensor in every_tensor(model).items() if tensor.is_meta and name not in filled]:
            raise CheckpointError(f"{checkpoint} lacks {listed(missing)}. Use the model that it was saved from.")
        if device_map is None:
            loading.place(model, slots, None, offload_folder, offload_buffers)
            return model
        return load_and_dispatch(
            model,
            slots,
            device_map,
            max_memory,
            no_split_module_classes,
            offload_folder,
            offload_buffers,
            skip_keys=skip_keys,
            preload_module_classes=preload_module_classes,
            force_hooks=force_hooks,
        )
