"""Optimizers over the ranks' slices, and the learning-rate schedule."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch

from headrace._native import buffer, engine, engine_dtype
from headrace.errors import ArgumentError, describe
from headrace.training.shards import Shard

# Each value's update depends on that value alone, so it does not matter which rank has it.
_ELEMENTWISE = {
    name.lower(): getattr(torch.optim, name)
    for name in ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
}
_ELEMENTWISE_NAMES = ", ".join(each.__name__ for each in _ELEMENTWISE.values())


class ShardedAdam(torch.optim.Optimizer):
    """The engine's Adam. Its groups and state are laid out as PyTorch's, so that schedulers work on it."""

    def __init__(self, parameters: Iterable[Any], settings: engine.AdamSettings) -> None:
        defaults = {"lr": settings.learning_rate, "betas": (settings.beta1, settings.beta2), "eps": settings.epsilon}
        defaults |= {"weight_decay": settings.weight_decay, "adam_w_mode": settings.decoupled_decay}
        super().__init__(parameters, defaults | {"bias_correction": settings.bias_correction})

    def step(self, closure: Any = None, *, shards: dict[torch.Tensor, Shard] | None = None, factor: float = 1) -> None:  # type: ignore[override]
        shards = shards or {}
        for group in self.param_groups:
            settings = engine.AdamSettings(
                float(group["lr"]),
                group["betas"][0],
                group["betas"][1],
                group["eps"],
                group["weight_decay"],
                group["adam_w_mode"],
                group["bias_correction"],
            )
            for master in group["params"]:
                if shards[master].has_gradient:
                    self._update(shards[master], self.state[master], settings, factor)

    @staticmethod
    def _update(shard: Shard, state: dict[str, Any], settings: engine.AdamSettings, factor: float) -> None:
        if not state:
            state.update(
                step=torch.tensor(0), exp_avg=torch.zeros_like(shard.master), exp_avg_sq=torch.zeros_like(shard.master)
            )
        state["step"] += 1
        if shard.gradient is not None and shard.gradient.numel():
            engine.adam_step(
                buffer(shard.master),
                buffer(shard.gradient),
                buffer(state["exp_avg"]),
                buffer(state["exp_avg_sq"]),
                None if shard.master is shard.own else buffer(shard.own),
                engine_dtype(shard.dtype),
                settings,
                int(state["step"]),
                factor,
                torch.get_num_threads(),
            )


def choose_optimizer(
    config: engine.TrainingConfig, given: Any, parameters: Iterable[Any]
) -> torch.optim.Optimizer | None:
    """Over the model's own parameters, until `move_to_shards`."""
    if given is None and config.adam is not None:
        return ShardedAdam(parameters, config.adam)
    if given is None and config.torch_optimizer:
        if config.torch_optimizer.lower() not in _ELEMENTWISE:
            raise ArgumentError(
                f"The configuration's 'optimizer.type' is {config.torch_optimizer!r}. Use one of {_ELEMENTWISE_NAMES}."
            )
        try:
            given = _ELEMENTWISE[config.torch_optimizer.lower()](
                parameters, **json.loads(config.torch_optimizer_params)
            )
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"The configuration's 'optimizer.params' are wrong ({describe(error)}). Correct them."
            ) from None
    elif given is not None and not isinstance(given, torch.optim.Optimizer):
        given = given(parameters)
    if given is not None and type(given) not in _ELEMENTWISE.values():
        raise ArgumentError(
            f"{type(given).__name__} is not known to be element-wise, so it cannot run on slices. Use one of "
            f"torch.optim's {_ELEMENTWISE_NAMES}."
        )
    return given  # type: ignore[no-any-return]


def _refuse_direct_steps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not optimizer.__dict__.pop("_engine_is_stepping", False):
        raise ArgumentError("This optimizer is stepped by its engine, which has the gradients. Call engine.step().")


def move_to_shards(
    optimizer: torch.optim.Optimizer, shard_for: Callable[[torch.Tensor], Shard]
) -> dict[torch.Tensor, Shard]:
    optimizer.register_step_pre_hook(_refuse_direct_steps)
    shards = {}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            shard = shard_for(parameter)
            group["params"][index], shards[shard.master] = shard.master, shard
            for key, value in optimizer.state.pop(parameter, {}).items():
                is_sliced = torch.is_tensor(value) and value.shape == shard.shape and key != "step"
                optimizer.state[shard.master][key] = (
                    value.flatten()[shard.first : shard.end].float().clone() if is_sliced else value
                )
    return shards


def take_step(optimizer: torch.optim.Optimizer, shards: dict[torch.Tensor, Shard], factor: float) -> None:
    """A parameter that no rank used is left as it is."""
    optimizer.__dict__["_engine_is_stepping"] = True
    if isinstance(optimizer, ShardedAdam):
        return optimizer.step(shards=shards, factor=factor)
    used = [(shard, shard.gradient) for shard in shards.values() if shard.has_gradient and shard.gradient is not None]
    for shard, gradient in used:
        shard.master.grad = gradient.mul_(factor)
    optimizer.step()
    for shard, gradient in used:
        shard.master.grad = None
        gradient.zero_()
        if shard.master is not shard.own:
            shard.own.copy_(shard.master)


class WarmupSchedule:
    """The configuration's scheduler. The first two updates both use the lowest rate, as DeepSpeed's do."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: engine.Schedule) -> None:
        self.optimizer, self._schedule = optimizer, schedule
        self._own_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        for group, rate in zip(self.optimizer.param_groups, self.get_last_lr(), strict=True):
            group["lr"] = rate

    def get_last_lr(self) -> list[float]:
        return [self._schedule.rate(self.last_batch_iteration, rate) for rate in self._own_rates]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])
