"""Optimizers over the ranks' slices."""

import json
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch.optim.adam import adam
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from headrace._native import engine
from headrace.errors import ArgumentError, describe
from headrace.origins import Origin
from headrace.streaming.views import CellView, origin_of
from headrace.training.shards import Shard
from headrace.training.slices import HostState

MOMENTS = ("exp_avg", "exp_avg_sq")

# In these optimizers each value's update depends on that value alone, so it does not matter which rank has it. Beside
# each is what it always keeps for a parameter that it has stepped.
_STATE_KEYS = {
    "ASGD": "step eta mu ax",
    "Adadelta": "step square_avg acc_delta",
    "Adagrad": "step sum",
    "Adam": "step exp_avg exp_avg_sq",
    "AdamW": "step exp_avg exp_avg_sq",
    "Adamax": "step exp_avg exp_inf",
    "NAdam": "step exp_avg exp_avg_sq mu_product",
    "RAdam": "step exp_avg exp_avg_sq",
    "RMSprop": "step square_avg",
    "Rprop": "step prev step_size",
    "SGD": "",
}
_ELEMENTWISE = {name.lower(): getattr(torch.optim, name) for name in _STATE_KEYS}
_ELEMENTWISE_NAMES = ", ".join(each.__name__ for each in _ELEMENTWISE.values())


class ShardedAdam(torch.optim.Optimizer):
    """The engine's Adam. Its groups and state are laid out as PyTorch's, so that schedulers work on it."""

    def __init__(self, parameters: Iterable[Any], settings: engine.AdamSettings) -> None:
        defaults = {"lr": settings.learning_rate, "betas": (settings.beta1, settings.beta2), "eps": settings.epsilon}
        defaults |= {"weight_decay": settings.weight_decay, "adam_w_mode": settings.decoupled_decay}
        super().__init__(parameters, defaults | {"bias_correction": settings.bias_correction})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Steps the slices on a device. The engine has stepped those on the host by now."""
        for group in self.param_groups:
            masters = [master for master in group["params"] if master.grad is not None]
            for master in masters:
                if not self.state[master]:
                    self.state[master].update(
                        step=torch.tensor(0, device="cpu"),
                        exp_avg=torch.zeros_like(master),
                        exp_avg_sq=torch.zeros_like(master),
                    )
            if states := [self.state[master] for master in masters]:
                step_with_torch(group, masters, [master.grad for master in masters], states)
            for state in states:
                state["step"] += 1


def _can_fuse(tensors: list[torch.Tensor]) -> bool:
    """PyTorch's default on a device takes the roots of all the second moments at once, in memory of their own."""
    device = tensors[0].device
    has_kernel = device.type != "cpu" and device.type in _get_fused_kernels_supported_devices()
    return has_kernel and all(t.device == device and t.is_floating_point() and t.is_contiguous() for t in tensors)


def step_with_torch(
    group: dict[str, Any],
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    states: list[dict[str, Any]],
) -> None:
    """The update of the engine's Adam, by PyTorch's kernels. The caller then counts the step in each state."""
    settings = adam_settings(group)
    # PyTorch counts on from these. After very many steps there is no bias left to correct.
    counts = [float(state["step"]) if settings.bias_correction else 1e30 for state in states]
    first_moments, second_moments = ([state[key] for state in states] for key in MOMENTS)
    fuses = _can_fuse([*weights, *gradients, *first_moments, *second_moments])
    steps = torch.tensor(counts, dtype=torch.float32, device="cpu").to(weights[0].device if fuses else "cpu")
    adam(
        weights,
        gradients,
        first_moments,
        second_moments,
        [],
        list(steps.unbind()),
        fused=fuses or None,
        decoupled_weight_decay=settings.decoupled_decay,
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=settings.learning_rate,
        weight_decay=settings.weight_decay,
        eps=settings.epsilon,
        maximize=False,
    )


def adam_settings(group: dict[str, Any]) -> engine.AdamSettings:
    decouples = group.get("adam_w_mode", group.get("decoupled_weight_decay", False))
    first, second = map(float, group["betas"])
    return engine.AdamSettings(
        float(group["lr"]),
        first,
        second,
        group["eps"],
        group["weight_decay"],
        bool(decouples),
        bool(group.get("bias_correction", True)),
    )


def is_engines_adam(optimizer: torch.optim.Optimizer) -> bool:
    """False for a subclass that has a `step` of its own, which the engine would never run on its slices."""
    return isinstance(optimizer, ShardedAdam) and type(optimizer).step.__module__.startswith("headrace.")


def _is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    unusual = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
    is_adam = is_engines_adam(optimizer) or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and not unusual


def _runs_in_engine(optimizer: torch.optim.Optimizer, shard: Shard) -> bool:
    is_ours = isinstance(optimizer, ShardedAdam)
    return isinstance(shard.state, HostState) and (is_ours or isinstance(shard.state.gradient, CellView))


def check_for_disk(optimizer: torch.optim.Optimizer) -> None:
    if not _is_plain_adam(optimizer):
        raise ArgumentError(
            f"This {type(optimizer).__name__} cannot keep its state on a disk. Use Adam or AdamW without amsgrad and "
            "maximize, or set 'offload_optimizer.device' to 'cpu'."
        )


def choose_optimizer(
    config: engine.TrainingConfig, given: Any, parameters: Iterable[Any]
) -> torch.optim.Optimizer | None:
    """The optimizer to train with. It holds the model's own parameters until `move_to_shards`."""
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
    if given is not None and type(given) not in _ELEMENTWISE.values() and not is_engines_adam(given):
        raise ArgumentError(
            f"{type(given).__name__} is not known to be element-wise, so it cannot run on slices. Use one of "
            f"torch.optim's {_ELEMENTWISE_NAMES}."
        )
    return given  # type: ignore[no-any-return]


def _refuse_direct_steps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not optimizer.__dict__.pop("_engine_is_stepping", False):
        raise ArgumentError("This optimizer is stepped by its engine, which has the gradients. Call engine.step().")


def check_state(optimizer: torch.optim.Optimizer, group: dict[str, Any], name: str, state: dict[str, Any]) -> None:
    """Refuses a parameter's saved state if this optimizer, with the group's settings, could not go on from it."""
    kind = "Adam" if isinstance(optimizer, ShardedAdam) else type(optimizer).__name__
    needed = {*_STATE_KEYS[kind].split(), *(["max_exp_avg_sq"] if group.get("amsgrad") else [])}
    if kind == "SGD" and group.get("momentum"):
        needed.add("momentum_buffer")
    if state and not needed <= state.keys():
        raise ArgumentError(f"The saved state of {name!r} is not {kind}'s. Pass load_optimizer_states=False.")


def _keeps_scalars_on_device(optimizer: torch.optim.Optimizer, master: torch.Tensor) -> bool:
    """Whether the step count and its like lie beside the parameter. Otherwise PyTorch keeps them on the host."""
    if master.is_cpu or isinstance(optimizer, ShardedAdam):
        return False
    asking = (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable"))
    return isinstance(optimizer, torch.optim.ASGD) or any(each is master for g in asking for each in g["params"])


def restore_state(optimizer: torch.optim.Optimizer, shard: Shard, state: dict[str, Any]) -> None:
    """Gives a slice this state, whose values may still be the engine's weights."""
    own, threads = shard.state, torch.get_num_threads()
    if isinstance(own, HostState) and _runs_in_engine(optimizer, shard) and state:
        check_state(optimizer, {}, shard.name, state)
        first, second = (
            value if isinstance(value, engine.Weight) else origin_of(value).open()
            for value in (state["exp_avg"], state["exp_avg_sq"])
        )
        own.native.set_moments(first, second, threads)
        state = {"step": state["step"], "exp_avg": own.first_moments, "exp_avg_sq": own.second_moments}
    optimizer.state.pop(own.master, None)
    on_device = bool(state) and _keeps_scalars_on_device(optimizer, own.master)
    for key, value in state.items():
        value = Origin.of_weight(value).read() if isinstance(value, engine.Weight) else value
        if torch.is_tensor(value) and value.dim() > 0:
            value = value.to(own.master.device)
        elif torch.is_tensor(value):
            # The engine's Adam counts in integers, and PyTorch's fused kernels read a float.
            value = value.to(own.master.device, torch.float32) if on_device else value.cpu()
        optimizer.state[own.master][key] = value


def move_to_shards(
    optimizer: torch.optim.Optimizer, shard_for: Callable[[torch.Tensor], Shard]
) -> dict[torch.Tensor, Shard]:
    optimizer.register_step_pre_hook(_refuse_direct_steps)
    shards = {}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            shard = shard_for(parameter)
            group["params"][index], shards[shard.state.master] = shard.state.master, shard
            state = optimizer.state.pop(parameter, {})
            for key, value in state.items():
                if torch.is_tensor(value) and value.shape == shard.shape and key != "step":
                    state[key] = value.flatten()[shard.first : shard.end].float().clone()
            restore_state(optimizer, shard, state)
    return shards


def _step_in_engine(optimizer: torch.optim.Optimizer, used: list[tuple[Shard, dict[str, Any]]], factor: float) -> None:
    slices = [(shard, cast(HostState, shard.state), adam_settings(group)) for shard, group in used]
    for shard, own, _ in slices:
        state = optimizer.state[own.master]
        if state and state.get("exp_avg") is not own.first_moments:  # The optimizer has loaded a state dict.
            restore_state(optimizer, shard, state)
        own.native.steps = int(state.get("step", 0))
    engine.adam_steps([(own.native, settings) for _, own, settings in slices], factor, torch.get_num_threads())
    for _, own, _ in slices:
        optimizer.state[own.master].update(
            step=torch.tensor(own.native.steps, device="cpu"), exp_avg=own.first_moments, exp_avg_sq=own.second_moments
        )


class Update:
    """One step of an optimizer. If it raises, `applied` says how far it came."""

    def __init__(self, optimizer: torch.optim.Optimizer, shards: dict[torch.Tensor, Shard]) -> None:
        self._optimizer, self._shards, self.applied = optimizer, shards, engine.Applied.nothing

    def apply(self, factor: float) -> None:
        """A parameter that no rank used is left as it is."""
        optimizer = self._optimizer
        listed = [(self._shards[master], group) for group in optimizer.param_groups for master in group["params"]]
        used = [(shard, group) for shard, group in listed if shard.state.has_gradient]
        in_engine = [pair for pair in used if _runs_in_engine(optimizer, pair[0])]
        states = [shard.state for shard, _ in used if not _runs_in_engine(optimizer, shard)]
        self.applied = engine.Applied.part
        _step_in_engine(optimizer, in_engine, factor)
        for state in states:
            state.follow_edits()
            state.master.grad = state.gradient.mul_(factor)
        self._has_begun = self._has_ended = False
        try:
            self._step_with_hooks()
        finally:
            for state in states:
                state.master.grad = None
            if self._has_ended or (in_engine and not states):
                for state in states:
                    state.discard_gradient()
                    state.follow_master()
                self.applied = engine.Applied.all
            elif not self._has_begun and not in_engine:
                for state in states:
                    state.gradient.div_(factor)
                self.applied = engine.Applied.nothing

    def _step_with_hooks(self) -> None:
        """Steps between two innermost hooks, which tell a failure of the program's hooks from the optimizer's own."""
        optimizer = self._optimizer
        with (
            optimizer.register_step_pre_hook(lambda *_: setattr(self, "_has_begun", True)),
            optimizer.register_step_post_hook(lambda *_: setattr(self, "_has_ended", True)) as innermost,
        ):
            optimizer._optimizer_step_post_hooks.move_to_end(innermost.id, last=False)  # type: ignore[attr-defined]
            optimizer.__dict__["_engine_is_stepping"] = True
            try:
                optimizer.step()
                self._has_ended = True
            finally:
                optimizer.__dict__.pop("_engine_is_stepping", None)
