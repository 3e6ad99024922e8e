"""Loading a training checkpoint, wholly or not at all. Every rank has checked all of it before any weight changes."""

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from headrace._native import PathLike, engine, engine_dtype, path_argument
from headrace.checkpoints.contents import with_extra_state
from headrace.errors import CheckpointError, HeadraceError, describe
from headrace.origins import Origin
from headrace.training import signals
from headrace.training.assignments import adopt_assigned, moved_parameters
from headrace.training.bookmarks import Bookmark, persistent_buffers
from headrace.training.optimizers import check_state, restore_state
from headrace.training.run_state import RunState
from headrace.training.schedules import WarmupSchedule
from headrace.training.shards import Shard, publish
from headrace.training.snapshots import group_settings, unpickled


class _Load:
    def __init__(self, run: RunState, saved: engine.Snapshot, with_optimizer: bool, with_scheduler: bool) -> None:
        self._run, self._saved, self._label = run, saved, engine.printable(str(saved.folder))
        self._with_optimizer, self._with_scheduler = with_optimizer, with_scheduler
        self._optimizer = run.optimizer if with_optimizer else None
        self._factor = run.steps.factor_for_gradients(saved.manifest) if self._optimizer else None
        # A checkpoint from C++ has tensors only.
        self.objects: dict[str, Any] = {"groups": [], "scheduler": None, "extra_state": {}, "client_state": {}}
        # The optimizer's entries for each parameter: a scalar's value, or the key of a sliced tensor.
        self._states: dict[str, dict[str, Any]] = {shard.name: {} for shard in run.parameters}
        self._marks: dict[str, Bookmark] = {}

    @contextlib.contextmanager
    def _as_checkpoint_error(self, part: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except HeadraceError:
            raise
        except Exception as error:
            raise CheckpointError(f"{part} in {self._label} cannot be used ({describe(error)}). {remedy}.") from error

    def _slice(self, key: str, shard: Shard) -> engine.Weight:
        """This rank's slice of a saved tensor. It holds memory once it has been read, and so is never kept."""
        return self._saved.slice(key, shard.shape, shard.first, shard.end)

    def _gradient_key(self, shard: Shard) -> str | None:
        key = engine.gradient_key(shard.name)
        return key if self._factor is not None and shard.layout.is_trained and self._saved.own.find(key) else None

    def _buffers(self) -> list[tuple[str, torch.Tensor, Origin]]:
        return [
            (name, tensor, Origin.of_file(self._saved.tensor(engine.buffer_key(name), tensor.shape)))
            for name, tensor in persistent_buffers(self._run.module).items()
        ]

    def _read_objects(self) -> None:
        if info := self._saved.own.find(engine.OBJECTS_KEY):
            self.objects.update(unpickled(Origin.of_file(info).read()))
        rank, generators = self.objects.get("random", (None, {}))
        self._marks = {name: Bookmark(**mark) for name, mark in self.objects.get("bookmarks", {}).items()}
        self._marks["now"] = Bookmark(generators, self.objects.get("loader"))
        for mark in self._marks.values():
            # Dropout goes on as it would have. A rank that is new keeps its own numbers.
            mark.random = mark.random if self._optimizer and rank == self._run.ranks.rank else {}
            mark.loader = mark.loader if self._with_optimizer or self._with_scheduler else None

    def check(self) -> None:
        """Reads everything once, and changes nothing."""
        moved_parameters(self._run.parameters)
        with self._as_checkpoint_error(f"The entry {engine.OBJECTS_KEY!r}", "Use another checkpoint"):
            self._read_objects()
        with self._as_checkpoint_error("The optimizer's state", "Pass load_optimizer_states=False"):
            for info in self._saved.own.tensors if self._optimizer else ():
                if entry := engine.parse_optimizer_key(info.name):
                    value = info.name if entry.is_sliced else Origin.of_file(info).read()
                    self._states[entry.parameter][entry.name] = value
        for shard in self._run.parameters:
            keys = [engine.weight_key(shard.name), self._gradient_key(shard)]
            keys += self._states[shard.name].values() if shard.layout.is_trained else ()
            for key in keys:
                if isinstance(key, str):
                    engine.check_readable(key, self._slice(key, shard), engine_dtype(shard.state.master.dtype))
        for name, _, origin in self._buffers():
            engine.check_readable(name, origin.open(), origin.format.dtype)

    def set_objects(self, undo: contextlib.ExitStack) -> None:
        """Restores what the user's own code loads, which cannot be checked first. `undo` takes the changes back."""
        run, optimizer = self._run, self._optimizer
        groups = run.optimizer.param_groups if run.optimizer else []
        for group, before in zip(groups, group_settings(run.optimizer), strict=True):
            undo.callback(_reset, group, copy.deepcopy(before) | {"params": group["params"]})
        with self._as_checkpoint_error("The optimizer's state", "Pass load_optimizer_states=False"):
            for group, values in zip(groups, self.objects["groups"] if optimizer else (), strict=False):
                group.update(values)
            if optimizer is not None:
                for group in groups:
                    for shard in (run.trained[master] for master in group["params"]):
                        check_state(optimizer, group, shard.name, self._states[shard.name])
        scheduler = run.scheduler
        if scheduler and self._with_scheduler and self.objects["scheduler"] is not None:
            undo.callback(_reset, getattr(scheduler, "__dict__", {}), dict(getattr(scheduler, "__dict__", {})))
            undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
            with self._as_checkpoint_error("The scheduler's state", "Pass load_lr_scheduler_states=False"):
                scheduler.load_state_dict(self.objects["scheduler"])
        with self._as_checkpoint_error("The state of the random generators", "Pass load_optimizer_states=False"):
            undo.callback(run.bookmarks.set_generators, run.bookmarks.here().random)
            for mark in self._marks.values():
                run.bookmarks.set_generators(mark.random)
        for key, module in self._with_saved_extra_state():
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            with self._as_checkpoint_error(repr(key), "Use the model that it was saved from"):
                module.set_extra_state(copy.deepcopy(self.objects["extra_state"][key]))

    def _with_saved_extra_state(self) -> list[tuple[str, torch.nn.Module]]:
        modules = with_extra_state(self._run.module)
        return [(key, module) for key, module in modules.items() if key in self.objects["extra_state"]]

    def _set_tensors(self) -> None:
        run = self._run
        if run.offload and self._with_optimizer:
            run.offload.clear_failure()
        adopt_assigned(run.parameters)
        for _, tensor, origin in self._buffers():
            tensor.detach().copy_(origin.read())
        for shard in run.parameters:
            shard.state.set(self._slice(engine.weight_key(shard.name), shard))
            if (key := self._gradient_key(shard)) and self._factor is not None:
                shard.state.set_gradient(self._slice(key, shard), self._factor)
            if self._optimizer and shard.layout.is_trained:
                saved = self._states[shard.name].items()
                state = {k: self._slice(v, shard) if isinstance(v, str) else v for k, v in saved}
                restore_state(self._optimizer, shard, state)

    def finish(self) -> None:
        """Collective. Only a failing disk can stop this, and then the engine refuses to step or to save."""
        run, steps, manifest = self._run, self._run.steps, self._saved.manifest
        steps.begin_load()
        run.discard_gradients()
        run.ranks.together(self._set_tensors)
        publish(run.ranks, list(run.parameters))
        if self._optimizer:
            steps.restore_loss_scale(manifest)
        if self._with_optimizer or self._with_scheduler:
            steps.restore_counters(manifest)
        is_from_cpp = self._saved.own.find(engine.OBJECTS_KEY) is None
        if isinstance(run.scheduler, WarmupSchedule) and self._with_scheduler and is_from_cpp:
            run.scheduler.step(steps.iteration)
        # The extra state is set again, since a module may then derive something from its new weights.
        for key, module in self._with_saved_extra_state():
            module.set_extra_state(self.objects["extra_state"][key])
        steps.end_load(manifest, self._factor is not None)
        run.bookmarks.resume(self._marks, self._factor is not None, steps.expects_repeats)
        if self._optimizer and manifest.has_gradients and self._factor is None:
            warnings.warn(
                f"{self._label} was saved while accumulating {manifest.accumulation_steps} steps, and this run has "
                f"{run.accumulation_steps}. It goes on from the last update.",
                stacklevel=4,
            )


def _reset(target: dict[str, Any], contents: dict[str, Any]) -> None:
    target.clear()
    target.update(contents)


def _folder_with(root: PathLike, tag: str | None) -> Path:
    """The first release saved into a folder that was really named "~", and its checkpoints are still found there."""
    folders = path_argument(root), Path(root)
    return next((each for each in folders if os.path.exists(each / (tag or "latest"))), folders[0])


def load(
    run: RunState, root: PathLike, tag: str | None, with_optimizer: bool, with_scheduler: bool, is_strict: bool
) -> tuple[str | None, Any]:
    """Collective. The ranks must have met. Returns the checkpoint's folder and the client's state."""
    ranks = run.ranks
    saved = engine.Snapshot.open_any(ranks, _folder_with(root, tag), tag)
    if saved is None:
        return None, None
    if not is_strict:
        names = saved.manifest.shapes
        kept = {shard: x for shard, x in run.parameters.items() if shard.layout.is_trained or shard.name in names}
        run = dataclasses.replace(run, parameters=kept)
    ranks.together(lambda: saved.check_shapes(run.shapes()))
    loading = _Load(run, saved, with_optimizer, with_scheduler)
    ranks.together(loading.check)
    with signals.deferred():
        with contextlib.ExitStack() as undo:
            ranks.together(lambda: loading.set_objects(undo))
            undo.pop_all()
        loading.finish()
    return str(saved.folder), loading.objects["client_state"]
