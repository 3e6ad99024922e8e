"""Hooks that keep a module's tensors and its inputs on one device."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.contents import every_tensor, is_persistent
from headrace.compat.accelerate._forward import LendingHook, ModelHook, add_hook_to_module, remove_hook_from_module
from headrace.compat.accelerate._hook_store import (
    HookStore,
    Offloaded,
    WeightsMap,
    bytes_of,
    check_source,
    room_on_device,
)
from headrace.compat.accelerate.utils.memory import clear_device_cache
from headrace.compat.accelerate.utils.offload import PrefixedDataset
from headrace.compat.accelerate.utils.operations import (
    Device,
    SkipKeys,
    accelerator_module,
    as_device,
    find_device,
    send_to_device,
)
from headrace.compat.accelerate.utils.tensors import in_role_of, table_of
from headrace.streaming.loans import begin_free_loans
from headrace.streaming.pipeline import Pipeline

_CPU = torch.device("cpu")


def can_be_offloaded(module: torch.nn.Module, name: str, tensor: torch.Tensor, offload_buffers: bool) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (offload_buffers and is_persistent(module, name))


def move(module: torch.nn.Module, name: str, device: torch.device) -> None:
    """A parameter stays the same object where PyTorch allows it, and so stays tied."""
    table, leaf = table_of(module, name)
    old = table[leaf]
    if not old.is_meta and old.device != device:
        new = old.detach().to(device)
        if isinstance(old, torch.nn.Parameter) and torch._has_compatible_shallow_copy_type(old, new):
            old.data = new
        else:
            table[leaf] = in_role_of(old, new)


class AlignDevicesHook(LendingHook):
    """With `offload`, the module's parameters are `meta` between calls, and come from `weights_map` during one."""

    _hook_store: HookStore | None = None

    def __init__(
        self,
        execution_device: Device | None = None,
        offload: bool = False,
        io_same_device: bool = False,
        weights_map: WeightsMap | None = None,
        offload_buffers: bool = False,
        place_submodules: bool = False,
        skip_keys: SkipKeys = None,
        tied_params_map: dict[Any, Any] | None = None,
    ) -> None:
        self.execution_device, self.offload, self.io_same_device = execution_device, offload, io_same_device
        self.weights_map, self.offload_buffers, self.place_submodules = weights_map, offload_buffers, place_submodules
        self.skip_keys, self.tied_params_map = skip_keys, tied_params_map
        self.input_device: torch.device | None = None
        self.original_devices: dict[str, torch.device] = {}
        self._only: set[str] | None = None  # The names to cover, where a device map divides a module's own tensors.
        self._offloaded: dict[str, Offloaded] = {}
        self._lent: list[tuple[str, torch.Tensor, torch.device]] = []

    def __repr__(self) -> str:
        shown = ("execution_device", "offload", "io_same_device", "offload_buffers", "place_submodules", "skip_keys")
        return f"AlignDevicesHook({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def _device(self) -> torch.device:
        device = self.execution_device
        return _CPU if device is None or device in ("cpu", _CPU) else as_device(device)

    def _covered(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        tensors = every_tensor(module, self.place_submodules)
        return {name: tensor for name, tensor in tensors.items() if self._only is None or name in self._only}

    def _leaving(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        covered = self._covered(module) if self.offload else {}
        return {k: v for k, v in covered.items() if can_be_offloaded(module, k, v, self.offload_buffers)}

    def init_hook(self, module: torch.nn.Module) -> torch.nn.Module:
        device = self._device()
        if leaving := self._leaving(module):
            self._take_from(module, leaving)
        for name in self._covered(module) if self.execution_device is not None else ():
            move(module, name, device)
        return module

    def _take_from(self, module: torch.nn.Module, leaving: dict[str, torch.Tensor]) -> None:
        weights = self.weights_map
        if weights is None:
            weights = {
                name: tensor.detach() if tensor.is_meta else tensor.detach().cpu() for name, tensor in leaving.items()
            }
        hook_store = self._hook_store = self._hook_store or HookStore(
            [bytes_of(leaving.values())], [room_on_device(module, leaving)]
        )
        ties = (
            hook_store.offloaded
            if self.tied_params_map is None
            else self.tied_params_map.setdefault(HookStore, hook_store).offloaded
        )
        for name, tensor in leaving.items():
            if tensor not in ties:
                check_source(weights, name, tensor)
        self.weights_map = weights
        for name, tensor in leaving.items():
            if tensor not in ties:
                ties[tensor] = Offloaded(hook_store, weights, name, tensor)
            self._offloaded[name], self.original_devices[name] = ties[tensor], tensor.device
            table, leaf = table_of(module, name)
            table[leaf] = ties[tensor].placeholder

    def _put_in(self, module: torch.nn.Module) -> None:
        device = self._device()
        if device.type != "cpu" and self._hook_store:
            self._hook_store.make_room_on_devices(room_on_device(module, self._leaving(module)))
        try:
            for name, offloaded in self._offloaded.items():
                table, leaf = table_of(module, name)
                placeholder = table[leaf]
                if placeholder.is_meta:
                    table[leaf] = offloaded.lend(placeholder, device)
                    self._lent.append((name, placeholder, device))
        except BaseException:
            self._take_out(module)
            raise

    def _take_out(self, module: torch.nn.Module) -> None:
        while self._lent:
            name, placeholder, device = self._lent.pop()
            table, leaf = table_of(module, name)
            self._offloaded[name].take_back(device, table[leaf])
            table[leaf] = placeholder

    def _is_free_to_lend(self) -> bool:
        parameters = (each for each in self._offloaded.values() if isinstance(each.placeholder, torch.nn.Parameter))
        return bool(self._offloaded) and all(each.is_free_to_lend(self._device()) for each in parameters)

    def _needs_a_loan(self) -> bool:
        return not self._is_lent and (self.offload or self.io_same_device)

    def _store(self) -> engine.WeightStore | None:
        return self._hook_store.store if self._hook_store and self._offloaded else None

    def _pipelines(self) -> list[Pipeline]:
        return list(self._hook_store.pipelines.values()) if self._hook_store else []

    def _offloaded_tensors(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        shown = every_tensor(module)
        return {name: offloaded.on_cpu(shown[name]).detach() for name, offloaded in self._offloaded.items()}

    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # A compiled region has begun its loans before it runs.
        if not torch.compiler.is_compiling():
            self.begin_loan(module)
            if self.io_same_device:
                begin_free_loans(module)
        if self.io_same_device:
            self.input_device = find_device([args, kwargs])
        if self.execution_device is None:
            return args, kwargs
        return send_to_device(args, self.execution_device), send_to_device(
            kwargs, self.execution_device, skip_keys=self.skip_keys
        )

    def post_forward(self, module: torch.nn.Module, output: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.end_loan(module)
        if self.io_same_device and self.input_device is not None:
            return send_to_device(output, self.input_device, skip_keys=self.skip_keys)
        return output

    def detach_hook(self, module: torch.nn.Module) -> torch.nn.Module:
        for name, offloaded in self._offloaded.items():
            table, leaf = table_of(module, name)
            if table[leaf].is_meta and self.original_devices[name].type != "meta":
                table[leaf] = offloaded.restore(table[leaf], self.original_devices[name])
        self._offloaded, self._hook_store = {}, None
        return module


def offloading_units(
    module: torch.nn.Module, preload_module_classes: list[str] | None, name: str = ""
) -> Iterator[tuple[str, torch.nn.Module, bool]]:
    """Each module that gets a hook, and whether that covers all below it."""
    whole = type(module).__name__ in (preload_module_classes or ())
    if whole or every_tensor(module, recurse=False):
        yield name, module, whole
    for leaf, child in () if whole else module.named_children():
        yield from offloading_units(child, preload_module_classes, f"{name}.{leaf}" if name else leaf)


def attach_align_device_hook(
    module: torch.nn.Module,
    execution_device: Device | None = None,
    offload: bool = False,
    weights_map: WeightsMap | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: list[str] | None = None,
    tied_params_map: dict[Any, Any] | None = None,
) -> None:
    """Appends a hook to each module that owns tensors. The keys of `weights_map` are full names."""
    hooks: dict[torch.nn.Module, AlignDevicesHook] = {}
    for name, owner, whole in offloading_units(module, preload_module_classes if offload else None, module_name):
        weights = None if weights_map is None else PrefixedDataset(weights_map, name and name + ".")
        hook = AlignDevicesHook(
            execution_device, offload, False, weights, offload_buffers, whole, skip_keys, tied_params_map
        )
        hooks.setdefault(owner, hook)
    attach_together(hooks.items())


def attach_together(pairs: Collection[tuple[torch.nn.Module, AlignDevicesHook]]) -> None:
    """Gives the hooks one store, and changes nothing unless all can be attached."""
    leaving, rooms, seen = [], [], set()
    for module, hook in pairs:
        hook._device()
        wanted = hook._leaving(module)
        leaving.append(bytes_of(wanted.values()))
        rooms.append(room_on_device(module, wanted))
        for name, tensor in wanted.items():
            if id(tensor) not in seen:
                check_source(wanted if hook.weights_map is None else hook.weights_map, name, tensor)
            seen.add(id(tensor))
    hook_store = HookStore(leaving, rooms)
    for module, hook in pairs:
        hook._hook_store = hook_store
        add_hook_to_module(module, hook, append=True)


class CpuOffload(ModelHook):
    """Keeps a model on the CPU until it is called, and then leaves it on the device."""

    def __init__(
        self, execution_device: Device | None = None, prev_module_hook: "UserCpuOffloadHook | None" = None
    ) -> None:
        default = "cpu" if accelerator_module() is None else 0
        self.execution_device = as_device(default if execution_device is None else execution_device)
        self.prev_module_hook = prev_module_hook

    def init_hook(self, module: torch.nn.Module) -> torch.nn.Module:
        return module.to("cpu")

    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        previous = self.prev_module_hook
        if previous is not None and find_device(list(previous.model.parameters())) not in (None, _CPU):
            previous.offload()
            clear_device_cache()
        module.to(self.execution_device)
        return send_to_device(args, self.execution_device), send_to_device(kwargs, self.execution_device)


class UserCpuOffloadHook:
    def __init__(self, model: torch.nn.Module, hook: ModelHook) -> None:
        self.model, self.hook = model, hook

    def offload(self) -> None:
        self.hook.init_hook(self.model)

    def remove(self) -> None:
        remove_hook_from_module(self.model)
