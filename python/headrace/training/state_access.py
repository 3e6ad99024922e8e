"""Reading and replacing what an engine keeps for one parameter: its master weights, gradient and optimizer state."""

import weakref

import torch

from headrace._native import buffer
from headrace.errors import ArgumentError
from headrace.streaming.views import CellView, origin_of
from headrace.training.assignments import adopt_assigned
from headrace.training.optimizers import MOMENTS, restore_state
from headrace.training.sharded_optimizer import ShardedOptimizer
from headrace.training.shards import Shard, publish, shard_of
from headrace.training.trainer import Engine

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
# By the parameter's id, because a weak reference to a parameter would keep `become` from swapping it.
_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


def register(trainer: Engine) -> None:
    _engines.add(trainer)
    _shards.update({id(parameter): shard for shard, parameter in trainer._sharded.shown.items()})


def settled_shard_of(tensor: torch.Tensor) -> Shard | None:
    """As `shard_of`, once the engine has taken what was assigned to the tensor's `.data` since the last step."""
    shard = _shards.get(id(tensor))
    if shard is not None and any(each._sharded.shown.get(shard) is tensor for each in _engines):
        adopt_assigned({shard: tensor})
    return shard_of(tensor)


def _copy_of(values: torch.Tensor) -> torch.Tensor:
    """A float32 copy in memory, even if the values are on the disk."""
    if isinstance(values, CellView):
        return origin_of(values).read().float()
    return values.detach().to(torch.float32, copy=True)


class ParameterState:
    """Slices are this rank's part of the flattened parameter, in float32. What is read is a copy."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._trainer = next((each for each in _engines if shard in each._sharded.shown), None)
        # An optimizer may list a frozen parameter, which must not be given a gradient.
        is_thawed = self._trainer is not None and self._trainer._sharded.shown[shard].requires_grad
        self.is_trained = is_thawed and shard.layout.is_trained

    @staticmethod
    def of(parameter: torch.Tensor) -> "ParameterState | None":
        """Returns None for a tensor that is not sharded."""
        shard = settled_shard_of(parameter)
        return None if shard is None else ParameterState(shard)

    @property
    def _engine(self) -> Engine:
        if self._trainer is None or not self.is_trained:
            raise ArgumentError(
                f"No engine trains {self.shard.name!r}, so it has no gradient or optimizer state. Leave it out."
            )
        return self._trainer

    @property
    def _stepper(self) -> ShardedOptimizer:
        assert self._engine.sharded_optimizer is not None
        return self._engine.sharded_optimizer

    def meet(self, action: str) -> None:
        """Collective. It fails if the ranks have come for different parameters."""
        self.shard.ranks.meet(f"{action} of {self.shard.name} (number {self.shard.unit})")

    def join(self, own: torch.Tensor) -> torch.Tensor:
        """Collective: the whole, from every rank's slice."""
        shard, ranks = self.shard, self.shard.ranks
        self.meet("gathering the training state")
        if shard.layout.stage > 0 and ranks.size > 1:
            whole = torch.empty(shard.shape.numel(), dtype=torch.float32, device="cpu")
            whole[shard.first : shard.end] = own.cpu()
            for rank in range(ranks.size):
                if (part := whole[slice(*shard.layout.range(rank, ranks.size))]).numel():
                    ranks.broadcast(buffer(part), rank)
            own = whole
        return own.view(shard.shape).to(shard.device)

    def slice_of(self, values: torch.Tensor, is_whole: bool) -> torch.Tensor:
        shard = self.shard
        wanted = shard.shape.numel() if is_whole else shard.end - shard.first
        if values.numel() != wanted:
            what = repr(shard.name) if is_whole else f"Rank {shard.ranks.rank}'s slice of {shard.name!r}"
            raise ArgumentError(f"{what} has {wanted} values, but {values.numel()} were given. Check their shape.")
        flat = (_copy_of(values) if isinstance(values, CellView) else values.detach()).reshape(-1)
        return _copy_of(flat[shard.first : shard.end] if is_whole else flat)

    def master(self) -> torch.Tensor:
        self.shard.state.follow_edits()
        return _copy_of(self.shard.state.master)

    def set_master(self, own: torch.Tensor) -> None:
        """Collective. The parameter itself takes the new values at once."""
        self.meet("setting the weights")
        self.shard.ranks.together(lambda: self.shard.state.set(origin_of(own).open()))
        publish(self.shard.ranks, [self.shard])

    def collect_gradient(self, with_all_ranks: bool) -> None:
        """After a plain `loss.backward()`, the gradients are still on the parameters of the ranks that made them."""
        if with_all_ranks or self._engine._sharded.shown[self.shard].grad is not None:
            self._stepper.collect_plain_gradients()
            self.meet("collecting the gradient")

    def _gradient_scale(self) -> float:
        """The engine keeps the sum over the ranks, of gradients that the loss scale has multiplied."""
        return self.shard.ranks.size * self._engine._steps.loss_scale

    def gradient(self) -> torch.Tensor:
        state = self.shard.state
        if not state.has_gradient:
            return self._zeros()
        state.gradient_squares()  # This waits until the sum has reached the disk.
        return _copy_of(state.gradient).div_(self._gradient_scale())

    def set_gradient(self, own: torch.Tensor) -> None:
        self.shard.state.set_gradient(origin_of(own * self._gradient_scale()).open())

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(self.shard.end - self.shard.first, dtype=torch.float32, device="cpu")

    def _optimizer_with(self, key: str) -> torch.optim.Optimizer:
        optimizer = self._stepper.inner
        state = optimizer.state.get(self.shard.state.master, {})
        keys = [name for name, value in state.items() if torch.is_tensor(value) and value.dim()]
        if key not in keys and (state or key not in MOMENTS or "betas" not in optimizer.defaults):
            remedy = f"Use one of {', '.join(keys)}" if keys else "It has none before the parameter's first update"
            raise ArgumentError(f"The optimizer has no {key!r} for {self.shard.name!r}. {remedy}.")
        return optimizer

    def optimizer_state(self, key: str) -> torch.Tensor:
        """Adam's moments are zeros until the parameter's first update."""
        state = self._optimizer_with(key).state.get(self.shard.state.master)
        return _copy_of(state[key]) if state else self._zeros()

    def set_optimizer_state(self, key: str, own: torch.Tensor) -> None:
        optimizer = self._optimizer_with(key)
        state = optimizer.state.get(self.shard.state.master)
        if not state and own.any():
            raise ArgumentError(
                f"{self.shard.name!r} has not been updated yet, so its {key!r} can only be zeros. Set it after a step."
            )
        if state and isinstance(state[key], CellView):
            moments = {name: own if name == key else _copy_of(state[name]) for name in MOMENTS}
            restore_state(optimizer, self.shard, state | moments)
        elif state:
            state[key].copy_(own)
