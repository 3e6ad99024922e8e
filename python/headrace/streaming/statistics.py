"""What a streamed model has held and read."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from headrace._native import engine
from headrace.budget import Budget
from headrace.errors import ArgumentError
from headrace.streaming.loans import lenders_in
from headrace.streaming.pipeline import Pipeline
from headrace.streaming.views import CellView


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
    # With an accelerator, the first three and the last two above are its own, and these tell of the way there.
    host_budget_bytes: int = 0
    host_peak_bytes: int = 0
    bytes_copied: int = 0


def _sums(snapshots: Sequence[object]) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(Stats) if hasattr(snapshots[0], field.name))
    return {name: sum(getattr(each, name) for each in snapshots) for name in names}


def _stats_of(on_host: Sequence[engine.StoreStats], pipelines: Iterable[Pipeline | None]) -> Stats:
    figures = _sums(on_host)
    if devices := [pipeline.store.stats() for pipeline in dict.fromkeys(pipelines) if pipeline is not None]:
        figures |= {"host_budget_bytes": figures["budget_bytes"], "host_peak_bytes": figures["peak_bytes"]}
        figures |= _sums(devices)
    return Stats(**figures)


def stats(model: Any) -> Stats:
    """The figures of the store behind a model or a part of one. For parts that were streamed apart, their sums.

    For a `Budget`, they cover all the models that have used it, and for a diffusers pipeline all its components.
    """
    if isinstance(model, Budget):
        return _stats_of([model._on_host.stats()], model._on_devices.values())
    meters: list[engine.WeightStore | engine.Offload | None] = []
    pipelines: list[Pipeline | None] = []
    parts = [model] if isinstance(model, torch.nn.Module) else getattr(model, "components", {}).values()
    for part in (each for each in parts if isinstance(each, torch.nn.Module)):
        cells = [p._cell for p in part.parameters() if isinstance(p, CellView)]
        pipelines += [cell.pipeline for cell in cells]
        pipelines += [pipeline for lender, _ in lenders_in(part) for pipeline in lender._pipelines()]
        meters += [cell.meter() for cell in cells]
        meters.append(part.__dict__.get("_offload"))  # A training engine's.
        meters += [lender._store() for lender, _ in lenders_in(part)]
    stores = [meter for meter in meters if isinstance(meter, engine.WeightStore)]
    offloads = {meter for meter in meters if isinstance(meter, engine.Offload)}
    if not stores and not offloads:
        raise ArgumentError(
            f"This {type(model).__name__} has no streamed weights. Pass a model from headrace.load or headrace.stream."
        )
    of_stores = engine.total_stats([*stores, *(offload.store for offload in offloads)])
    return _stats_of([of_stores, *(offload.stats_beside_store() for offload in offloads)], pipelines)
