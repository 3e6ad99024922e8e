"""What other libraries take from the module that shards DeepSpeed's parameters."""

from collections.abc import Callable
from typing import Any

from headrace.compat.deepspeed.zero import GatheredParameters, Init, ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus"]


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """transformers replaces this while it builds a model. Our `Init` leaves PyTorch's constructors as they are."""
    return fn
