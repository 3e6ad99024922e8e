"""Decoding a quantized checkpoint for a model, which may take some codes and scales as they are."""

import dataclasses
from collections.abc import Collection

import torch

from headrace._native import engine
from headrace.checkpoints.quantized import Decoding, decode, quantization_of
from headrace.checkpoints.stored import Stored
from headrace.loading import single_files
from headrace.loading.conventions import Conventions
from headrace.origins import Origin
from headrace.rearranging import transposed


def _as_conv1d_holds_them(model: torch.nn.Module, tensors: dict[str, Origin], targets: dict[str, str]) -> None:
    """Quantizers put linear layers in the place of transformers' Conv1D, whose weight is [inputs, outputs].

    `targets` has the model's name for each decoded weight. A square one goes the way that the others show.
    """
    shapes = {
        f"{path}.weight": module.get_parameter("weight").shape
        for path, module in model.named_modules()
        if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")
    }
    own = {name: shapes[target] for name, target in targets.items() if target in shapes}
    if not any(tensors[name].shape == shape and shape[0] != shape[1] for name, shape in own.items()):
        tensors.update({name: transposed(tensors[name]) for name in own})


def decode_for(
    conventions: Conventions, stored: Stored, unwrapped: Stored, label: str, used: Collection[Origin]
) -> Decoding:
    """`unwrapped` is the checkpoint without wrappers' names, and `used` are the tensors that load hooks have read."""
    model = conventions.model
    own = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    places = conventions.names_for(unwrapped.tensors)
    targets = {unwrapped.tensors[name]: own[place] for name, place in places.items() if place in own}

    def is_wanted(name: str) -> bool:
        target = targets.get(stored.tensors[name]) if name in stored.tensors else None
        return target is None or target.is_floating_point()

    decoding = decode(stored, label, {*used, *targets}, is_wanted)
    tensors = decoding.stored.tensors
    _as_conv1d_holds_them(model, tensors, conventions.names_for(decoding.weights))
    if decoding.weights and single_files.has_original_names(model, tensors):
        # diffusers' converters drop the tensors that they do not know, which would hide scales that are left.
        engine.refuse_quantization(quantization_of(decoding.stored), engine.printable(label))
        renamed = single_files.under_own_names(model, tensors, label)
        decoding.stored = dataclasses.replace(decoding.stored, tensors=renamed)
    return decoding
