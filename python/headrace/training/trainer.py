"""The engine that `initialize` returns."""

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from headrace._native import PathLike, engine, keep_from_dynamo, torch_dtype
from headrace.checkpoints.writing import Outgoing, split_ties, write
from headrace.errors import ArgumentError
from headrace.regions.compiling import Compiler
from headrace.training import snapshots
from headrace.training.optimizers import take_step
from headrace.training.ranks import on_the_first
from headrace.training.shards import Shard, needs_rounds, publish, shard_of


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
        self._offload = offload
        self._frozen = [
            shard
            for shard, parameter in parameters.items()
            if not parameter.requires_grad and not shard.layout.is_trained
        ]
        self._deepcompile_z3_eager_fallback = _GatherCounts(ranks)
        if any(shard.whole is None and needs_rounds(shard) for shard in parameters):
            module.register_forward_hook(_EndOfForward(ranks))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.casts_inputs:
            dtype = torch_dtype(self._config.dtype)
            args, kwargs = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, (args, kwargs)
            )
        output = self.module(*args, **kwargs)
        self._ranks.release()
        return output

    def compile(
        self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, schedule: Any = None
    ) -> None:
        """In place: the repeated blocks if there are any of several layers, and otherwise the whole module."""
        if schedule is not None:
            raise ArgumentError("headrace has no compiler passes to schedule. Leave `schedule` out.")
        Compiler(self.module, {"backend": backend, **(compile_kwargs or {})}).blocks_or_whole(self.module)

    def _hand_over(self, shard: Shard, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            dense = gradient.to_dense() if gradient.is_sparse else gradient
            shard.reduce(dense.detach().reshape(-1).contiguous())

    def _hand_over_strays(self) -> None:
        """Gradients from a plain `loss.backward()`, which has not scaled them."""
        for shard in self._trained.values():
            parameter = self._parameter_of[shard]
            if parameter.grad is not None:
                parameter.grad.mul_(self._steps.loss_scale / self._config.accumulation_steps)
                self._hand_over(shard, parameter)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Each gradient leaves for its owners as soon as it is made. Returns the loss over the accumulation steps."""
        if self.optimizer is None:
            raise ArgumentError(
                "This engine has no optimizer. Name one in the configuration, or pass it to initialize."
            )
        self._hand_over_strays()
        loss = loss / self._config.accumulation_steps if scale_wrt_gas else loss
        trained = [(shard, self._parameter_of[shard]) for shard in self._trained.values()]
        # Only for this pass: a plain `loss.backward()` has not scaled its gradients.
        hooks = [
            p.register_post_accumulate_grad_hook(functools.partial(self._hand_over, s))
            for s, p in trained
            if p.requires_grad
        ]
        try:
            (loss.float() * self._steps.loss_scale).backward(retain_graph=retain_graph)
        finally:
            for hook in hooks:
                hook.remove()
        self._ranks.wait(engine.Waiting.backward)
        return loss

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._steps.is_boundary

    def step(self) -> None:
        """Call it after every micro-batch. On a boundary it clips, updates, zeroes and schedules."""
        self._hand_over_strays()
        if self.optimizer is None:
            self.micro_steps += 1
            return
        if self._steps.is_boundary:
            self._check_parameters()
        used: list[Shard] = []

        def own_squares() -> float:
            used.extend(shard for shard in self._trained.values() if shard.state.has_gradient)
            return float(sum(shard.state.gradient_squares() for shard in used))

        apply = functools.partial(take_step, self.optimizer, self._trained)
        has_updated = self._steps.step(own_squares, apply, lambda: publish(self._ranks, used), self.zero_grad)
        if has_updated and self.lr_scheduler is not None:
            self.lr_scheduler.step()

    def _check_parameters(self) -> None:
        for shard, parameter in self._parameter_of.items():
            if shard_of(parameter) is not shard and shard.shape.numel():
                raise ArgumentError(f"{shard.name!r} was cast, moved or replaced after initialize. Do that before it.")
        if thawed := [shard.name for shard in self._frozen if self._parameter_of[shard].grad is not None]:
            warnings.warn(
                f"{engine.list_names(thawed)}: frozen at initialize, and so never trained. Freeze only after it.",
                stacklevel=3,
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards what has been accumulated. `step` does this by itself."""
        for shard in self._trained.values():
            shard.state.discard_gradient()
            self._parameter_of[shard].grad = None

    def save_checkpoint(
        self, save_dir: PathLike, tag: Any = None, client_state: Any = None, save_latest: bool = True
    ) -> bool:
        """Collective. It appears only when every rank has finished, and resumes on any number of ranks."""
        self._check_parameters()
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        snapshots.save(self, Path(save_dir), tag, client_state or {}, save_latest)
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
        """Collective. Returns the checkpoint's folder and `client_state`, or two Nones if there is no latest."""
        more, tag = not load_module_only, None if tag is None else str(tag)
        return snapshots.load(
            self, Path(load_dir), tag, more and load_optimizer_states, more and load_lr_scheduler_states
        )

    def save_16bit_model(self, save_dir: PathLike, save_filename: str = "pytorch_model.bin") -> bool:
        """Collective. One file of the whole weights, in the compute dtype: safetensors if it is named so."""
        folder = Path(save_dir)

        def write_file() -> None:
            aside, state = folder / f".{save_filename}.part", self.module.state_dict()
            folder.mkdir(parents=True, exist_ok=True)
            if save_filename.endswith(".safetensors"):
                tensors, ties = split_ties(state)
                write(aside, {name: Outgoing.of(tensor) for name, tensor in tensors.items()}, "1TB", None, ties=ties)
                (aside / "model.safetensors").replace(folder / save_filename)
                aside.rmdir()
                return
            with aside.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            aside.replace(folder / save_filename)

        on_the_first(self._ranks, write_file, "save_16bit_model")
        return True

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping."""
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
