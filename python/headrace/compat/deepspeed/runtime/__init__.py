"""The parts of DeepSpeed's run time that transformers, accelerate and TRL import."""

from headrace.compat.deepspeed.runtime import engine, lr_schedules, zero

__all__ = ["engine", "lr_schedules", "zero"]
