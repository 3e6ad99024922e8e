"""`load` and `stream`."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from headrace._native import DTypeLike, PathLike, Size, engine, path_argument
from headrace.budget import Budget
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.state_dicts import origin_in_state_dict, weights_in
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, PipelineFoundError
from headrace.loading import single_files
from headrace.loading.adapters import AdapterArgument, adapter_beside, locate
from headrace.loading.filling import fill, offer_to
from headrace.loading.from_file import stored_for
from headrace.loading.hooks import restored_after_an_error
from headrace.loading.hub import Source
from headrace.loading.libraries import conventions_of
from headrace.loading.matching import check_has_shapes
from headrace.loading.offloaded import check_not_offloaded
from headrace.loading.opening import add_extra_files, load_located
from headrace.loading.options import Request, merged, place
from headrace.loading.pipelines import is_for_a_pipeline, is_model_class, load_pipeline
from headrace.loading.saving import replace_save_pretrained
from headrace.streaming.install import Settings
from headrace.streaming.views import origin_of

Model = TypeVar("Model", bound=torch.nn.Module)


def load(
    source: PathLike,
    *,
    budget: Size | Budget | None = None,
    host_budget: Size | Budget | None = None,
    dtype: DTypeLike | None = None,
    storage_dtype: DTypeLike | None = None,
    device: Any = None,
    io: str = "auto",
    offload_dir: PathLike | None = None,
    compile: bool = False,
    model_class: Any = None,
    variant: str | None = None,
    subfolder: PathLike | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
    allow_missing: bool = False,
    adapter: AdapterArgument = None,
    gguf_file: PathLike | None = None,
    exact: bool = False,
    **from_pretrained_options: Any,
) -> Any:
    """Opens a transformers or diffusers model, by Hub name or folder, with at most `budget` of its weights in memory.

    The result is the library's own class, in evaluation mode. `budget` is bytes, text such as "200MB" or "50%", or a
    `Budget` that models share. Those with none share what the machine has free. `dtype` is what the model computes in
    (float32), and `storage_dtype` what its weights rest in (the file's). `io` is "auto", "direct" or "cached".
    `compile` applies `compile_regions`.

    `device` is by default the accelerator, if there is one. `budget` is then on it, `host_budget` is the memory between
    it and the disk, and `dtype` defaults to the file's.

    A tensor that the checkpoint lacks is an error, unless `allow_missing` lets the model initialise it.

    `adapter` is a peft adapter to apply, by Hub name or folder. By default it is the one in `source`, which may also
    be an adapter alone. With False none is applied.

    `source` may also be a GGUF file, or a repository or folder in which `gguf_file` names one. Where no gradient is
    needed, products with its quantized weights round their activations to 8 bits, unless `exact` is true.

    A diffusers pipeline comes back as diffusers' own, with all its models on one budget. A single diffusers file gives
    the model or the pipeline that it holds.

    Any other argument means what it does to the library's `from_pretrained`, or is refused by name. `device_map` and
    `max_memory` choose the device and the budgets.
    """
    options = from_pretrained_options
    own: dict[str, Any] = {"budget": budget, "host_budget": host_budget, "dtype": dtype, "storage_dtype": storage_dtype}
    own |= {"device": device, "io": io, "offload_dir": offload_dir, "allow_missing": allow_missing, "exact": exact}
    own = merged(own, place(options))
    main: dict[str, Any] = {"dtype": own["dtype"].get("")} if isinstance(own["dtype"], Mapping) else {}
    settings, request = Settings.of(**own | main), Request.of(options, model_class)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"load takes a name or a folder, not a {type(source).__name__}. For a model, use stream.")
    where = Source(source, variant, subfolder, revision, token, cache_dir, local_files_only, trust_remote_code)
    try:
        if not is_for_a_pipeline(path_argument(source), model_class):
            where, path, adapter_folder = locate(where, adapter, gguf_file)
            return load_located(path, where, settings, request, adapter_folder, compile)
    except PipelineFoundError:
        if is_model_class(model_class):
            raise
    if adapter:
        raise ArgumentError("A pipeline takes no adapter=. Load it without, and call its load_lora_weights.")
    return load_pipeline(where, model_class, own | {"compile": compile}, options)


def stream(
    model: Model,
    checkpoint: PathLike | Mapping[str, torch.Tensor] | None = None,
    *,
    budget: Size | Budget | None = None,
    host_budget: Size | Budget | None = None,
    dtype: DTypeLike | None = None,
    storage_dtype: DTypeLike | None = None,
    device: Any = None,
    io: str = "auto",
    offload_dir: PathLike | None = None,
    allow_missing: bool = False,
    exact: bool = False,
) -> Model:
    """Makes any module keep at most `budget` of its weights in memory, and returns it.

    `checkpoint` is a safetensors or GGUF file, an index, a folder or a state dict. Without one the model keeps its own
    values, and those that exceed the budget go to `offload_dir`. The other arguments are as for `load`. After an error
    the model is unchanged. With a checkpoint, the model's hooks for `load_state_dict` run.
    """
    settings = Settings.of(budget, host_budget, dtype, storage_dtype, device, io, offload_dir, allow_missing, exact)
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"stream takes a module, not a {type(model).__name__}. For a name or a folder, use load.")
    check_has_shapes(model)
    check_not_offloaded(model, settings.device)
    conventions, adapter = conventions_of(model), None
    if checkpoint is None:
        stored, label = None, ""
    elif isinstance(checkpoint, Mapping):
        label = "The state dict"
        stored = Stored.of_state_dict(weights_in(checkpoint, label), label, origin_in_state_dict)
    elif engine.is_gguf_file(path_argument(checkpoint)):
        stored, label = stored_for(model, engine.Checkpoint.open(path_argument(checkpoint))), os.fspath(checkpoint)
    else:
        stored, label = open_checkpoint(checkpoint), os.fspath(checkpoint)
        if path_argument(checkpoint).is_file():
            stored = single_files.for_model(model, stored, label)
        add_extra_files(stored, path_argument(checkpoint), conventions)
        adapter = adapter_beside(checkpoint, model)
    settings.follow_checkpoint(map(origin_of, model.parameters()) if stored is None else stored.tensors.values())
    with restored_after_an_error(model):
        offer = None if stored is None else offer_to(conventions, stored, label, runs_hooks=True)
        fill(conventions, offer, settings, runs_hooks=True, spare=adapter.replacements() if adapter else None)
        if adapter:
            adapter.apply_to(model)
    if offer is not None and offer.decoding:
        conventions.forget_quantization()
    replace_save_pretrained(model)
    return model
