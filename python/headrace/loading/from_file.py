"""What `load`, `stream` and `run` need of a model in one file: the model, its tensors and a GGUF file's tokenizer."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from headrace._native import PathLike, engine
from headrace.checkpoints.gguf_files import stored_in_gguf
from headrace.checkpoints.reading import open_checkpoint
from headrace.checkpoints.stored import Stored
from headrace.errors import ArgumentError, PipelineFoundError
from headrace.loading import single_files
from headrace.loading.building import GENERATES_TEXT, build
from headrace.loading.for_diffusers import given_config
from headrace.loading.hub import Source
from headrace.loading.hub_gguf import gguf_path
from headrace.loading.options import Request
from headrace.streaming.install import Settings


def stored_for(model: torch.nn.Module, checkpoint: engine.Checkpoint) -> Stored:
    """The file's tensors under the names that suit the model."""
    stored = stored_in_gguf(checkpoint, engine.gguf_names_for(checkpoint, list(model.state_dict(keep_vars=True))))
    stored.tensors = single_files.under_own_names(model, stored.tensors, str(checkpoint.path))
    return stored


def _contents(path: Path, source: Source, request: Request) -> tuple[Stored, dict[str, str]]:
    """The file's tensors, and the text of the files that would configure its model in a folder."""
    checkpoint = engine.Checkpoint.open(path) if engine.is_gguf_file(path) else None
    if checkpoint and (engine.is_gguf_language_model(checkpoint) or request.model_class is GENERATES_TEXT):
        # The tensors come first, since they explain a file that is not what it claims better than its sizes do.
        return stored_in_gguf(checkpoint, engine.GgufNames.model), engine.gguf_configuration(checkpoint)
    stored = stored_in_gguf(checkpoint, engine.GgufNames.stored) if checkpoint else open_checkpoint(path)
    if not checkpoint and request.model_class is None and single_files.holds_a_pipeline(stored.tensors):
        raise PipelineFoundError(f"{engine.printable(str(path))} holds a whole pipeline. Name one model's class.")
    config = given_config(request, source)
    config = config or single_files.configuration_of(path, stored.tensors, request.model_class, source)
    return stored, {"config.json": json.dumps(config)}


def build_from_file(path: Path, source: Source, settings: Settings, request: Request) -> tuple[Any, Stored]:
    """The model without its weights, and those."""
    stored, files = _contents(path, source, request)
    settings.follow_checkpoint(stored.tensors.values(), getattr(request.config, "dtype", None))
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        config, dtype = json.loads(files["config.json"]), settings.dtype or torch.float32
        model = build(Path(folder), config, stored, source, request, dtype, engine.printable(str(path)))
    if stored.is_gguf:
        return model, Stored(single_files.under_own_names(model, stored.tensors, str(path)), is_gguf=True)
    return model, single_files.for_model(model, stored, str(path))


def tokenizer_in(path: Path) -> Any:
    from headrace.loading.gguf_tokenizer import tokenizer_from

    return tokenizer_from(engine.gguf_metadata(engine.Checkpoint.open(path)), engine.printable(str(path)))


def load_tokenizer(
    source: PathLike,
    *,
    gguf_file: PathLike | None = None,
    subfolder: PathLike | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Any:
    """A GGUF file's tokenizer, with its chat template, as one of transformers'. The file is named as for `load`."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"load_tokenizer takes a name or a path, not a {type(source).__name__}. Pass one.")
    path = gguf_path(Source(source, None, subfolder, revision, token, cache_dir, local_files_only), gguf_file)
    if path is None:
        raise ArgumentError(
            f"'{engine.printable(os.fspath(source))}' is not a GGUF file. Name one, if need be with gguf_file, or use "
            "transformers.AutoTokenizer."
        )
    return tokenizer_in(path)
