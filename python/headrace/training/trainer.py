"""The engine that `initialize` returns: DeepSpeed's interface to sharded parameters and their optimizer."""

import os
import sys
from typing import Any, NoReturn

import torch

from headrace._native import PathLike, engine, keep_from_dynamo, path_argument, torch_dtype
from headrace.errors import ArgumentError
from headrace.regions.compiling import Compiler
from headrace.training import resuming, signals, snapshots
from headrace.training.bookmarks import Bookmarks
from headrace.training.configuration import Config, as_dictionary
from headrace.training.exports import consolidated, consolidated_models, export, write_one_file
from headrace.training.loader import ShardedLoader
from headrace.training.run_state import RunState
from headrace.training.sharded_optimizer import ShardedOptimizer
from headrace.training.sharded_parameters import ShardedParameters
from headrace.training.shards import Shard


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


class _NoHooks(torch.nn.Module):
    """TRL takes DeepSpeed's hooks off a model while it generates, and puts them back. Handles need none."""

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks, self.backward_hooks = list[Any](), list[Any]()

    @property
    def module(self) -> "_NoHooks":
        return self

    def ds_external_parameters(self) -> list[Any]:
        return []

    def _register_deepspeed_module(self, module: torch.nn.Module) -> None:
        return None


def _counter(name: str) -> Any:
    return property(lambda self: getattr(self._steps, name), lambda self, value: setattr(self._steps, name, value))


class Engine(torch.nn.Module):
    """Wraps a model whose parameters are sharded. Attributes that it lacks are the model's."""

    micro_steps, global_steps = _counter("micro_steps"), _counter("global_steps")
    global_samples, skipped_steps = _counter("global_samples"), _counter("skipped_steps")

    def __init__(
        self,
        module: torch.nn.Module,
        given: Config,
        config: engine.TrainingConfig,
        parameters: ShardedParameters,
        optimizer: torch.optim.Optimizer | None,
        slices: dict[torch.Tensor, Shard],
        device: torch.device,
        loader: ShardedLoader | None,
    ) -> None:
        """`given` is the configuration as it was written, and `slices` has the shards of the optimizer's parameters."""
        super().__init__()
        ranks = self._ranks = parameters.ranks
        self.module, self.optimizer, self.device = module, optimizer, device
        self.global_rank, self.world_size = ranks.rank, ranks.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self._config, self._sharded, self._offload = config, parameters, parameters.offload
        self._steps, self._bookmarks = engine.Steps(ranks, config, self._offload), Bookmarks(module, device, loader)
        parts = (slices, parameters, self._steps, config.accumulation_steps, self._bookmarks)
        self.sharded_optimizer = None if optimizer is None else ShardedOptimizer(optimizer, *parts)
        self.lr_scheduler: Any = None
        for shard in parameters.shown:
            shard.steps = self._steps
        self._deepcompile_z3_eager_fallback = _GatherCounts(ranks)
        self._hook = module.register_forward_hook(_EndOfForward(ranks)) if parameters.gathers_in_rounds else None
        # DeepSpeed's is its configuration. Programs that import headrace by its own name have always got the model's.
        if getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None) is Engine or not hasattr(module, "config"):
            self.config = as_dictionary(given)
        if optimizer is not None:
            vars(optimizer).update(overflow=False, parameter_offload=_NoHooks())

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
        if not self._sharded.gathers_in_rounds:
            self._ranks.release()
        return output

    def compile(
        self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, schedule: Any = None
    ) -> None:
        """Compiles in place: the repeated blocks if they have several layers, and otherwise the whole module."""
        if schedule is not None:
            raise ArgumentError("headrace has no compiler passes to schedule. Leave `schedule` out.")
        Compiler(self.module, {"backend": backend, **(compile_kwargs or {})}).blocks_or_whole(self.module)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Each gradient leaves for its owners as soon as it is made. Returns the loss over the accumulation steps."""
        if self.sharded_optimizer is None:
            raise ArgumentError(
                "This engine has no optimizer. Name one in the configuration, or pass it to initialize."
            )
        loss = loss / self._config.accumulation_steps if scale_wrt_gas else loss
        self.sharded_optimizer.backward(loss, retain_graph)
        return loss

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._steps.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on the program says which steps update, and the engine no longer counts micro-batches for that."""
        self._steps.chosen_boundary = bool(is_boundary)

    def step(self) -> None:
        """Call it after every micro-batch. On a boundary it clips, updates, zeroes and schedules."""
        consolidated_models.discard(self.module)
        if self.sharded_optimizer is None:
            self.micro_steps += 1
            return
        skipped = self.skipped_steps
        self.sharded_optimizer.end_micro_batch(self.lr_scheduler)
        vars(self.optimizer)["overflow"] = self.skipped_steps != skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards what has been accumulated. `step` does this by itself."""
        if self.sharded_optimizer is not None:
            self.sharded_optimizer.zero_grad()

    def destroy(self) -> None:
        """Takes the engine's hook off the model, which stays sharded and may be given to `initialize` again."""
        self.zero_grad()
        if self._hook is not None:
            self._hook.remove()

    def _run_state(self, without_frozen: bool = False) -> RunState:
        shown = self._sharded.shown
        return RunState(
            module=self.module,
            optimizer=self.optimizer,
            scheduler=self.lr_scheduler,
            ranks=self._ranks,
            steps=self._steps,
            accumulation_steps=self._config.accumulation_steps,
            parameters={shard: shown[shard] for shard in self._sharded.trained} if without_frozen else shown,
            trained=self.sharded_optimizer.slices if self.sharded_optimizer else {},
            offload=self._offload,
            bookmarks=self._bookmarks,
            discard_gradients=self.zero_grad,
        )

    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: Any = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. The checkpoint appears only when every rank has finished, and resumes on any number of ranks."""
        is_urgent = signals.is_interruption()
        is_interrupted = is_urgent or self._bookmarks.has_failed
        with signals.undisturbed(except_ctrl_c=self.world_size == 1):
            tag = snapshots.tag_argument(f"global_step{self.global_steps}" if tag is None else tag)
            # After an interruption the gradients may be those of half a pass, which the resumed run will make again.
            if self.sharded_optimizer and not is_interrupted and not self._steps.has_partial_gradients:
                with signals.deferred():
                    self.sharded_optimizer.collect_plain_gradients()
            signals.meet(self._ranks, f"save_checkpoint with the tag {tag}", is_urgent)
            self._ranks.together(self._sharded.take_assignments)
            run = self._run_state(exclude_frozen_parameters)
            snapshots.save(run, path_argument(save_dir), tag, client_state or {}, save_latest, is_interrupted)
        return True

    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: Any = None,
        *,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        load_module_strict: bool = True,
    ) -> tuple[str | None, Any]:
        """Collective. Returns the checkpoint's folder and `client_state`, or two Nones if there is no latest.

        If it refuses the checkpoint on any rank, nothing has changed. Without `load_module_strict`, the checkpoint may
        lack parameters that are not trained.
        """
        more, tag = not load_module_only, None if tag is None else snapshots.tag_argument(tag)
        with_optimizer, with_scheduler = more and load_optimizer_states, more and load_lr_scheduler_states
        with signals.undisturbed(except_ctrl_c=self.world_size == 1):
            signals.meet(self._ranks, "load_checkpoint")
            return resuming.load(self._run_state(), load_dir, tag, with_optimizer, with_scheduler, load_module_strict)

    def save_16bit_model(self, save_dir: PathLike, save_filename: str = "pytorch_model.bin") -> bool:
        """Collective. One file of the whole weights, in the compute dtype: safetensors if it is named so."""

        def write_file() -> None:
            write_one_file(self.module.state_dict(), path_argument(save_dir), save_filename)

        export(self.module, self._ranks, write_file, "save_16bit_model")
        return True

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Whatever the configuration says, since here the whole weights need not fit in memory."""
        return True

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Collective. Rank 0 gets a copy of the whole weights, and the others None. transformers saves with it."""
        return consolidated(self.module, self._ranks, exclude_frozen_parameters)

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
