"""Where DeepSpeed defines its engine."""

from headrace.training.trainer import Engine as DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
