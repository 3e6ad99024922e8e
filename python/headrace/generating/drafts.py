"""Getting a draft model, into the budget of the model that it drafts for."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from headrace._native import engine
from headrace.budget import Budget
from headrace.errors import ArgumentError, CheckpointError
from headrace.generating.abilities import abilities_of, paged_layers
from headrace.generating.runner import vocabulary_of
from headrace.loading.adapters import locate
from headrace.loading.building import GENERATES_TEXT
from headrace.loading.hub import Source
from headrace.loading.opening import load_located
from headrace.loading.options import Request
from headrace.loading.tokenizers import home_of, tokenizer_of
from headrace.origins import is_quantized
from headrace.regions.compiling import compile_report
from headrace.streaming.install import Settings, Slot, install, layout_for
from headrace.streaming.pipeline import Pipeline
from headrace.streaming.views import CellView, origin_of


def _pipeline_of(model: Any) -> Pipeline | None:
    cells = (each._cell for each in model.parameters() if isinstance(each, CellView))
    return next((cell.pipeline for cell in cells if cell.pipeline), None)


def _settings_beside(model: Any, store: engine.WeightStore, storage_dtype: str | None = None) -> Settings:
    budget = Budget._sharing(store.budget)
    if pipeline := _pipeline_of(model):
        budget._on_devices[pipeline.device] = pipeline
    settings = Settings.of(budget, budget, model.dtype, storage_dtype, model.device)
    return dataclasses.replace(settings, io=store.io, offload_dir=store.offload_dir)


def find_draft(name: Any, model: Any, store: engine.WeightStore) -> Callable[[], Any]:
    """A function that loads it. The model's options for the Hub apply, but its trust in code does not pass on."""
    source = Source(name)
    if home := home_of(model):
        own = home.source
        source = Source(name, token=own.token, cache_dir=own.cache_dir, local_files_only=own.local_files_only)
    try:
        source, path, adapter = locate(source, None, None)
    except CheckpointError as error:
        raise CheckpointError(
            f'The draft is none of "auto", "lookup" and "self", and cannot be opened as a model: {error}'
        ) from error
    # In 8 bits it guesses as well, and leaves more of the budget to the model. A device would decode it at each step.
    settings = _settings_beside(model, store, "int8" if model.device.type == "cpu" else None)

    def load() -> Any:
        return load_located(path, source, settings, Request(GENERATES_TEXT), adapter, bool(compile_report(model)))

    return load


def can_draft(draft: Any, model: Any) -> bool:
    """Warns if wrong guesses could not be taken back out of both caches."""
    if not (paged_layers(model) or abilities_of(model).can_take_back):
        reason = f"{type(model).__name__} cannot take tokens back out of its cache"
    elif not (paged_layers(draft) or abilities_of(draft).can_draft):
        reason = f"{type(draft).__name__} cannot take back the several steps of a draft"
    else:
        return True
    warnings.warn(f"The draft model is ignored, since {reason}. Leave `draft` out.", stacklevel=6)
    return False


def make_own_draft(model: Any, store: engine.WeightStore) -> Any:
    """The model in 4 bits. None, with a warning, if that would not help."""

    def refuse(reason: str) -> None:
        warnings.warn(f'draft="self" is ignored, since {reason}. Drafts come from look-up alone.', stacklevel=5)

    if not can_draft(model, model):
        return None
    settings = _settings_beside(model, store, "int4")
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    slots = [Slot(own, True, origin_of(parameter), parameter.dtype) for parameter, own in names.items()]
    before = after = 0
    for slot in slots:
        origin = slot.origin.at_rest
        layout = layout_for(model, slot, origin, settings)
        if layout.use is not engine.WeightUse.lookup:
            before += engine.stored_bytes(origin.format, origin.shape)
            after += engine.stored_bytes(layout.format, layout.shape)
    if after > 0.7 * before:
        is_narrow = any(is_quantized(slot.origin.at_rest.format) for slot in slots)
        return refuse(
            "the model is quantized already" if is_narrow else "4 bits would not make this model much smaller"
        )
    room = pipeline.store.resident_room() if (pipeline := _pipeline_of(model)) else engine.budget_room(store).most_bytes
    if after > room:
        size = engine.format_size
        return refuse(f"the model takes {size(after)} in 4 bits, and the budget has room for {size(room)}")
    # Until they are replaced, the copy has the very same parameters. The model's hooks are not for its draft.
    given: dict[int, Any] = {id(parameter): parameter for parameter in names}
    for module in model.modules():
        given |= {id(hooks): type(hooks)() for hooks in (module._forward_hooks, module._forward_pre_hooks)}
    draft = copy.deepcopy(model, given)
    install(draft, slots, settings)
    return draft


def check_vocabulary(draft: Any, model: Any, tokenizer: Any) -> None:
    """Models with one tokenizer may pad their tables to slightly different sizes."""
    remedy = "Choose a smaller model of the same family."
    if bool(draft.config.is_encoder_decoder) != bool(model.config.is_encoder_decoder):
        raise ArgumentError(f"Only one of the draft and the model has an encoder. {remedy}")
    ours, theirs = vocabulary_of(model), vocabulary_of(draft)
    own = None if tokenizer is None or abs(ours - theirs) > ours / 100 else tokenizer_of(draft, required=False)
    if own is None and ours != theirs:
        raise ArgumentError(f"The draft has another vocabulary: {theirs} tokens, and the model has {ours}. {remedy}")
    known, its = ({}, {}) if own in (None, tokenizer) else (tokenizer.get_vocab(), own.get_vocab())
    # A tuned model may have renamed a few reserved tokens.
    if (differing := sum(its.get(token) != number for token, number in known.items())) > len(known) / 100:
        raise ArgumentError(f"The draft has another vocabulary: {differing} of the model's tokens differ. {remedy}")


def name_of(draft: object) -> str | None:
    return os.fspath(draft) if isinstance(draft, str | os.PathLike) else None
