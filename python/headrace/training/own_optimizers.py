"""Keeps a program's own optimizer within the budget of the streamed parameters that it trains.

Their gradients go to the disk as autograd makes them. If the optimizer is Adam or AdamW, so do its moments and the
weights, and the engine takes its steps there. The program sees handles in the usual places.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from headrace._native import engine, keep_from_dynamo
from headrace.errors import BudgetError, CheckpointError
from headrace.streaming.callers import calling_module
from headrace.streaming.shortcuts import optimizer_watchers
from headrace.streaming.tiles import is_strided
from headrace.streaming.views import CellView
from headrace.training import signals
from headrace.training.disk_tensors import DiskTensors, can_rest_on_disk, is_in_memory
from headrace.training.optimizers import MOMENTS, adam_settings

_PARTS = dict(zip(MOMENTS, (engine.Part.first_moments, engine.Part.second_moments), strict=True))


class _Demand:
    """How much one optimizer trains, and so whether its parameters need the disk."""

    def __init__(self) -> None:
        self.trained_bytes = 0
        self.needs_disk: bool | None = None  # The first gradient decides it.

    def give_up(self, error: Exception) -> None:
        self.needs_disk = False
        warnings.warn(f"Gradients and optimizer state stay in memory, outside the budget. {error}", stacklevel=2)


class _Keeper:
    """The hook that a parameter calls with each new gradient. It does not refer to that parameter."""

    def __init__(self, demand: _Demand) -> None:
        self.demand = demand
        self._tensors: DiskTensors | None = None

    @staticmethod
    def of(parameter: Any) -> "_Keeper | None":
        hooks = parameter._post_accumulate_grad_hooks or {}
        return next((hook for hook in hooks.values() if isinstance(hook, _Keeper)), None)

    def tensors(self, parameter: Any, parts: tuple[engine.Part, ...] = ()) -> DiskTensors | None:
        """With the space for `parts` claimed. None if the parameter is trained in memory."""
        demand = self.demand
        if demand.needs_disk is False or not can_rest_on_disk(parameter):
            return None
        if demand.needs_disk is None:
            cell = parameter._cell
            on_device = cell.pipeline.budget_bytes if cell.pipeline else None
            demand.needs_disk = not engine.has_room_for_training(cell.store, demand.trained_bytes, on_device)
            return self.tensors(parameter, parts)
        try:
            if self._tensors is None or not self._tensors.suits(parameter):
                self._tensors = DiskTensors(parameter)
            for part in parts:
                self._tensors.claim(part)
        except (BudgetError, CheckpointError) as error:
            demand.give_up(error)
            return None
        return self._tensors

    def __call__(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if _is_plain(gradient) and (tensors := self.tensors(parameter)) is not None:
            parameter.grad = tensors.resting(engine.Part.gradient, gradient, is_given_up=True)  # type: ignore[arg-type]


def _is_plain(gradient: torch.Tensor | None) -> bool:
    """One that a later backward pass goes through must stay in its graph."""
    return gradient is not None and is_strided(gradient) and not gradient.requires_grad and not is_in_memory(gradient)


def _for_adam(parameter: torch.Tensor, group: dict[str, Any]) -> DiskTensors | None:
    """None if PyTorch is to step this parameter itself."""
    keeper = _Keeper.of(parameter)
    if keeper is None or group.get("amsgrad") or group.get("differentiable") or group.get("capturable"):
        return None
    return keeper.tensors(parameter, (engine.Part.values, *_PARTS.values()))


def _step_group(optimizer: Any, group: dict[str, Any], *lists: Any) -> Any:
    """Adam calls this for each group, after its closure, to list what it should step. It gets what is left."""
    own = type(optimizer)._init_group
    if {calling_module(), own.__module__} != {torch.optim.Adam.__module__}:
        return own(optimizer, group, *lists)  # A subclass has a rule of its own.
    streamed = (x for x in group["params"] if isinstance(x, CellView) and _is_plain(x.grad))
    found = {x: _for_adam(x, group) for x in streamed if not any(map(is_in_memory, optimizer.state[x].values()))}
    ours = {parameter: tensors for parameter, tensors in found.items() if tensors is not None}
    # A GradScaler leaves these two for a fused optimizer.
    if ours and not getattr(optimizer, "found_inf", None):
        scale = getattr(optimizer, "grad_scale", None)
        factor = (-1 if group.get("maximize") else 1) / (1 if scale is None else float(scale))
        with signals.deferred():
            for parameter, tensors in ours.items():
                _begin_step(parameter, tensors, optimizer.state[parameter], group, factor)
            for tensors in ours.values():
                tensors.end_step()
    return own(optimizer, group | {"params": [x for x in group["params"] if x not in ours]}, *lists)


def _begin_step(parameter: Any, tensors: DiskTensors, state: dict[str, Any], group: Any, factor: float) -> None:
    parameter.grad = tensors.resting(engine.Part.gradient, parameter.grad)
    done = int(state["step"]) if state else 0
    moments = {key: tensors.resting(part, state[key]) if state else tensors.blank(part) for key, part in _PARTS.items()}
    tensors.begin_step(parameter, adam_settings(group), done + 1, factor, has_moments=bool(state))
    place = parameter.device if group.get("fused") else "cpu"
    state.update({"step": torch.tensor(done + 1, dtype=torch.float32, device=place), **moments})
    torch.autograd.graph.increment_version(parameter)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        vars(optimizer)["_init_group"] = functools.partial(_step_group, optimizer)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """The optimizer would otherwise refer to itself, and keep its state until the next collection."""
    if not torch.compiler.is_compiling():
        vars(optimizer).pop("_init_group", None)


def _before_loading(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Sends saved moments straight to the disk. PyTorch would first have all of them on the parameters' device."""
    groups, states = saved["param_groups"], dict(saved["state"])
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
        return None  # PyTorch refuses it.
    for own, group in zip(optimizer.param_groups, groups, strict=True):
        for parameter, number in zip(own["params"], group["params"], strict=True):
            state = states.get(number, {})
            fits = all(torch.is_tensor(state.get(key)) and state[key].shape == parameter.shape for key in _PARTS)
            if fits and (tensors := _for_adam(parameter, group)) is not None:
                states[number] = state | {key: tensors.resting(part, state[key]) for key, part in _PARTS.items()}
    return saved | {"state": states}


def _take(optimizer: torch.optim.Optimizer, parameter: Any) -> None:
    """The optimizer is being given a handle."""
    if not (isinstance(parameter, torch.nn.Parameter) and can_rest_on_disk(parameter)):
        return
    if "_headrace_demand" not in vars(optimizer):
        vars(optimizer)["_headrace_demand"] = _Demand()
        if isinstance(optimizer, torch.optim.Adam):
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_step_post_hook(_after_step)
            optimizer.register_load_state_dict_pre_hook(_before_loading)
    demand, is_trained = vars(optimizer)["_headrace_demand"], parameter.requires_grad
    demand.trained_bytes += parameter.nbytes if is_trained else 0
    if (keeper := _Keeper.of(parameter)) is not None:
        keeper.demand = demand
        return
    hook: Callable[..., None] = _Keeper(demand)
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)  # A frozen one may be thawed later.
    parameter.requires_grad_(is_trained)


def streamed_by(optimizer: Any) -> list[CellView]:
    """The streamed parameters that it trains. It may be wrapped, as accelerate does."""
    return [x for group in optimizer.param_groups for x in group["params"] if _Keeper.of(x) and can_rest_on_disk(x)]


def stop_keeping(parameter: Any) -> None:
    """For a parameter that is being sharded, whose gradients go to its shard from now on."""
    hooks = parameter._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Keeper)]:
        del hooks[key]


def watch_optimizers() -> None:
    """From now on, any optimizer that is given a streamed parameter is kept within its budget."""
    optimizer_watchers.add(_take)


keep_from_dynamo(_Keeper.__call__, _step_group)
