"""The engine that `initialize` returns."""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from headrace._native import PathLike, engine, keep_from_dynamo, path_argument, torch_dtype
from headrace.errors import ArgumentError
from headrace.regions.compiling import Compiler
from headrace.training import resuming, signals, snapshots
from headrace.training.assignments import adopt_assigned
from headrace.training.bookmarks import Bookmarks
from headrace.training.exports import export, write_one_file
from headrace.training.loader import ShardedLoader
from headrace.training.optimizers import Update
from headrace.training.run_state import RunState
from headrace.training.shards import Shard, needs_rounds, publish
from headrace.training.staging import Staging


class _GatherCounts:
    def __init__(self, ranks: engine.Ranks) -> None:
        self._ranks, self._before = ranks, ranks.gathered_count

    def stats(self) -> dict[str, int]:
        return {"total_gathered_params": self._ranks.gathered_count - self._before}


class _EndOfForward:
    """Ranks that are done go on serving the others, so that none is left waiting behind a collective of the user's."""

    def __init__(self, ranks: engine.Ranks | None) -> None:
        self._ranks = ranks

    def __reduce__(self) -> Any:
        """A copy of the model is not sharded."""
        return _EndOfForward, (None,)

    def __call__(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break("the ranks meet at the end of a forward pass")
        self._wait()

    def _wait(self) -> None:
        if self._ranks is not None:
            with signals.deferred():
                if torch.is_grad_enabled():
                    self._ranks.wait_before_backward()
                else:
                    self._ranks.wait(engine.Waiting.forward)


keep_from_dynamo(_EndOfForward.__call__)


def _counter(name: str) -> Any:
    return property(lambda self: getattr(self._steps, name), lambda self, value: setattr(self._steps, name, value))


class Engine(torch.nn.Module):
    """Wraps a model whose parameters are sharded. Attributes that it lacks are the model's."""

    micro_steps, global_steps = _counter("micro_steps"), _counter("global_steps")
    global_samples, skipped_steps = _counter("global_samples"), _counter("skipped_steps")

    def __init__(
        self,
        module: torch.nn.Module,
        config: engine.TrainingConfig,
        ranks: engine.Ranks,
        parameters: dict[Shard, torch.Tensor],
        optimizer: torch.optim.Optimizer | None,
        trained: dict[torch.Tensor, Shard],
        offload: engine.Offload | None,
        device: torch.device,
        loader: ShardedLoader | None,
        staging: Staging,
    ) -> None:
        super().__init__()
        self.module, self.optimizer, self.device = module, optimizer, device
        self.lr_scheduler: Any = None
        self.global_rank, self.world_size, self.local_rank = (
            ranks.rank,
            ranks.size,
            int(os.environ.get("LOCAL_RANK", 0)),
        )
        self._config, self._ranks, self._steps = config, ranks, engine.Steps(ranks, config, offload)
        self._shards, self._parameter_of, self._trained = list(parameters), parameters, trained
        self._offload, self._bookmarks = offload, Bookmarks(module, device, loader)
        self._staging = staging
        for shard in parameters:
            shard.steps = self._steps
        self._frozen = [
            shard
            for shard, parameter in parameters.items()
            if not parameter.requires_grad and not shard.layout.is_trained
        ]
        self._deepcompile_z3_eager_fallback = _GatherCounts(ranks)
        self._gathers_in_rounds = any(shard.whole is None and needs_rounds(shard) for shard in parameters)
        if self._gathers_in_rounds:
            module.register_forward_hook(_EndOfForward(ranks))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ArgumentError(
            "A training engine holds its place among the ranks, and cannot be copied or pickled. Copy its .module, or "
            "use save_checkpoint."
        )

    def __copy__(self) -> "Engine":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        """Without this, the model's own method would be found, if it has one."""
        self.__reduce_ex__(None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.casts_inputs:
            dtype = torch_dtype(self._config.dtype)
            args, kwargs = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, (args, kwargs)
            )
        if torch.compiler.is_compiling():
            output = self.module(*args, **kwargs)
        else:
            trains = torch.is_grad_enabled() and self.module.training
            with self._bookmarks.watching(trains), signals.deferred(except_ctrl_c=self.world_size == 1):
                output = self.module(*args, **kwargs)
        if not self._gathers_in_rounds:
            self._ranks.release()
        return output

    def compile(
        self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, schedule: Any = None
    ) -> None:
        """Compiles in place: the repeated blocks if they have several layers, and otherwise the whole module."""
        if schedule is not None:
            raise ArgumentError("headrace has no compiler passes to schedule. Leave `schedule` out.")
        Compiler(self.module, {"backend": backend, **(compile_kwargs or {})}).blocks_or_whole(self.module)

    def _reduce_gradient(self, shard: Shard, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            dense = gradient.to_dense() if gradient.is_sparse else gradient
            shard.reduce(dense.detach().reshape(-1).contiguous())

    @contextlib.contextmanager
    def _adding_gradients(self) -> Iterator[None]:
        """If the pass fails, its gradients are taken back where that is possible, and otherwise marked as partial."""
        steps, reductions = self._steps, self._ranks.reduced_count
        is_first = self.world_size == 1 and not any(shard.state.has_gradient for shard in self._trained.values())
        was_partial, steps.has_partial_gradients = steps.has_partial_gradients, True
        try:
            try:
                yield
            finally:
                self._staging.settle()
        except BaseException:
            self._bookmarks.has_failed = True
            self.zero_grad() if is_first else self._drop_plain_gradients()
            if self._ranks.reduced_count == reductions:
                steps.has_partial_gradients = was_partial
            raise
        steps.has_partial_gradients = was_partial

    def _is_repeat(self, loss: float) -> bool:
        return self._steps.is_repeat(loss, self._bookmarks.is_begun_again)

    def _drop_plain_gradients(self) -> None:
        for shard in self._trained.values():
            self._parameter_of[shard].grad = None

    def _reduce_plain_gradients(self) -> None:
        """Scales the gradients that a plain `loss.backward()` has left, and sends them to their owners."""
        plain = [(s, p, p.grad) for s in self._trained.values() if (p := self._parameter_of[s]).grad is not None]
        if not plain:
            return
        if self._is_repeat(math.nan):
            self._drop_plain_gradients()
        else:
            with self._adding_gradients():
                for shard, parameter, gradient in plain:
                    gradient.mul_(self._steps.loss_scale / self._config.accumulation_steps)
                    self._reduce_gradient(shard, parameter)
        self._bookmarks.after_backward(torch.tensor(math.nan, device="cpu"))

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Each gradient leaves for its owners as soon as it is made. Returns the loss over the accumulation steps."""
        if self.optimizer is None:
            raise ArgumentError(
                "This engine has no optimizer. Name one in the configuration, or pass it to initialize."
            )
        loss = loss / self._config.accumulation_steps if scale_wrt_gas else loss
        with signals.undisturbed():
            self._reduce_plain_gradients()
            if not (self._steps.expects_repeats and self._is_repeat(loss.item())):
                with self._adding_gradients(), contextlib.ExitStack() as hooks:
                    # The hooks last only for this pass, since a plain `loss.backward()` has not scaled its gradients.
                    for shard in self._trained.values():
                        if (parameter := self._parameter_of[shard]).requires_grad:
                            reduce = functools.partial(self._reduce_gradient, shard)
                            hooks.enter_context(parameter.register_post_accumulate_grad_hook(reduce))
                    self._ranks.note_backward()
                    (loss.float() * self._steps.loss_scale).backward(retain_graph=retain_graph)
            self._bookmarks.after_backward(loss)
            self._ranks.wait(engine.Waiting.backward)
        return loss

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._steps.is_boundary

    def step(self) -> None:
        """Call it after every micro-batch. On a boundary it clips, updates, zeroes and schedules."""
        steps = self._steps
        with signals.undisturbed():
            self._reduce_plain_gradients()
            self._bookmarks.before_step()
            is_boundary, micro_steps, iteration = steps.is_boundary, steps.micro_steps, steps.iteration
            try:
                if self.optimizer is None:
                    self.micro_steps += 1
                    return
                if is_boundary and self.world_size > 1:
                    signals.meet(self._ranks, "step")
                if is_boundary:
                    self._take_parameters()
                self._step(Update(self.optimizer, self._trained))
            finally:  # A hook of the optimizer may raise after the step has been taken.
                try:
                    if steps.iteration != iteration and self.lr_scheduler is not None:
                        self.lr_scheduler.step()
                finally:
                    if steps.micro_steps != micro_steps:
                        self._bookmarks.after_step(is_boundary)

    def _step(self, update: Update) -> None:
        used: list[Shard] = []

        def own_squares() -> float:
            used.extend(shard for shard in self._trained.values() if shard.state.has_gradient)
            return float(sum(shard.state.gradient_squares() for shard in used))

        self._steps.step(
            own_squares, update.apply, lambda: publish(self._ranks, used), self.zero_grad, lambda: update.applied
        )

    def _take_parameters(self) -> None:
        """Takes what has been assigned to the parameters' `.data`, and refuses other changes to them."""
        adopt_assigned(self._parameter_of)
        if thawed := [shard.name for shard in self._frozen if self._parameter_of[shard].grad is not None]:
            warnings.warn(
                f"{engine.list_names(thawed)}: frozen at initialize, and so never trained. Freeze only after it.",
                stacklevel=3,
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards what has been accumulated. `step` does this by itself."""
        with signals.undisturbed():
            for shard in self._trained.values():
                shard.discard_gradient()
            self._drop_plain_gradients()
            self._steps.forget_gradients()
            self._bookmarks.forget_passes()

    def _run_state(self) -> RunState:
        return RunState(
            module=self.module,
            optimizer=self.optimizer,
            scheduler=self.lr_scheduler,
            ranks=self._ranks,
            steps=self._steps,
            accumulation_steps=self._config.accumulation_steps,
            parameters=self._parameter_of,
            trained=self._trained,
            offload=self._offload,
            bookmarks=self._bookmarks,
            discard_gradients=self.zero_grad,
        )

    def save_checkpoint(
        self, save_dir: PathLike, tag: Any = None, client_state: Any = None, save_latest: bool = True
    ) -> bool:
        """Collective. The checkpoint appears only when every rank has finished, and resumes on any number of ranks."""
        is_urgent = signals.is_interruption()
        is_interrupted = is_urgent or self._bookmarks.has_failed
        with signals.undisturbed(except_ctrl_c=self.world_size == 1):
            tag = snapshots.tag_argument(f"global_step{self.global_steps}" if tag is None else tag)
            # After an interruption the gradients may be those of half a pass, which the resumed run will make again.
            if not is_interrupted and not self._steps.has_partial_gradients:
                with signals.deferred():
                    self._reduce_plain_gradients()
            signals.meet(self._ranks, f"save_checkpoint with the tag {tag}", is_urgent)
            self._ranks.together(self._take_parameters)
            snapshots.save(
                self._run_state(), path_argument(save_dir), tag, client_state or {}, save_latest, is_interrupted
            )
        return True

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: Any = None,
        *,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, Any]:
        """Collective. Returns the checkpoint's folder and `client_state`, or two Nones if there is no latest.

        If it refuses the checkpoint on any rank, nothing has changed.
        """
        more, tag = not load_module_only, None if tag is None else snapshots.tag_argument(tag)
        with_optimizer, with_scheduler = more and load_optimizer_states, more and load_lr_scheduler_states
        with signals.undisturbed(except_ctrl_c=self.world_size == 1):
            signals.meet(self._ranks, "load_checkpoint")
            return resuming.load(self._run_state(), load_dir, tag, with_optimizer, with_scheduler)

    def save_16bit_model(self, save_dir: PathLike, save_filename: str = "pytorch_model.bin") -> bool:
        """Collective. One file of the whole weights, in the compute dtype: safetensors if it is named so."""

        def write_file() -> None:
            write_one_file(self.module.state_dict(), path_argument(save_dir), save_filename)

        export(self.module, self._ranks, write_file, "save_16bit_model")
        return True

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last update's gradient, before clipping."""
        return self._steps.gradient_norm

    def gradient_accumulation_steps(self) -> int:
        return self._config.accumulation_steps

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.micro_batch

    def train_batch_size(self) -> int:
        return self._config.micro_batch * self._config.accumulation_steps * self.world_size

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def fp16_enabled(self) -> bool:
        return self._config.dtype == engine.DType.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == engine.DType.bfloat16
