"""The optimizer of sharded parameters: it accumulates, clips, scales losses, and has another step the slices."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace._native import engine
from headrace.training import signals
from headrace.training.bookmarks import Bookmarks
from headrace.training.optimizers import Update
from headrace.training.sharded_parameters import ShardedParameters
from headrace.training.shards import Shard, publish


class ShardedOptimizer(torch.optim.Optimizer):
    """Its groups and its state are those of `inner`, whose parameters are this rank's float32 slices.

    A plain PyTorch loop calls `step` when it wants an update. DeepSpeed's calls `end_micro_batch`, which counts.
    """

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        slices: dict[torch.Tensor, Shard],
        parameters: ShardedParameters,
        steps: engine.Steps,
        accumulation_steps: int,
        bookmarks: Bookmarks,
    ) -> None:
        """`slices` gives the shard of each of `inner`'s parameters."""
        self.inner, self.slices, self._parameters = inner, slices, parameters
        self._steps, self._accumulation_steps, self._bookmarks = steps, accumulation_steps, bookmarks
        # This sets up the hooks, where the constructor would make groups of its own.
        self.__setstate__({"defaults": inner.defaults})

    # Loading a state dict replaces these two objects.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.inner.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    @contextlib.contextmanager
    def _adding_gradients(self) -> Iterator[None]:
        """If the pass fails, its gradients are taken back where that is possible, and otherwise marked as partial."""
        parameters, steps, ranks = self._parameters, self._steps, self._parameters.ranks
        reductions, is_first = ranks.reduced_count, ranks.size == 1 and not parameters.with_gradients()
        was_partial, steps.has_partial_gradients = steps.has_partial_gradients, True
        try:
            try:
                yield
            finally:
                parameters.staging.settle()
        except BaseException:
            self._bookmarks.has_failed = True
            self.zero_grad() if is_first else parameters.drop_plain_gradients()
            if ranks.reduced_count == reductions:
                steps.has_partial_gradients = was_partial
            raise
        steps.has_partial_gradients = was_partial

    def _is_repeat(self, loss: float) -> bool:
        return self._steps.is_repeat(loss, self._bookmarks.is_begun_again)

    def collect_plain_gradients(self, is_averaged: bool = True) -> None:
        """Scales the gradients that a plain `loss.backward()` has left, and sends them to their owners."""
        if not self._parameters.has_plain_gradients():
            return
        if self._is_repeat(math.nan):
            self._parameters.drop_plain_gradients()
        else:
            with self._adding_gradients():
                count = self._accumulation_steps if is_averaged else 1
                self._parameters.reduce_plain_gradients(self._steps.loss_scale / count)
        self._bookmarks.after_backward(torch.tensor(math.nan, device="cpu"))

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        """Unlike `loss.backward()`, it never has all the whole gradients at once."""
        with signals.undisturbed():
            self.collect_plain_gradients()
            if not (self._steps.expects_repeats and self._is_repeat(loss.item())):
                with self._adding_gradients(), self._parameters.reducing_at_once():
                    (loss.float() * self._steps.loss_scale).backward(retain_graph=retain_graph)
            self._bookmarks.after_backward(loss)
            self._parameters.ranks.wait(engine.Waiting.backward)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Updates with all the gradients that there are, clipped as the configuration says."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        chosen, self._steps.chosen_boundary = self._steps.chosen_boundary, True
        try:
            with signals.undisturbed():
                self.collect_plain_gradients(is_averaged=False)
                self.end_micro_batch(None)
        finally:
            self._steps.chosen_boundary = chosen
        return loss

    def end_micro_batch(self, scheduler: Any) -> None:
        """After the last one of a batch it is collective, updates, and steps the scheduler unless it has skipped."""
        steps, ranks = self._steps, self._parameters.ranks
        with signals.undisturbed():
            self.collect_plain_gradients()
            self._bookmarks.before_step()
            is_boundary, micro_steps, iteration = steps.is_boundary, steps.micro_steps, steps.iteration
            try:
                if is_boundary and ranks.size > 1:
                    signals.meet(ranks, "step")
                if is_boundary:
                    self._parameters.take_assignments()
                self._update()
            finally:  # A hook of the inner optimizer may raise after the step has been taken.
                try:
                    if steps.iteration != iteration and scheduler is not None:
                        scheduler.step()
                finally:
                    if steps.micro_steps != micro_steps:
                        self._bookmarks.after_step(is_boundary)

    def _update(self) -> None:
        parameters, update, used = self._parameters, Update(self.inner, self.slices), list[Shard]()

        def own_squares() -> float:
            used.extend(shard for shard in self.slices.values() if shard.state.has_gradient)
            return float(sum(shard.state.gradient_squares() for shard in used))

        self._steps.step(
            own_squares, update.apply, lambda: publish(parameters.ranks, used), self.zero_grad, lambda: update.applied
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards what has been accumulated. An update does this by itself."""
        with signals.undisturbed():
            self._parameters.discard_gradients()
            self._steps.forget_gradients()
            self._bookmarks.forget_passes()
