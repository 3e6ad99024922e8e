"""`initialize`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from headrace._native import PathLike, engine, torch_dtype
from headrace.errors import ArgumentError, describe
from headrace.loading.matching import is_persistent, tied_groups
from headrace.streaming.install import put
from headrace.training import process_group
from headrace.training.optimizers import WarmupSchedule, choose_optimizer, move_to_shards
from headrace.training.ranks import Ranks, the_ranks
from headrace.training.shards import Shard, replace, shard_parameter
from headrace.training.trainer import Engine

Config = Mapping[str, Any] | PathLike


def read_config(config: Config) -> engine.TrainingConfig:
    try:
        if isinstance(config, Mapping):
            text = json.dumps(dict(config))
        else:
            data = Path(config).expanduser().read_bytes()
            text = data.decode(json.detect_encoding(data))
    except (OSError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"The configuration cannot be read ({describe(error)}). Give a dictionary or a JSON file."
        ) from None
    return engine.parse_training_config(text, process_group.world_size())


class _ShardedLoader(torch.utils.data.DataLoader[Any]):
    """Each pass over it is shuffled anew, the same way on every rank."""

    _epochs = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.sampler.set_epoch(self._epochs)  # type: ignore[attr-defined]
        self._epochs += 1
        return super().__iter__()


def _loader(data: Any, collate_fn: Any, config: engine.TrainingConfig, ranks: Ranks) -> Any:
    sampler: Any = torch.utils.data.DistributedSampler(data, ranks.size, ranks.rank)
    return _ShardedLoader(
        data, config.micro_batch, sampler=sampler, collate_fn=collate_fn, drop_last=config.drops_last_batch
    )


def _copy_buffers(model: torch.nn.Module, dtype: torch.dtype, ranks: Ranks) -> None:
    """Every rank starts with rank 0's."""
    groups = list(tied_groups(model.named_buffers(remove_duplicate=False)))
    ranks.meet(f"copying buffers of {[list(tensor.shape) for _, tensor in groups]}")
    links = ranks.links
    for names, tensor in groups:
        # Computed ones, such as rotary frequencies, need their precision.
        is_cast = tensor.is_floating_point() and is_persistent(model, names[0])
        values = tensor.to(dtype if is_cast else tensor.dtype, copy=True, memory_format=torch.contiguous_format)
        flat = values.view(-1)
        links.exchange(*(([(rank, flat) for rank in links.others], []) if ranks.rank == 0 else ([], [(0, flat)])))
        put(model, names, values)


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
) -> tuple[Engine, Any, Any, Any]:
    """Shards a model among the ranks, and returns the engine, the optimizer, the data loader and the scheduler.

    Collective. It takes DeepSpeed's arguments and configuration, and starts torch.distributed if need be.
    """
    given = [each for each in (config, config_params, getattr(args, "deepspeed_config", None)) if each is not None]
    if len(given) != 1:
        raise ArgumentError(
            f"initialize was given {len(given)} configurations. Pass `config` or args.deepspeed_config."
        )
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"initialize needs a module, not a {type(model).__name__}. Pass it as model=.")
    if mpu is not None or mesh_param is not None:
        raise ArgumentError("headrace has no tensor or sequence parallelism. Leave `mpu` and `mesh_param` out.")
    settings = read_config(given[0])
    trainable = (p for p in model.parameters() if p.requires_grad) if model_parameters is None else model_parameters
    optimizer = choose_optimizer(settings, optimizer, trainable)
    if optimizer is None and (settings.schedule or lr_scheduler):
        raise ArgumentError("There is a scheduler and no optimizer. Add the configuration's 'optimizer', or pass one.")
    optimized = {id(p) for group in optimizer.param_groups for p in group["params"]} if optimizer else set()
    if optimized - set(map(id, model.parameters())):
        raise ArgumentError("The optimizer has parameters that are not the model's. Make them part of it.")

    ranks, dtype = the_ranks(distributed_port), torch_dtype(settings.dtype)
    ranks.gather_bucket = settings.gather_bucket
    ranks.meet(f"initialize with stage {settings.stage}, accumulating {settings.accumulation_steps}")
    _copy_buffers(model, dtype, ranks)
    by_old_id: dict[int, Shard] = {}
    parameters: dict[Shard, torch.Tensor] = {}
    for names, old in tied_groups(model.named_parameters(remove_duplicate=False)):
        floating = old.is_floating_point()
        stays_whole = settings.stage < 3 or old.numel() <= settings.persistence_threshold
        shard = shard_parameter(
            ranks,
            names[0],
            old,
            dtype if floating else old.dtype,
            settings.stage,
            stays_whole,
            floating and id(old) in optimized,
        )
        by_old_id[id(old)], parameters[shard] = shard, replace(model, names, old, shard.as_parameter(old.requires_grad))
    trained = move_to_shards(optimizer, lambda old: by_old_id[id(old)]) if optimizer else {}

    trainer = Engine(model, settings, ranks, parameters, optimizer, trained)
    if lr_scheduler is not None:
        trainer.lr_scheduler = lr_scheduler if hasattr(lr_scheduler, "step") else lr_scheduler(optimizer)
    elif settings.schedule is not None and optimizer is not None:
        trainer.lr_scheduler = WarmupSchedule(optimizer, settings.schedule)
    loader = None if training_data is None else _loader(training_data, collate_fn, settings, ranks)
    return trainer, optimizer, loader, trainer.lr_scheduler
