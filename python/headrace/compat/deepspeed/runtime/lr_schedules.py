"""The schedules that a configuration may name, beside PyTorch's."""

__all__ = ["VALID_LR_SCHEDULES"]

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
