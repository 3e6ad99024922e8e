"""The whole float32 weights of a training checkpoint, for a process that is not one of the job's ranks."""

from typing import Any, TypeVar

import torch

from headrace._native import PathLike, engine, path_argument
from headrace.errors import CheckpointError
from headrace.origins import Origin
from headrace.training.ranks import alone

__all__ = ["get_fp32_state_dict_from_zero_checkpoint", "load_state_dict_from_zero_checkpoint"]

Model = TypeVar("Model", bound=torch.nn.Module)


def get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir: PathLike, tag: Any = None) -> dict[str, torch.Tensor]:
    """The parameters and rank 0's buffers, in memory. A tied parameter is there under its first name alone."""
    folder = path_argument(checkpoint_dir)
    saved = engine.Snapshot.open_any(alone(), folder, None if tag is None else str(tag))
    if saved is None:
        raise CheckpointError(
            f"{engine.printable(str(folder))} has no latest checkpoint. Check the folder, or pass a tag."
        )
    state, prefix = {}, engine.buffer_key("")
    for name, shape in saved.manifest.shapes.items():
        whole = saved.slice(engine.weight_key(name), shape, 0, torch.Size(shape).numel())
        state[name] = Origin.of_weight(whole).read().view(shape)
    buffers = (each for each in saved.own.tensors if each.name.startswith(prefix))
    return state | {each.name.removeprefix(prefix): Origin.of_file(each).read() for each in buffers}


def load_state_dict_from_zero_checkpoint(model: Model, checkpoint_dir: PathLike, tag: Any = None) -> Model:
    """Parameters that the checkpoint lacks, such as frozen ones that were left out, keep their values."""
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model
