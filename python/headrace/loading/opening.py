"""Opening one model whose files have been found."""

import os
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.stored import Stored
from headrace.loading.adapters import Adapter
from headrace.loading.building import build
from headrace.loading.conventions import Conventions
from headrace.loading.files import read_json_object
from headrace.loading.filling import fill, offer_to
from headrace.loading.from_file import build_from_file
from headrace.loading.hub import Source
from headrace.loading.hub_files import refuse_only_gguf, refuse_pipeline
from headrace.loading.libraries import conventions_of
from headrace.loading.matching import check_has_shapes, drop_mismatched
from headrace.loading.options import Request
from headrace.loading.saving import replace_save_pretrained
from headrace.loading.tokenizers import note_home
from headrace.regions.compiling import compile_regions
from headrace.streaming.install import Settings


def add_extra_files(stored: Stored, folder: Path, conventions: Conventions) -> None:
    for name in conventions.extra_files():
        if os.path.lexists(folder / name):
            stored.tensors |= open_checkpoint(folder / name).tensors


def _build_from_folder(folder: Path, source: Source, settings: Settings, request: Request) -> tuple[Any, Stored]:
    """The model without its weights, and those."""
    has_config = (folder / "config.json").exists()
    if not has_config and os.access(folder, os.R_OK):
        refuse_only_gguf(folder, os.listdir(folder))
        refuse_pipeline(folder, os.listdir(folder))
    config = read_json_object(folder / "config.json") if has_config or request.config is None else {}
    engine.check_quantization(folder)
    diffusers_own = "_class_name" in config and any(folder.glob(f"{engine.DIFFUSERS_STEM}*"))
    stored = open_checkpoint(folder, source.variant, engine.DIFFUSERS_STEM if diffusers_own else "")
    request.check_format(stored.metadata is None, str(folder))
    if "config.json" in stored.pending_files:
        config = read_json_object(stored.pending_files["config.json"])
    configured = getattr(request.config, "dtype", config.get("dtype") or config.get("torch_dtype"))
    settings.follow_checkpoint(stored.tensors.values(), configured)
    label = engine.printable(str(folder / "config.json"))
    model = build(folder, config, stored, source, request, settings.dtype or torch.float32, label)
    add_extra_files(stored, folder, conventions_of(model))
    return model, stored


def load_located(
    path: Path, source: Source, settings: Settings, request: Request, adapter_folder: Path | None, compiles: bool
) -> Any:
    """The model. With `output_loading_info` also what did not fit, as its library reports that."""
    adapter = Adapter(adapter_folder) if adapter_folder else None
    model, stored = (_build_from_folder if path.is_dir() else build_from_file)(path, source, settings, request)
    if adapter:
        adapter.check_can_go_on(model)
    conventions = conventions_of(model)
    conventions.key_mapping = request.key_mapping
    check_has_shapes(model)
    # Neither library's from_pretrained runs the hooks of load_state_dict.
    offer = offer_to(conventions, stored, str(path), runs_hooks=False)
    if request.ignore_mismatched_sizes:
        drop_mismatched(model, offer)
    if settings.allow_missing or offer.mismatched:
        conventions.initialise_all_but(offer.tensors.keys())
    pairing = fill(conventions, offer, settings, runs_hooks=False, spare=adapter.replacements() if adapter else None)
    if path.is_dir():
        conventions.finish_loading(path, source.trust_remote_code, not request.is_from_pretrained)
    if adapter:
        adapter.apply_to(model, request.adapter_name)
    replace_save_pretrained(model, settings.saves_as_the_library)
    note_home(model, source, path, adapter_folder)
    model = compile_regions(model.eval()) if compiles else model.eval()
    if not request.output_loading_info:
        return model
    found = {"missing_keys": pairing.missing, "unexpected_keys": pairing.extra, "mismatched_keys": offer.mismatched}
    return model, {key: conventions.report_type(names) for key, names in found.items()} | {"error_msgs": []}
