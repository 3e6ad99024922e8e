"""DeepSpeed's operators, of which headrace has the Adam and Adagrad optimizers."""

from headrace.compat.deepspeed.ops import adagrad, adam

__all__ = ["adagrad", "adam"]
