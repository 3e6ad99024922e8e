"""What a model's own code does in `load_state_dict`: pre-hooks, overridden methods and post-hooks."""

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from headrace.checkpoints.stored import Stored
from headrace.errors import CheckpointError, HeadraceError, describe
from headrace.loading.pending import Contents, Pending, Reads
from headrace.origins import Origin
from headrace.streaming.empty import registering_as
from headrace.streaming.views import origin_of

Module = torch.nn.Module

_CONTAINERS = (dict, collections.OrderedDict, list, set)
# PyTorch's norm layers override it only to excuse tensors that old checkpoints lack, as the matching of names does.
_CHANGING_NOTHING = (
    Module._load_from_state_dict,
    torch.nn.BatchNorm1d._load_from_state_dict,
    torch.nn.InstanceNorm1d._load_from_state_dict,
)


def _function_of(method: Any) -> Any:
    return getattr(method, "__func__", method)


def has_pre_hooks(model: Module) -> bool:
    """Whether any code sees the state dict before the tensors do: a hook, or an overridden loading method."""
    return _function_of(model.load_state_dict) is not Module.load_state_dict or any(
        module._load_state_dict_pre_hooks or _function_of(module._load_from_state_dict) not in _CHANGING_NOTHING
        for module in model.modules()
    )


def has_post_hooks(model: Module) -> bool:
    return any(module._load_state_dict_post_hooks for module in model.modules())


def run_post_hooks(module: Module, missing: list[str], extra: list[str]) -> None:
    """Children come first, as in PyTorch. Hooks may take names out of the lists."""
    for child in list(module._modules.values()):
        if child is not None:
            run_post_hooks(child, missing, extra)
    for hook in list(module._load_state_dict_post_hooks.values()):
        hook(module, _IncompatibleKeys(missing, extra))


@contextlib.contextmanager
def restored_after_an_error(model: Module) -> Iterator[None]:
    """Puts back each module's attributes, and what its own dictionaries, lists and sets held."""
    tables = [vars(module) for module in model.modules()]
    inner = [value for table in tables for value in table.values() if type(value) in _CONTAINERS]
    saved = [(container, container.copy()) for container in (*tables, *inner)]
    try:
        yield
    except BaseException:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        raise


@dataclasses.dataclass
class Outcome:
    """What the pre-hooks made of a checkpoint."""

    tensors: dict[str, Origin]  # The keys are the model's names.
    missing: list[str] | None  # None if PyTorch's own method never ran.
    extra: list[str]
    used: set[Origin]  # The stored tensors that a hook read or kept.


def _tables_of(model: Module) -> Iterator[tuple[Module, Any]]:
    return ((module, table) for module in model.modules() for table in (module._parameters, module._buffers))


class _StandIns:
    """Pending tensors in the places of a model's own, which hooks thus cannot change."""

    def __init__(self, model: Module, reads: Reads, keeps_ties: bool) -> None:
        self._model, self._reads = model, reads
        self._originals: dict[int, tuple[Pending, torch.Tensor, Origin | None]] = {}
        made: dict[int, Pending] = {}
        for _, table in _tables_of(model):
            for name, tensor in list(table.items()):
                if tensor is None or torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                    continue
                if not keeps_ties or id(tensor) not in made:
                    made[id(tensor)] = self._stand_in_for(tensor)
                table[name] = made[id(tensor)]

    def _stand_in_for(self, tensor: torch.Tensor) -> Pending:
        origin = None if tensor.is_meta else origin_of(tensor)
        stand_in = Pending.of(Contents(self._reads, origin, tensor.shape, tensor.dtype), tensor.requires_grad)
        stand_in.__dict__.update(_is_param=isinstance(tensor, torch.nn.Parameter))
        self._originals[id(stand_in)] = stand_in, tensor, origin
        return stand_in

    def _settled(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Origin | None]:
        """What the model is to hold for now, and the values that it was given, if any."""
        if not isinstance(tensor, Pending):
            return tensor, None if tensor.is_meta or tensor.layout != torch.strided else origin_of(tensor)
        _, original, own = self._originals.get(id(tensor), (None, None, None))
        origin, blank = tensor.contents.current(), tensor.contents.blank
        if original is None or (original.shape, original.dtype) != (blank.shape, blank.dtype):
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            trains = tensor.requires_grad and blank.is_floating_point()
            original = torch.nn.Parameter(blank, trains) if is_parameter else blank
        # A tensor without values reads as NaN, and so does whatever is computed from it.
        if origin is not None and own is None and origin.record is None and _has_nan(origin):
            origin = None
        return original, None if origin is own else origin

    def remove(self) -> dict[str, Origin]:
        """Returns the values that were given to the model's tensors, by name."""
        model = self._model
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        settled = {id(tensor): self._settled(tensor) for _, tensor in named if not torch.nn.parameter.is_lazy(tensor)}
        for module, table in _tables_of(model):
            for name, tensor in list(table.items()):
                if id(tensor) not in settled:
                    continue
                table[name], origin = settled[id(tensor)]
                if origin is not None and name in module._non_persistent_buffers_set:
                    table[name] = origin.read().to(table[name].dtype).view(table[name].shape)
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, Pending):
                    vars(module)[name] = value.contents.read()
        given = ((name, settled[id(tensor)][1]) for name, tensor in named if id(tensor) in settled)
        return {name: origin for name, origin in given if origin is not None}


def _has_nan(origin: Origin) -> bool:
    is_wide = origin.dtype.is_floating_point and origin.dtype.itemsize > 1
    return is_wide and any(part.isnan().any() for part in origin.parts())


@contextlib.contextmanager
def _with_only_this_post_hook(model: Module, hook: Callable[[Module, _IncompatibleKeys], None]) -> Iterator[None]:
    """The model's own post-hooks run later, on the tensors that it will keep."""
    held = [(module, module._load_state_dict_post_hooks) for module in model.modules()]
    for module, _ in held:
        vars(module)["_load_state_dict_post_hooks"] = collections.OrderedDict({-1: hook} if module is model else {})
    try:
        yield
    finally:
        for module, hooks in held:
            vars(module)["_load_state_dict_post_hooks"] = hooks


def run_pre_hooks(model: Module, stored: Stored, label: str, keeps_ties: bool) -> Outcome:
    """Runs the model's `load_state_dict` on pending tensors, and tells what it would have loaded.

    Use it inside `restored_after_an_error`. Without `keeps_ties`, each name of a tied tensor gets its own values.
    """
    reads, reports = Reads(), list[_IncompatibleKeys]()
    state: Any = collections.OrderedDict(stored.objects)
    for name, origin in stored.tensors.items():
        is_kept_by_module = name.endswith("_extra_state")
        state[name] = (
            origin.read() if is_kept_by_module else Pending.of(Contents(reads, origin, origin.shape, origin.dtype))
        )
    if stored.versions is not None:
        state._metadata = stored.versions
    accepted = inspect.signature(model.load_state_dict).parameters.values()
    takes_strict = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in accepted)
    stand_ins = _StandIns(model, reads, keeps_ties)
    try:
        with _with_only_this_post_hook(model, lambda _, keys: reports.append(keys)), registering_as(None):
            model.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    except HeadraceError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{type(model).__name__}'s own load_state_dict, or one of its hooks, fails on {label} ({describe(error)}). "
            "Use the model class and configuration that it was saved from."
        ) from error
    tensors = stand_ins.remove()
    missing, extra = reports[-1] if reports else (None, [])
    return Outcome(tensors, missing, extra, reads.origins)
