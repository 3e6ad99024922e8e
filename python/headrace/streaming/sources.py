"""Values that change where they rest, as training's do. A cell that has such a source has no weight of its own."""

import abc
from typing import TYPE_CHECKING, Any

import torch

from headrace._native import engine
from headrace.origins import Origin
from headrace.streaming.pipeline import CPU, Pipeline

if TYPE_CHECKING:
    from headrace.streaming.cells import Cell
    from headrace.streaming.views import CellView


class Source(abc.ABC):
    """It gives each operation a weight with the values of that moment. It must not refer to the cell that has it."""

    is_left_by_edits = False  # A cell that is edited then takes a copy of the values first, and goes on without it.

    def __init__(
        self,
        store: engine.WeightStore,
        layout: engine.WeightLayout,
        pipeline: Pipeline | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.store, self.layout, self.pipeline, self.device = store, layout, pipeline, device
        self.shape = torch.Size(layout.shape)

    @abc.abstractmethod
    def weight(self) -> engine.Weight: ...

    @abc.abstractmethod
    def write(self, values: torch.Tensor) -> None:
        """Takes new values for all of it."""

    def origin(self) -> Origin:
        return Origin(self.shape, self.layout.format, None, self.weight)

    def meter(self) -> engine.WeightStore | engine.Offload:
        return self.store

    def written_cell(self) -> engine.Cell | None:
        """The cell that its writes end up in, if there is one."""
        return None

    def shortcut(self, func: Any, handle: "CellView", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operator whose first argument is `handle`, if the source has its own way to it, or None."""
        return None

    def look_up(self, table: "CellView", indices: torch.Tensor, padding: int) -> torch.Tensor | None:
        """An embedding of a parameter that needs a gradient, if the source has its own way to that, or None."""
        return None

    def memory(self, cell: "Cell") -> torch.Tensor | None:
        """A flat tensor that holds the cell's values from now on, for code that needs an address. Or else None."""
        return None

    def takes_assignment(self, handle: "CellView", values: torch.Tensor) -> bool:
        """Carries out `handle.data = values`, or returns False if the handle should get a new cell."""
        return False


class TensorSource(Source):
    """Its values are in PyTorch's memory, so operations run on tensors, with no lease and no fused kernel."""

    @abc.abstractmethod
    def values(self, first: int, end: int, dtype: torch.dtype, copy: bool) -> torch.Tensor:
        """A flat tensor. Unless `copy` is set, it may be the source's own memory."""

    def rows(self, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        """None leaves the look-up to the engine."""
        return None
