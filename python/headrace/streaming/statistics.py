"""What a streamed model has held and read."""

import dataclasses

import torch

from headrace._native import engine
from headrace.errors import ArgumentError
from headrace.streaming.cells import CellView
from headrace.streaming.loans import lenders_in


@dataclasses.dataclass(frozen=True)
class Stats:
    """A snapshot. The counters run from when the model was loaded."""

    budget_bytes: int
    held_bytes: int
    peak_bytes: int
    bytes_read: int
    bytes_written: int
    stall_seconds: float
    prefetch_hits: int
    prefetch_misses: int


def stats(model: torch.nn.Module) -> Stats:
    """The figures of the store behind a model or a part of one. For parts that were streamed apart, their sums."""
    stores: list[engine.WeightStore | engine.Offload | None] = []
    if isinstance(model, torch.nn.Module):
        stores += [p._cell.meter() for p in model.parameters() if isinstance(p, CellView)]
        stores.append(model.__dict__.get("_offload"))  # A training engine's.
        stores += [lender._store() for lender, _ in lenders_in(model)]
    snapshots = [store.stats() for store in dict.fromkeys(stores) if store is not None]
    if not snapshots:
        raise ArgumentError(
            f"This {type(model).__name__} has no streamed weights. Pass a model from headrace.load or headrace.stream."
        )
    return Stats(*(sum(getattr(each, field.name) for each in snapshots) for field in dataclasses.fields(Stats)))
