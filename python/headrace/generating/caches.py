"""What one model's passes leave behind for later calls, and the choice of its runner."""

from typing import Any

import torch

from headrace._native import engine
from headrace.generating.abilities import largest_token_bytes, paged_layers
from headrace.generating.own_cache import Kept, OwnCacheRunner
from headrace.generating.paged import PagedRunner, Slot
from headrace.generating.runner import Runner
from headrace.streaming.views import CellView

_PLAIN = (bool, int, float, str, type(None))


def _setting(value: Any) -> Any:
    """A comparable copy of an attribute that is plain data, such as an adapter's name or scale."""
    if isinstance(value, dict):
        return [(key, each) for key, each in value.items() if isinstance(each, _PLAIN)]
    if isinstance(value, list | tuple):
        return [each for each in value if isinstance(each, _PLAIN)]
    return value if isinstance(value, _PLAIN) else None


def _has_sum(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor.element_size() > 1


def _values_mark(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, CellView):
        cell = tensor._cell
        # Values that change where they rest leave no trace of it, and a new object equals nothing.
        return object() if cell.source else (cell.number, cell.native.version, tensor._offset, tensor._dtype)
    # An edit through `.data` does not count as a version.
    total = float(tensor.sum()) if _has_sum(tensor) else None
    return id(tensor), tensor.dtype, 0 if tensor.is_inference() else tensor._version, total


@torch.no_grad()
def _fingerprint(model: Any) -> list[Any]:
    """It changes when the model's weights, modules or settings do, and its cached keys and values no longer hold."""
    kind = model.device.type
    marks: list[Any] = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)]
    marks += [_values_mark(parameter) for parameter in model.parameters()]
    # Some models write the same values to a buffer in every pass, so its version says nothing.
    marks += [float(each.sum()) for each in model.buffers() if _has_sum(each)]
    for owner in (model.config, model.config.get_text_config(), *model.modules()):
        marks.append((type(owner), [_setting(each) for name, each in vars(owner).items() if "_hooks" not in name]))
    return marks


class ModelCaches:
    """It must not keep the model alive."""

    def __init__(self, store: engine.WeightStore, kv: engine.KvStore, number: int) -> None:
        self._slot = Slot(kv, number)
        self._kept = Kept(engine.Allowance(store), store.stats().budget_bytes)
        self._fingerprint: list[Any] = []

    def check(self, model: Any) -> bool:
        """Forgets what was cached if the model has changed since the last call, and returns whether it has."""
        fingerprint = _fingerprint(model)
        if fingerprint == self._fingerprint:
            return False
        self.clear()
        if layers := paged_layers(model):
            self._slot.store.expect(self._slot.number, layers, largest_token_bytes(model))
        self._slot.works = None if layers else False
        self._fingerprint = fingerprint
        return True

    def clear(self) -> None:
        self._slot.store.forget(self._slot.number)
        self._kept.wave, self._fingerprint = None, []
        self._kept.allowance.resize(0)

    def refuse_paging(self) -> None:
        self._slot.store.forget(self._slot.number)
        self._slot.works = False

    def runner(self, model: Any, is_draft: bool = False, is_plain: bool = False) -> Runner:
        if self._slot.works is False or is_plain:
            return OwnCacheRunner(model, self._kept, is_draft, is_plain)
        return PagedRunner(model, self._slot)
