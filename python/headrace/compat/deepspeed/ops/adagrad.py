"""The Adagrad that accelerate puts in the place of PyTorch's when the optimizer is offloaded."""

from collections.abc import Iterable
from typing import Any

import torch

__all__ = ["DeepSpeedCPUAdagrad"]


def DeepSpeedCPUAdagrad(
    model_params: Iterable[Any], lr: float = 1e-2, eps: float = 1e-10, weight_decay: float = 0
) -> torch.optim.Adagrad:
    """PyTorch's own, which steps the slices wherever they rest in memory."""
    return torch.optim.Adagrad(model_params, lr=lr, eps=eps, weight_decay=weight_decay)
