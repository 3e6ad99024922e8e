"""The schedules that a configuration may name, beside PyTorch's."""

from headrace._native import engine

__all__ = ["VALID_LR_SCHEDULES"]

VALID_LR_SCHEDULES = engine.schedule_names()
