"""Building a model sharded, and having its parameters whole for a moment."""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from headrace._native import engine, engine_dtype, torch_dtype
from headrace.checkpoints.contents import tied_groups
from headrace.errors import ArgumentError
from headrace.streaming.empty import registering_as
from headrace.streaming.views import CellView
from headrace.training.assignments import adopt_assigned
from headrace.training.configuration import Config, read_config, read_config_for_building
from headrace.training.process_group import world_size
from headrace.training.ranks import the_ranks
from headrace.training.shards import AVAILABLE, HostShard, Shard, become, fill, replace, shard_of
from headrace.training.state_access import settled_shard_of


class ZeroParamStatus(enum.IntEnum):
    """A parameter's `ds_status`. Here it is always the first, since any operation gathers what it needs."""

    AVAILABLE = AVAILABLE
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def _check_sharded_among_all(groups: list[Any], mpu: Any) -> None:
    sizes = [torch.distributed.get_world_size(group) for group in groups if group is not None]
    sizes += [] if mpu is None else [mpu.get_data_parallel_world_size()]
    if any(size != world_size() for size in sizes):
        raise ArgumentError("headrace shards among all the ranks, not some. Leave data_parallel_group and mpu out.")


class Init(contextlib.ContextDecorator):
    """Collective. Parameters that this thread makes inside are sharded at once, and so are those of `module`."""

    def __init__(
        self,
        module: torch.nn.Module | None = None,
        remote_device: str | None = None,
        config_dict_or_path: Config | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        *,
        config: Config | None = None,
        data_parallel_group: Any = None,
        sequence_data_parallel_group: Any = None,
        mpu: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        mem_efficient_linear: bool = True,
        pin_memory: bool = False,
        zero_param_parallel_group: Any = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
    ) -> None:
        """`config` is the older name of `config_dict_or_path`. The last five tune DeepSpeed, and have no effect."""
        if enabled:
            _check_sharded_among_all([data_parallel_group, sequence_data_parallel_group], mpu)
        if enabled and (zero_quantized_weights or zero_quantized_nontrainable_weights):
            raise ArgumentError("headrace does not quantize sharded weights. Leave the zero_quantized arguments out.")
        if remote_device not in (None, "cpu", "none", "nvme"):
            raise ArgumentError(f"remote_device={remote_device!r} is not supported. Use 'cpu' or 'nvme'.")
        source = config_dict_or_path if config is None else config
        settings = None if source is None else read_config_for_building(source)
        if dtype is None and settings is not None:
            dtype = torch_dtype(settings.dtype)
        if remote_device == "nvme" and (settings is None or settings.parameters_place != engine.Place.disk):
            settings = read_config({"zero_optimization": {"offload_param": {"device": "nvme"}}})
        self._offload = None
        if enabled and settings is not None and settings.parameters_place == engine.Place.disk:
            settings.budget = ""  # An initialiser needs each parameter whole.
            self._offload = engine.open_offload(the_ranks(), settings, [])
        self._enabled, self._dtype, self._entered = enabled, dtype, contextlib.ExitStack()
        if enabled and module is not None:
            for names, old in tied_groups(module.named_parameters(remove_duplicate=False)):
                if (new := self._sharded(old)) is not None:
                    replace(module, names, old, new)

    def _sharded(self, old: torch.Tensor) -> torch.nn.Parameter | None:
        if shard_of(old) is not None or old.is_meta or old.numel() == 0:
            return None
        dtype = self._dtype if self._dtype and old.is_floating_point() else old.dtype
        layout = engine.ShardLayout(
            "a new parameter", old.shape, engine_dtype(dtype), 3, False, False, engine.WeightUse.product
        )
        return fill(HostShard(the_ranks(), layout, self._offload), old).as_parameter(old.requires_grad)

    def _in_place(self, old: torch.nn.Parameter) -> torch.nn.Parameter | None:
        """A constructor may go on to initialise the parameter through its own name for it."""
        new = self._sharded(old)
        return None if new is None or become(old, new) is old else new

    def __enter__(self) -> None:
        if self._enabled:
            self._entered.enter_context(registering_as(self._in_place))

    def __exit__(self, *_: object) -> None:
        self._entered.close()


_gathered: set[Shard] = set()


@contextlib.contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: Any = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Collective. Inside, each rank has the parameters whole. Only the edits of `modifier_rank` last."""
    tensors = [params] if isinstance(params, torch.Tensor) else list(params)
    shards = {shard: tensor for tensor in tensors if enabled and (shard := settled_shard_of(tensor)) is not None}
    # Below stage 3 parameters are ordinary tensors, and only a modifier's edits need sending.
    shards = {shard: tensor for shard, tensor in shards.items() if shard.layout.stage == 3 or modifier_rank is not None}
    if not shards:
        yield
        return
    ranks = the_ranks()
    if modifier_rank is not None and not 0 <= modifier_rank < ranks.size:
        raise ArgumentError(f"There is no rank {modifier_rank} among {ranks.size}. Correct modifier_rank.")
    if again := _gathered & shards.keys():
        raise ArgumentError(f"{again.pop().name!r} is gathered already. Leave it out of the inner GatheredParameters.")
    ranks.meet(f"GatheredParameters of {[(shard.name, shard.unit) for shard in shards]}")
    before = {
        shard: (t._values() if isinstance(t, CellView) else t.detach().clone()).view(-1) for shard, t in shards.items()
    }
    ranks.meet("GatheredParameters")
    for shard in shards:
        shard.private = before[shard] if shard.whole is None else None
    _gathered.update(shards)
    edited = {}
    try:
        yield
    finally:
        _gathered.difference_update(shards)
        adopt_assigned({shard: tensor for shard, tensor in shards.items() if shard.whole is not None})
        for shard in shards:
            edited[shard], shard.private = before[shard] if shard.whole is None else shard.whole.clone(), None
            if shard.whole is not None:
                shard.whole.copy_(before[shard])
    for shard, values in edited.items() if modifier_rank is not None else ():
        shard.assign(values, modifier_rank or 0)
