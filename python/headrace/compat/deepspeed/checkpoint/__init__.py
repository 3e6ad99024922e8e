"""DeepSpeed's helpers for saving."""

from headrace.compat.deepspeed.checkpoint import utils

__all__ = ["utils"]
