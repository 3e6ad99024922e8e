"""A budget that several models share."""

import weakref
from typing import Any, Self

from headrace._native import Size, engine, size_argument
from headrace.errors import ArgumentError


class Budget:
    """Memory for weights that models share. Pass it wherever `budget=` or `host_budget=` is taken.

    The memory goes to the model that is in use, and a model's part is free again once the model is gone.
    `headrace.stats(budget)` covers all of them. Each accelerator that it is used on gets a budget of this size.
    """

    def __init__(self, size: Size) -> None:
        if str(size).strip().endswith("%"):
            raise ArgumentError(
                f"{size!r} is a share of one model, and a Budget serves several. Give a size, as in '8GB'."
            )
        self._on_host = engine.Budget(size_argument(size))
        # From a torch.device to its Pipeline, whose memory is freed with the last model that uses it.
        self._on_devices: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

    @classmethod
    def _sharing(cls, on_host: engine.Budget) -> Self:
        budget = cls.__new__(cls)
        budget._on_host, budget._on_devices = on_host, weakref.WeakValueDictionary()
        return budget

    @property
    def bytes(self) -> int:
        return self._on_host.bytes

    def __repr__(self) -> str:
        return f"headrace.Budget({self.bytes})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        """Another process gets a budget of its own, of the same size."""
        return type(self), (self.bytes,)


def open_on_host(budget: Size | Budget | None, whole_bytes: int) -> int | engine.Budget:
    """What a new store takes: a size for a budget of its own, or a shared one."""
    if isinstance(budget, Budget):
        return budget._on_host
    return engine.Budget.by_default() if budget is None else size_argument(budget, whole_bytes)
