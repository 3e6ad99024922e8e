"""The learning-rate scheduler that the configuration names."""

import json
from typing import Any

import torch

from headrace._native import engine
from headrace.errors import ArgumentError, describe


class WarmupSchedule:
    """One of DeepSpeed's schedules. In a warm-up the first two updates both use the lowest rate, as DeepSpeed's do."""

    def __init__(self, optimizer: torch.optim.Optimizer, config: engine.ScriptConfig) -> None:
        assert config.schedule is not None
        groups = optimizer.param_groups
        self.optimizer, self._schedules = optimizer, config.group_schedules or [config.schedule] * len(groups)
        if len(self._schedules) != len(groups):
            raise ValueError(f"their lists have {len(self._schedules)} values, for {len(groups)} parameter groups")
        self._own_rates = [float(group["lr"]) for group in groups]
        self.last_batch_iteration = config.last_iteration
        # A schedule that goes on from a later iteration leaves the first update to the optimizer's own rate.
        if config.last_iteration == -1:
            self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        at = self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        self.last_batch_iteration = at
        for group, schedule, rate in zip(self.optimizer.param_groups, self._schedules, self.get_last_lr(), strict=True):
            group["lr"] = rate
            if "betas" in group and (betas := schedule.betas(at)):
                group["betas"] = betas

    def get_last_lr(self) -> list[float]:
        pairs = zip(self._schedules, self._own_rates, strict=True)
        return [schedule.rate(self.last_batch_iteration, rate) for schedule, rate in pairs]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


def _torch_class(name: str) -> Any:
    schedulers = torch.optim.lr_scheduler
    found = getattr(schedulers, name, None)
    is_scheduler = isinstance(found, type) and issubclass(found, schedulers.LRScheduler)
    # The one for plateaus needs a metric at each step, which the engine does not have.
    if not is_scheduler or found in (schedulers.LRScheduler, schedulers.ReduceLROnPlateau):
        raise ArgumentError(
            f"The configuration's 'scheduler.type' is {name!r}. Use WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, "
            "LRRangeTest or a class of torch.optim.lr_scheduler that needs no metric, or pass lr_scheduler."
        )
    return found


def make_scheduler(config: engine.ScriptConfig, given: Any, optimizer: torch.optim.Optimizer | None) -> Any:
    if given is not None:
        return given if hasattr(given, "step") else given(optimizer)
    if optimizer is None:
        return None
    torch_class = _torch_class(config.torch_scheduler) if config.torch_scheduler else None
    try:
        if torch_class:
            return torch_class(optimizer, **json.loads(config.torch_scheduler_params))
        return WarmupSchedule(optimizer, config) if config.schedule else None
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise ArgumentError(
            f"The configuration's 'scheduler.params' are wrong ({describe(error)}). Correct them."
        ) from None


def check_scheduler(config: engine.ScriptConfig, given: Any, optimizer: torch.optim.Optimizer | None) -> None:
    """Tries the scheduler before the model is sharded, on a stand-in optimizer, since it changes the rates."""
    is_configured = config.schedule or config.torch_scheduler
    # transformers' Trainer evaluates with a training configuration from which it has removed only the optimizer.
    if optimizer is None and given:
        raise ArgumentError("There is a scheduler and no optimizer. Add the configuration's 'optimizer', or pass one.")
    if optimizer is not None and is_configured:
        groups = [group | {"params": [torch.empty(0)]} for group in optimizer.param_groups]
        make_scheduler(config, None, torch.optim.Optimizer(groups, dict(optimizer.defaults)))
