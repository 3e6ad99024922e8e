"""Decoding a quantized checkpoint for a model, which may take some codes and scales as they are."""

import dataclasses
from collections.abc import Collection

from headrace._native import engine
from headrace.checkpoints.contents import every_tensor
from headrace.checkpoints.quantized import Decoding, decode, quantization_of
from headrace.checkpoints.stored import Stored
from headrace.loading import single_files
from headrace.loading.conventions import Conventions
from headrace.origins import Origin


def decode_for(
    conventions: Conventions, stored: Stored, unwrapped: Stored, label: str, used: Collection[Origin]
) -> Decoding:
    """`unwrapped` is the checkpoint without wrappers' names, and `used` are the tensors that load hooks have read."""
    model = conventions.model
    own = every_tensor(model)
    places = conventions.names_for(unwrapped.tensors)
    targets = {unwrapped.tensors[name]: own[place] for name, place in places.items() if place in own}

    def is_wanted(name: str) -> bool:
        target = targets.get(stored.tensors[name]) if name in stored.tensors else None
        return target is None or target.is_floating_point()

    # A floating-point weight asks for values, though its codes may be stored under its name.
    codes = {x for name, x in stored.tensors.items() if name.rpartition(".")[2] == "weight" and is_wanted(name)}
    decoding = decode(stored, label, {*used, *targets} - codes, is_wanted)
    tensors = decoding.stored.tensors
    if decoding.weights and single_files.has_original_names(model, tensors):
        # diffusers' converters drop the tensors that they do not know, which would hide scales that are left.
        engine.refuse_quantization(quantization_of(decoding.stored), engine.printable(label))
        renamed = single_files.under_own_names(model, tensors, label)
        decoding.stored = dataclasses.replace(decoding.stored, tensors=renamed)
    return decoding
