"""`initialize`."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from headrace._native import PathLike, Size, buffer, engine, engine_dtype, torch_dtype
from headrace.budget import Budget
from headrace.checkpoints.contents import is_persistent, tied_groups
from headrace.errors import ArgumentError
from headrace.streaming.cells import Cell
from headrace.streaming.install import described, put
from headrace.streaming.pipeline import CPU, Pipeline, device_argument, open_pipeline
from headrace.streaming.views import CellView
from headrace.training.configuration import Config, find_config, read_config
from headrace.training.device_shards import DeviceShard
from headrace.training.loader import ShardedLoader
from headrace.training.optimizers import check_for_disk, choose_optimizer, move_to_shards
from headrace.training.own_optimizers import stop_keeping
from headrace.training.process_group import local_rank
from headrace.training.ranks import the_ranks
from headrace.training.schedules import check_scheduler, make_scheduler
from headrace.training.sharded_parameters import ShardedParameters
from headrace.training.shards import HostShard, Shard, fill, replace
from headrace.training.staging import open_staging
from headrace.training.state_access import register
from headrace.training.trainer import Engine


def _copy_buffers(model: torch.nn.Module, dtype: torch.dtype, device: torch.device, ranks: engine.Ranks) -> None:
    """Gives every rank the buffers that rank 0 has."""
    groups = list(tied_groups(model.named_buffers(remove_duplicate=False)))
    ranks.meet(f"copying buffers of {[list(tensor.shape) for _, tensor in groups]}")
    for names, tensor in groups:
        # Computed ones, such as rotary frequencies, need their precision.
        is_cast = tensor.is_floating_point() and is_persistent(model, names[0])
        values = tensor.cpu().to(dtype if is_cast else tensor.dtype, copy=True, memory_format=torch.contiguous_format)
        if values.numel():
            ranks.broadcast(buffer(values), 0)
        put(model, names, values.to(device))


def _streamed_cells(model: torch.nn.Module) -> list[Cell]:
    return [p._cell for p in model.parameters() if isinstance(p, CellView) and p._cell.source is None]


def _inherit_budget(settings: engine.ScriptConfig, model: torch.nn.Module) -> engine.Budget | None:
    """With no budget of its own, training keeps to that of a streamed model. Returns it if that one is shared."""
    stores = [cell.store for cell in _streamed_cells(model)]
    if settings.budget or not stores:
        return None
    settings.budget = str(engine.total_stats(stores).budget_bytes)
    budgets = {store.shared_budget for store in stores}
    return budgets.pop() if len(budgets) == 1 else None


def _pipeline_for(
    model: torch.nn.Module,
    device: torch.device,
    budget: Size | Budget | None,
    settings: engine.ScriptConfig,
    layouts: list[engine.ShardLayout],
) -> Pipeline:
    streamed = {cell.pipeline for cell in _streamed_cells(model) if cell.pipeline}
    if budget is None and len(streamed) == 1 and (only := next(iter(streamed))).device == device:
        return only
    inherited = sum(pipeline.budget_bytes for pipeline in streamed) or None
    sizes = [engine.stored_bytes(engine.StorageFormat(layout.dtype), layout.shape) for layout in layouts]
    if budget is not None or inherited is not None:
        return open_pipeline(device, inherited if budget is None else budget, sum(sizes))
    # The usual budget is most of what is free, which training needs for its activations.
    usual, live_bytes = open_pipeline(device, None), engine.live_parameter_bytes(settings, max(sizes, default=0))
    return usual if usual.budget_bytes <= live_bytes else open_pipeline(device, live_bytes)


def _layout(
    model: torch.nn.Module,
    names: list[str],
    old: torch.Tensor,
    config: engine.TrainingConfig,
    is_optimized: bool,
    streams: bool,
) -> engine.ShardLayout:
    if old.is_meta:
        raise ArgumentError(
            f"{names[0]!r} is on the meta device. Load it with headrace.stream, or build under zero.Init."
        )
    floating, use = old.is_floating_point(), engine.use_of(described(model, names, old.shape))
    dtype, whole = (
        config.dtype if floating else engine_dtype(old.dtype),
        engine.stays_whole(config, old.shape) and not streams,
    )
    return engine.ShardLayout(names[0], old.shape, dtype, config.stage, whole, floating and is_optimized, use)


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Config | None = None,
    mesh_param: Any = None,
    config_params: Config | None = None,
    *,
    budget: Size | Budget | None = None,
    host_budget: Size | Budget | None = None,
    device: Any = None,
    offload_dir: PathLike | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Shards a model among the ranks, and returns the engine, the optimizer, the data loader and the scheduler.

    Collective. It takes DeepSpeed's arguments and configuration, and starts torch.distributed if need be. With a
    `budget`, parameters, gradients and Adam's state rest in `offload_dir`, and each rank holds no more of them. On an
    accelerator they rest on the host then, and it is `host_budget` that sends them on to the disk.
    """
    given = find_config(args, config, config_params)
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"initialize needs a module, not a {type(model).__name__}. Pass it as model=.")
    if mpu is not None or mesh_param is not None:
        raise ArgumentError("headrace has no tensor or sequence parallelism. Leave `mpu` and `mesh_param` out.")
    device = device_argument(device, local_rank())
    on_cpu = device == CPU
    on_host = budget if on_cpu else host_budget
    limits_device = not on_cpu and budget is not None
    settings = read_config(
        given,
        on_host.bytes if isinstance(on_host, Budget) else on_host,
        offload_dir,
        limits_device,
        args,
        optimizer,
        lr_scheduler,
        training_data,
    )
    shared = on_host._on_host if isinstance(on_host, Budget) else _inherit_budget(settings, model)
    streams = not on_cpu and settings.stage == 3 and settings.parameters_place != engine.Place.device
    trainable = (p for p in model.parameters() if p.requires_grad) if model_parameters is None else model_parameters
    optimizer = choose_optimizer(settings, optimizer, trainable)
    check_scheduler(settings, lr_scheduler, optimizer)
    optimized = {id(p) for group in optimizer.param_groups for p in group["params"]} if optimizer else set()
    if optimized - set(map(id, model.parameters())):
        raise ArgumentError("The optimizer has parameters that are not the model's. Make them part of it.")
    if optimizer and settings.optimizer_place == engine.Place.disk:
        check_for_disk(optimizer)
    groups = list(tied_groups(model.named_parameters(remove_duplicate=False)))
    layouts = [_layout(model, names, old, settings, id(old) in optimized, streams) for names, old in groups]
    pipeline = _pipeline_for(model, device, budget, settings, layouts) if streams else None
    if not on_cpu:
        torch.accelerator.set_device_index(device)
    steps_on_host = not on_cpu and (streams or settings.optimizer_place != engine.Place.device)
    gradient_bytes = sum(4 * math.prod(layout.shape) for layout in layouts if layout.is_trained)
    staging = open_staging(device, steps_on_host and settings.pins_memory, gradient_bytes)

    ranks = the_ranks(distributed_port)
    offload = engine.begin_training(ranks, settings, layouts, shared)
    if not (on_cpu or streams):
        ranks.gather_bucket, ranks.reduce_bucket = settings.device_gather_bucket, settings.device_reduce_bucket
    _copy_buffers(model, torch_dtype(settings.buffer_dtype), device, ranks)
    by_old_id: dict[int, Shard] = {}
    parameters: dict[Shard, torch.Tensor] = {}
    for (names, old), layout in zip(groups, layouts, strict=True):
        if on_cpu or streams:
            shard: Shard = HostShard(ranks, layout, offload, pipeline, staging)
        else:
            shard = DeviceShard(ranks, layout, offload, device, staging if steps_on_host else None)
        stop_keeping(old)
        by_old_id[id(old)] = fill(shard, old)
        parameters[shard] = replace(model, names, old, shard.as_parameter(old.requires_grad))
    trained = move_to_shards(optimizer, lambda old: by_old_id[id(old)]) if optimizer else {}

    loader = None if training_data is None else ShardedLoader(training_data, collate_fn, settings, ranks)
    sharded = ShardedParameters(ranks, parameters, offload, staging)
    trainer = Engine(model, given, settings, sharded, optimizer, trained, device, loader)
    trainer.lr_scheduler = make_scheduler(settings, lr_scheduler, optimizer)
    register(trainer)
    return trainer, optimizer, loader, trainer.lr_scheduler
