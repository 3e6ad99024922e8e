"""What runs in place of three methods of transformers' Trainer and of accelerate."""

import os
from collections.abc import Callable
from typing import Any

from headrace import patching


def _resuming(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """A Trainer or an Accelerator that resumes would read its optimizers' whole state into memory."""
    from headrace.training.saved_moments import passing_to_the_disk

    optimizers = owner._optimizers if hasattr(owner, "_optimizers") else [owner.optimizer]
    with passing_to_the_disk(optimizers) as load, patching.replacing_torch_load(load):
        return original(owner, *args, **kwargs)


def _counting_cpu_ranks(original: Any, state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
    """With DeepSpeed and no accelerator, accelerate finds no back end, and each rank would take itself for the only."""
    backend, kind = original(state, cpu, *args, **kwargs)
    has_ranks = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true" and "LOCAL_RANK" in os.environ
    return "gloo" if backend is None and has_ranks and not cpu and os.environ["LOCAL_RANK"] != "-1" else backend, kind


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "_load_optimizer_and_scheduler": _resuming,
    "load_state": _resuming,
    "_prepare_backend": _counting_cpu_ranks,
}
