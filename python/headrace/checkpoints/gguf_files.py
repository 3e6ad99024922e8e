"""A GGUF file's tensors, where they rest."""

from headrace._native import engine
from headrace.checkpoints.stored import Stored
from headrace.origins import Origin


def stored_in_gguf(checkpoint: engine.Checkpoint, names: engine.GgufNames) -> Stored:
    weights = engine.gguf_weights(checkpoint, names)
    return Stored({weight.name: Origin.of_stored(weight) for weight in weights}, is_gguf=True)
