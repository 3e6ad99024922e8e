"""The engine's attention, as one of transformers' attention implementations. Importing this registers its name."""

import threading
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function

from headrace._native import engine
from headrace.generating.runner import UnsupportedModelError
from headrace.streaming.fused import kernels

NAME = "headrace"

# Models pass these on to every attention function, which need not look at them.
_HARMLESS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "input_ids", "logits_to_keep"}


class _Current(threading.local):
    store: engine.KvStore | None = None


current = _Current()


def _mask(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> torch.Tensor:
    """In place of a mask, the size of the window, 0 for none, or -1 for any other kind. A model may never use that one.

    With four dimensions, models hand it on as it is.
    """
    if local_size is None:
        is_known = mask_function is causal_mask_function
    else:
        zero, query = torch.tensor(0), torch.tensor(local_size)
        seen = mask_function(zero, zero, query, torch.tensor([0, 1, local_size, local_size + 1]))
        is_known = not use_vmap and seen.tolist() == [False, True, True, False]
    return torch.full((1, 1, 1, 1), (local_size or 0) if is_known else -1, dtype=torch.int32)


def _attend(query: Any, key: Any, value: Any, window: Any, scale: float, softcap: float, sinks: Any) -> Any:
    assert current.store is not None
    if (size := int(window)) < 0:
        raise UnsupportedModelError("Its mask is neither causal nor a sliding window.")
    return current.store.attend(kernels, query, key, value, scale, softcap, size, sinks)


_library = torch.library.Library("headrace", "FRAGMENT")
_library.define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor window, float scale, float softcap, Tensor? sinks) -> Tensor"
)
_library.impl("attend", _attend, "CompositeExplicitAutograd")
torch.library.register_fake(
    "headrace::attend",
    lambda query, key, value, *_: query.new_empty((1, query.shape[2], query.shape[1], value.shape[3])),
    lib=_library,
)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The keys and values are those of the new tokens alone, since the model is run without a cache."""
    is_ours = isinstance(attention_mask, torch.Tensor) and attention_mask.dtype is torch.int32
    has_extras = any(isinstance(each, torch.Tensor) and name not in _HARMLESS for name, each in others.items())
    if not is_ours or has_extras or key.shape[2] != query.shape[2] or key.dtype is not value.dtype:
        raise UnsupportedModelError("Its attention takes more than queries, keys, values and a window.")
    attend = torch.ops.headrace.attend if torch.compiler.is_compiling() else _attend
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else (s_aux * 1).float().flatten()  # The product is ordinary, even of a handle.
    return attend(query, key, value, attention_mask, scale, softcap or 0.0, sinks), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
