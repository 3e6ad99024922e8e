"""Reading the file of an optimizer's state so that its moments go on to the disk without all being in memory."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.pickles import load_in_place
from headrace.origins import Origin
from headrace.streaming.handle import Handle
from headrace.streaming.placing import new_cell
from headrace.streaming.views import CellView
from headrace.training.own_optimizers import streamed_by

# As transformers' Trainer and accelerate name it.
_NAME = re.compile(r"optimizer(_[0-9]+)?\.(pt|bin)")


def _shown(origin: Origin, store: engine.WeightStore) -> torch.Tensor:
    """A handle to where it lies in the file, unless it is only a number."""
    if not origin.shape or not origin.shape.numel():
        return origin.read()
    layout = engine.WeightLayout("", origin.shape, origin.format, engine.WeightUse.lookup, origin.format.dtype)
    return Handle.of_cell(new_cell(store, layout, origin, None), origin.dtype)


@contextlib.contextmanager
def passing_to_the_disk(optimizers: list[Any]) -> Iterator[Callable[..., Any]]:
    """Gives a function to run in place of `torch.load`, with that as its first argument, while these are restored.

    At the end, what has not gone to the disk is read into memory, since the file may then be saved over.
    """
    streamed = [parameter for optimizer in optimizers if optimizer for parameter in streamed_by(optimizer)]

    def load(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = streamed and isinstance(file, str | os.PathLike) and _NAME.fullmatch(Path(file).name)
        saved = load_in_place(Path(file), lambda origin: _shown(origin, streamed[0]._cell.store)) if is_ours else None
        return original(file, *args, **kwargs) if saved is None else saved

    try:
        yield load
    finally:
        for state in (state for optimizer in optimizers if streamed for state in optimizer.state.values()):
            left = {key: x for key, x in state.items() if isinstance(x, CellView) and x._cell.source is None}
            state.update({key: x._values() for key, x in left.items()})
