"""A GGUF file's tensors, where they rest."""

import dataclasses

from headrace._native import engine, torch_dtype
from headrace.checkpoints.stored import Stored
from headrace.origins import Origin, Viewed


def _origin_of(weight: engine.StoredWeight) -> Origin:
    origin = Origin.of_record(weight.shape, weight.format, weight.parts)
    if weight.shown_strides is None:
        return origin
    shown = Origin.in_parts(weight.shown_shape, torch_dtype(weight.dtype), weight.shown_values)
    return dataclasses.replace(shown, viewed=Viewed(origin, weight.shown_strides))


def stored_in_gguf(checkpoint: engine.Checkpoint, names: engine.GgufNames) -> Stored:
    return Stored({weight.name: _origin_of(weight) for weight in engine.gguf_weights(checkpoint, names)})
