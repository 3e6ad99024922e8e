"""Puts a model's weights into a new store, and handles in their places."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from headrace._native import (
    DTypeLike,
    PathLike,
    Size,
    dtype_argument,
    engine,
    engine_dtype,
    path_argument,
    quantizing_bar,
    size_argument,
    storage_argument,
)
from headrace.budget import Budget, open_on_host
from headrace.bulk_reads import read_all
from headrace.origins import Origin
from headrace.streaming.cells import Cell
from headrace.streaming.empty import registering_as
from headrace.streaming.handle import Handle
from headrace.streaming.pipeline import CPU, Pipeline, device_argument, open_pipeline
from headrace.streaming.placing import ModelStore, new_cell

COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclasses.dataclass
class Settings:
    """The arguments that `load` and `stream` share, checked."""

    budget: Size | Budget | None
    dtype: torch.dtype | None
    storage_dtype: engine.DType | None
    io: engine.IoMode
    offload_dir: Path | None
    device: torch.device
    host_budget: Size | Budget | None
    allow_missing: bool
    exact: bool
    takes_files_dtype: bool = False
    saves_as_the_library: bool = False  # The program knows nothing of headrace, and expects its library's own files.
    progress: Callable[[int, int], None] | None = None

    @staticmethod
    def of(
        budget: Size | Budget | None = None,
        host_budget: Size | Budget | None = None,
        dtype: DTypeLike | None = None,
        storage_dtype: DTypeLike | None = None,
        device: Any = None,
        io: str = "auto",
        offload_dir: PathLike | None = None,
        allow_missing: bool = False,
        exact: bool = False,
    ) -> "Settings":
        for size in (budget, host_budget):
            if size is not None and not isinstance(size, Budget):
                size_argument(size, 0)
        compute = None if dtype in (None, "auto") else dtype_argument(dtype)
        if compute is not None:
            engine.check_compute_dtype(engine_dtype(compute))
        folder = None if offload_dir is None else path_argument(offload_dir).absolute()
        storage, place = storage_argument(storage_dtype), device_argument(device)
        return Settings(
            budget,
            compute,
            storage,
            engine.parse_io_mode(str(io)),
            folder,
            place,
            host_budget,
            allow_missing,
            bool(exact),
            takes_files_dtype=dtype == "auto" or (dtype is None and place != CPU),
        )

    def follow_checkpoint(self, origins: Iterable[Origin], configured: object = None) -> None:
        """The dtype "auto", an accelerator's default, is the one that the configuration names, as in transformers.

        Without one it is the one that most values have. For fp8 and blocks it is bfloat16, and on a CPU float32.
        """
        if self.dtype is None and self.takes_files_dtype:
            names = (configured, f"torch.{configured}")
            self.dtype = next((each for each in COMPUTE_DTYPES if each in names or str(each) in names), None)
        if self.dtype is None and self.takes_files_dtype:
            for_narrow = torch.float32 if self.device == CPU else torch.bfloat16
            counts: collections.Counter[torch.dtype] = collections.Counter()
            for origin in (each.at_rest for each in origins):
                if origin.dtype.is_floating_point:
                    is_narrow = not origin.format.is_plain or origin.dtype not in COMPUTE_DTYPES
                    counts[for_narrow if is_narrow else origin.dtype] += origin.shape.numel()
            self.dtype = max(counts, key=counts.__getitem__, default=None)


@dataclasses.dataclass
class Slot:
    """One tensor of a model, under all its names, and what it is to hold."""

    names: list[str]
    is_parameter: bool
    origin: Origin
    dtype: torch.dtype
    keep_wide: bool = False


def owner_of(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    path, _, leaf = name.rpartition(".")
    return torch.nn.Module.get_submodule(model, path), leaf  # A ScriptModule's own method refuses.


def _layer_of(module: torch.nn.Module) -> engine.Layer:
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return engine.Layer.convolution
    return engine.Layer.embedding if isinstance(module, torch.nn.Embedding) else engine.Layer.other


def described(
    model: torch.nn.Module, names: list[str], shape: torch.Size, keep_wide: bool = False
) -> engine.ModelTensor:
    return engine.ModelTensor(names, shape, [_layer_of(owner_of(model, name)[0]) for name in names], keep_wide)


def _readable(origin: Origin, dtype: torch.dtype) -> Origin:
    """The engine converts only among floating types. PyTorch does the rest, once."""
    if origin.dtype == dtype or engine.can_cast(origin.format.dtype, engine_dtype(dtype)):
        return origin
    return Origin.computed(origin.shape, dtype, lambda: origin.read().to(dtype))


def _new_cells(
    store: engine.WeightStore,
    layouts: list[engine.WeightLayout],
    origins: list[Origin],
    pipeline: Pipeline | None,
    progress: Callable[[int, int], None] | None,
) -> list[Cell]:
    sizes = [engine.stored_bytes(layout.format, layout.shape) for layout in layouts]
    cells, total_bytes = [], sum(sizes)
    for layout, origin, done_bytes in zip(layouts, origins, itertools.accumulate(sizes), strict=True):
        cells.append(new_cell(store, layout, origin, pipeline))
        if progress and cells[-1].record is None:
            progress(done_bytes, total_bytes)
    return cells


def hook_carrier(old: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """A function that gives another tensor the gradient hooks that this one has now."""
    before = list((old._backward_hooks or {}).values())
    after = list((getattr(old, "_post_accumulate_grad_hooks", None) or {}).values())

    def carry_to(new: Any) -> None:
        new._backward_hooks = new._post_accumulate_grad_hooks = None
        for hook in before if new.requires_grad else ():
            new.register_hook(hook)
        for hook in after if new.requires_grad else ():
            new.register_post_accumulate_grad_hook(hook)

    # After `swap_tensors` even an empty table of hooks must go, since the tensor's new contents would never call it.
    had_hooks = old._backward_hooks is not None or getattr(old, "_post_accumulate_grad_hooks", None) is not None
    return carry_to if had_hooks else lambda new: None


def put(model: torch.nn.Module, names: list[str], tensor: torch.Tensor) -> None:
    """As it is, even inside `init_empty_weights`."""
    with registering_as(None):
        for name in names:
            # Recurrent layers keep a list of their weights, which only assignment updates.
            owner, leaf = owner_of(model, name)
            setattr(owner, leaf, tensor)
            # Once they are scripted, not even that does.
            if isinstance(owner, torch.jit.ScriptModule) and hasattr(owner, "_flat_weights_names"):
                owner._flat_weights = [getattr(owner, each) for each in owner._flat_weights_names]


def _open_stores(
    layouts: list[engine.WeightLayout], stored_bytes: int, settings: Settings
) -> tuple[engine.WeightStore, Pipeline | None]:
    size, pipeline = settings.budget, None
    if settings.device != CPU:
        pipeline = open_pipeline(settings.device, size, stored_bytes)
        engine.check_budget(layouts, pipeline.budget_bytes)
        # Below a device, no weight is needed whole.
        layouts = [
            engine.WeightLayout(x.name, x.shape, x.format, engine.WeightUse.product, x.compute_dtype) for x in layouts
        ]
        size = pipeline.default_host_budget if settings.host_budget is None else settings.host_budget
    budget = open_on_host(size, stored_bytes)
    engine.check_budget(layouts, budget if isinstance(budget, int) else budget.bytes)
    asked = settings.budget
    if not isinstance(asked, Budget | None):
        asked = pipeline.budget_bytes if pipeline else size_argument(asked, stored_bytes)
    store = ModelStore(budget, asked, settings.io, settings.offload_dir, settings.exact)
    if pipeline:
        store.pipelines[pipeline.device] = pipeline
    return store, pipeline


def layout_for(model: torch.nn.Module, slot: Slot, origin: Origin, settings: Settings) -> engine.WeightLayout:
    tensor = described(model, slot.names, origin.shape, slot.keep_wide)
    return engine.layout_of(tensor, origin.format, settings.storage_dtype, engine_dtype(slot.dtype))


def install(model: torch.nn.Module, slots: list[Slot], settings: Settings) -> None:
    """The model is changed only once nothing can fail any more."""
    parameters = [slot for slot in slots if slot.is_parameter]
    origins = [_readable(x.origin.at_rest, x.dtype) for x in parameters]
    layouts = [layout_for(model, slot, origin, settings) for slot, origin in zip(parameters, origins, strict=True)]
    stored_bytes = sum(engine.stored_bytes(layout.format, layout.shape) for layout in layouts)
    store, pipeline = _open_stores(layouts, stored_bytes, settings)
    buffers = [slot for slot in slots if not slot.is_parameter]
    tensors = list(zip(buffers, read_all([(slot.origin, slot.dtype) for slot in buffers]), strict=True))
    with quantizing_bar(engine.quantizes(settings.storage_dtype)) as bar:
        cells = _new_cells(store, layouts, origins, pipeline, settings.progress or bar)
    for slot, cell in zip(parameters, cells, strict=True):
        old = getattr(*owner_of(model, slot.names[0]))
        shown = Handle.of_cell(cell, slot.dtype)
        if slot.origin.viewed:
            shown = shown._viewed(slot.origin.shape, slot.origin.viewed.strides, 0)
        handle = torch.nn.Parameter(shown, old.requires_grad)
        handle.__dict__.update(old.__dict__ | handle.__dict__ | {"_is_hf_initialized": True})
        hook_carrier(old)(handle)
        tensors.append((slot, handle))
    if pipeline:
        pipeline.store.load_resident(torch.get_num_threads())
    store.load_resident(settings.progress)
    placed = {name: tensor for slot, tensor in tensors for name in slot.names}
    moved: dict[int, torch.Tensor] = {}
    for name, old_buffer in model.named_buffers(remove_duplicate=False):
        # A post-hook of load_state_dict may yet give values to one that has none.
        if (source := placed.get(name, old_buffer)).device != settings.device and not source.is_meta:
            placed[name] = moved.setdefault(id(source), source.to(settings.device))
    with torch.no_grad():
        for name, tensor in placed.items():
            put(model, [name], tensor)
