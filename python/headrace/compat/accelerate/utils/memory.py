import gc
from typing import Any

from headrace.compat.accelerate.utils.operations import accelerator_module


def clear_device_cache(garbage_collection: bool = False) -> None:
    if garbage_collection:
        gc.collect()
    if empty_cache := getattr(accelerator_module(), "empty_cache", None):
        empty_cache()


def release_memory(*objects: Any) -> list[None]:
    """Assign the result to the names that were passed: `a, b = release_memory(a, b)`."""
    nothing = [None] * len(objects)
    del objects
    clear_device_cache(garbage_collection=True)
    return nothing
