"""Module sizes and device maps. The engine plans; this describes the model to it."""

import logging
import math
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from headrace._native import DTypeLike, engine, size_argument
from headrace.checkpoints.contents import every_tensor
from headrace.compat.accelerate.utils.operations import accelerator_module
from headrace.compat.accelerate.utils.tensors import _get_proper_dtype, is_within
from headrace.errors import ArgumentError
from headrace.loading.matching import listed

logger = logging.getLogger("accelerate.utils.modeling")

DeviceMap = dict[str, Any]
Budgets = dict[int | str, Any]
SpecialDtypes = Mapping[str, DTypeLike] | None
ClassNames = Iterable[str] | str | None
Named = list[tuple[str, Any]]

_UNITS = {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "KB": 10**3, "MB": 10**6, "GB": 10**9}


def convert_file_size_to_int(size: int | str) -> int:
    """Unlike every other size in headrace, a decimal unit that ends in a small b counts bits."""
    amount = float(size) if isinstance(size, int) else math.nan
    for unit, factor in _UNITS.items():
        if isinstance(size, str) and size.upper().endswith(unit):
            number = size[: -len(unit)].strip()
            if number.replace(".", "", 1).replace("e", "", 1).isdecimal():
                amount = float(number) * factor / (8 if len(unit) == 2 and size.endswith("b") else 1)
    if not 0 <= amount < math.inf:
        raise ArgumentError(f"{size!r} is not a size. Give a number of bytes, or text such as '5GB' or '200MiB'.")
    return size if isinstance(size, int) else int(amount)


def dtype_byte_size(dtype: torch.dtype) -> float:
    return 1 / 8 if dtype == torch.bool else dtype.itemsize


def _number(value: float) -> Any:
    return int(value) if value.is_integer() else value


def _tree(
    model: torch.nn.Module,
    dtype: DTypeLike | None = None,
    special_dtypes: SpecialDtypes = None,
    no_split: ClassNames = None,
    buffers_only: bool = False,
) -> engine.ModuleTree:
    widest = math.inf if dtype is None else dtype_byte_size(_get_proper_dtype(dtype))
    kind, nodes = engine.NodeKind, list[engine.TreeNode]()

    def add_tensors(
        table: Mapping[str, torch.Tensor | None], as_kind: engine.NodeKind, prefix: str, parent: int
    ) -> None:
        for leaf, tensor in table.items():
            if tensor is None:
                continue
            width = dtype_byte_size(tensor.dtype)
            if special_dtypes and prefix + leaf in special_dtypes:
                width = dtype_byte_size(_get_proper_dtype(special_dtypes[prefix + leaf]))
            elif tensor.is_floating_point() or tensor.is_complex():
                width = min(width, widest)
            nodes.append(engine.TreeNode(prefix + leaf, as_kind, parent, "", id(tensor), tensor.numel() * width))

    def add_module(module: torch.nn.Module, name: str, parent: int) -> None:
        index, prefix = len(nodes), name and name + "."
        nodes.append(engine.TreeNode(name, kind.module, parent, type(module).__name__, 0, 0))
        add_tensors({} if buffers_only else module._parameters, kind.parameter, prefix, index)
        for leaf, child in module._modules.items():
            if child is not None:
                add_module(child, prefix + leaf, index)
        add_tensors(module._buffers, kind.buffer, prefix, index)

    add_module(model, "", 0)
    return engine.ModuleTree(nodes, {no_split} if isinstance(no_split, str) else set(no_split or ()))


def compute_module_sizes(
    model: torch.nn.Module,
    dtype: DTypeLike | None = None,
    special_dtypes: SpecialDtypes = None,
    buffers_only: bool = False,
) -> defaultdict[str, Any]:
    sizes = _tree(model, dtype, special_dtypes, buffers_only=buffers_only).sizes()
    return defaultdict(int, {name: _number(size) for name, size in sizes})


def compute_module_total_buffer_size(
    model: torch.nn.Module, dtype: DTypeLike | None = None, special_dtypes: SpecialDtypes = None
) -> Any:
    return compute_module_sizes(model, dtype, special_dtypes, buffers_only=True)[""]


def find_tied_parameters(model: torch.nn.Module) -> list[list[str]]:
    return _tree(model).tied_parameters()


def get_module_size_with_ties(
    tied_params: list[str], module_size: int, module_sizes: Mapping[str, int], modules_to_treat: Named
) -> tuple[int, list[str], list[Any]]:
    holders = [next(item for item in modules_to_treat if is_within(tied, item[0])) for tied in tied_params]
    extra = sum(module_sizes[name] - module_sizes[tied] for tied, (name, _) in zip(tied_params, holders, strict=True))
    return module_size + extra, [name for name, _ in holders], [module for _, module in holders]


def get_max_layer_size(
    modules: Named, module_sizes: Mapping[str, int], no_split_module_classes: list[str]
) -> tuple[int, list[str]]:
    def layers_in(name: str, item: Any) -> list[str]:
        divisible = isinstance(item, torch.nn.Module) and type(item).__name__ not in no_split_module_classes
        children = item.named_children() if divisible else ()
        return [layer for leaf, child in children for layer in layers_in(f"{name}.{leaf}", child)] or [name]

    layers = [layer for name, item in modules for layer in layers_in(name, item)]
    largest = max((module_sizes[layer] for layer in layers), default=0)
    return largest, [layer for layer in layers if module_sizes[layer] == largest]


def get_max_memory(max_memory: Budgets | None = None) -> Budgets:
    """The memory of each device in bytes, in the order in which the devices are filled."""
    if max_memory is None:
        module = accelerator_module()
        count = module.device_count() if hasattr(module, "mem_get_info") else 0
        return {
            **{index: module.mem_get_info(index)[0] for index in range(count)},
            "cpu": engine.available_memory().bytes,
        }
    order = [*sorted(key for key in max_memory if isinstance(key, int)), "mps", "cpu", "disk"]
    if unknown := [key for key in max_memory if key not in order]:
        raise ArgumentError(f"max_memory names the device {unknown[0]!r}. Use numbers, 'mps', 'cpu' and 'disk'.")
    return {key: size_argument(max_memory[key]) for key in order if key in max_memory}


def get_balanced_memory(
    model: torch.nn.Module,
    max_memory: Budgets | None = None,
    no_split_module_classes: ClassNames = None,
    dtype: DTypeLike | None = None,
    special_dtypes: SpecialDtypes = None,
    low_zero: bool = False,
) -> Budgets:
    budgets = get_max_memory(max_memory)
    accelerators = [key for key in budgets if isinstance(key, int)]
    if max_memory is None and len(accelerators) == 1:  # The rest is for activations.
        budgets[accelerators[0]] = int(0.9 * budgets[accelerators[0]])
    tree = _tree(model, dtype, special_dtypes, no_split_module_classes)
    balanced = tree.balance([budgets[key] for key in accelerators], low_zero)
    return budgets | dict(zip(accelerators, map(_number, balanced), strict=True))


def clean_device_map(device_map: DeviceMap) -> DeviceMap:
    devices = list(dict.fromkeys(device_map.values()))
    collapsed = engine.collapse_device_map([(name, devices.index(device)) for name, device in device_map.items()])
    device_map.clear()
    device_map.update((name, devices[index]) for name, index in collapsed)
    return device_map


def infer_auto_device_map(
    model: torch.nn.Module,
    max_memory: Budgets | None = None,
    no_split_module_classes: ClassNames = None,
    dtype: DTypeLike | None = None,
    special_dtypes: SpecialDtypes = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
) -> DeviceMap:
    """Fills the accelerators, then the CPU, then the disk."""
    budgets = get_max_memory(max_memory) | {"disk": None}
    names = list(budgets)
    main = ["mps"] if "mps" in names else [names[0], "cpu"]
    devices = [engine.PlannedDevice(budgets[name], name not in ("cpu", "disk"), name in main) for name in names]
    placement = _tree(model, dtype, special_dtypes, no_split_module_classes).place(devices, fallback_allocation)
    device_map = OrderedDict((name, names[index]) for name, index in placement.entries)
    for name, device in device_map.items() if verbose else ():
        print(f"{name} goes on {device}.")
    if placement.stranded_buffer_bytes and not offload_buffers:
        warnings.warn(
            f"The offloaded layers have {_number(placement.stranded_buffer_bytes)} bytes of buffers, for which no "
            "accelerator has room. Pass offload_buffers=True.",
            stacklevel=2,
        )
    for index, needed in placement.left_empty:
        logger.info(
            f"Device {names[index]} stays empty because of insufficient memory: it needs {_number(needed)} bytes."
        )
    return clean_device_map(device_map) if clean_result else device_map


def device_of(name: str, device_map: Mapping[str, Any]) -> Any:
    """The device of the longest entry that covers the name, or None."""
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)


def check_device_map(model: torch.nn.Module, device_map: DeviceMap) -> None:
    known = {name for name, _ in model.named_modules(remove_duplicate=False)} | set(every_tensor(model))
    if strange := [name for name in device_map if name not in known]:
        warnings.warn(f"These device_map keys do not match any submodules of the model: {strange}", stacklevel=2)
    if uncovered := [name for name in model.state_dict(keep_vars=True) if device_of(name, device_map) is None]:
        raise ArgumentError(f"The device_map gives no device for {listed(uncovered)}. Add them, or their modules.")
