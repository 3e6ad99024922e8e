"""A model's parameters as one rank has them, and the way of their gradients to the ranks that own them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

from headrace._native import engine
from headrace.training.assignments import adopt_assigned
from headrace.training.shards import Shard, needs_rounds
from headrace.training.staging import Staging


class ShardedParameters:
    """It knows nothing of steps, optimizers or losses."""

    def __init__(
        self, ranks: engine.Ranks, shown: dict[Shard, torch.Tensor], offload: engine.Offload | None, staging: Staging
    ) -> None:
        """`shown` has every shard, with the model's parameter that shows it."""
        self.ranks, self.shown, self.offload, self.staging = ranks, shown, offload, staging
        self.trained = [shard for shard in shown if shard.layout.is_trained]
        self._frozen = [shard for shard, x in shown.items() if not x.requires_grad and not shard.layout.is_trained]
        self.gathers_in_rounds = any(shard.whole is None and needs_rounds(shard) for shard in shown)

    def with_gradients(self) -> list[Shard]:
        return [shard for shard in self.trained if shard.state.has_gradient]

    def _reduce(self, shard: Shard, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = shard.lookups.added_to(parameter.grad, parameter), None
        if gradient is not None:
            dense = gradient.to_dense() if gradient.is_sparse else gradient
            shard.reduce(dense.detach().reshape(-1).contiguous())

    @contextlib.contextmanager
    def reducing_at_once(self) -> Iterator[None]:
        """Inside, each gradient leaves for its owners as soon as it is made."""
        shards = [shard for shard in self.trained if self.shown[shard].requires_grad]
        with contextlib.ExitStack() as hooks:
            for shard in shards:
                parameter = self.shown[shard]
                hooks.enter_context(shard.lookups.collecting(parameter))
                hook = functools.partial(self._reduce, shard)
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            self.ranks.note_backward()
            yield
            for shard in shards:  # Where only look-ups had a gradient, autograd need not have called the hook.
                if shard.lookups.has_rows:
                    self._reduce(shard, self.shown[shard])

    def has_plain_gradients(self) -> bool:
        """Whether a plain `loss.backward()` has left any on the parameters."""
        return any(self.shown[shard].grad is not None for shard in self.trained)

    def reduce_plain_gradients(self, factor: float) -> None:
        for shard in self.trained:
            if (gradient := self.shown[shard].grad) is not None:
                gradient.mul_(factor)
                self._reduce(shard, self.shown[shard])

    def drop_plain_gradients(self) -> None:
        for shard in self.trained:
            self.shown[shard].grad = None

    def discard_gradients(self) -> None:
        for shard in self.trained:
            shard.discard_gradient()
        self.drop_plain_gradients()

    def take_assignments(self) -> None:
        """Takes what has been assigned to the parameters' `.data`, and refuses other changes to them."""
        adopt_assigned(self.shown)
        if thawed := [shard.name for shard in self._frozen if self.shown[shard].grad is not None]:
            warnings.warn(
                f"{engine.list_names(thawed)}: frozen at initialize, and so never trained. Freeze only after it.",
                stacklevel=4,
            )
