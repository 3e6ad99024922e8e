"""Which of a repository's files a load needs."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from headrace._native import engine
from headrace.errors import CheckpointError, PipelineFoundError
from headrace.loading.files import clean_view, read_json_object

CONFIG = "config.json"
MODEL_INDEX = "model_index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = re.compile(r"(?!adapter_)[^/]*(\.safetensors|\.index[^/]*\.json|pytorch_model[^/]*\.bin)")
GGUF_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")
_MOST_FILES_LISTED = 40


def list_gguf_files(names: Iterable[str]) -> str:
    """The GGUF files among `names`, for a message. A split file is named by its first part."""
    files = sorted(name for name in names if name.lower().endswith(".gguf"))
    files = [name for name in files if not (part := GGUF_PART.fullmatch(name)) or int(part["number"]) == 1]
    rest = f" and {len(files) - _MOST_FILES_LISTED} more" if len(files) > _MOST_FILES_LISTED else ""
    return engine.printable(", ".join(files[:_MOST_FILES_LISTED])) + rest


def has_own_weights(folder: Path, names: Collection[str]) -> bool:
    """Whether a folder with an adapter holds a model too, and not merely a copy of its base model's configuration."""
    if CONFIG not in names:
        return False
    weights = (name for name in names if engine.classify_side_file(name) == engine.SideFile.none)
    return any(map(_WEIGHTS.fullmatch, weights)) or "transformers_weights" in read_json_object(folder / CONFIG)


def _extra_files(folder: Path, names: Collection[str], trust_remote_code: bool) -> list[str]:
    """The further files of weights that the configuration's class asks for."""
    known = [name for name in names if engine.classify_side_file(name) == engine.SideFile.extra_weights]
    usual = (engine.TRANSFORMERS_STEM, engine.DIFFUSERS_STEM, "adapter_model")
    if not any(name.endswith(".safetensors") and not name.startswith(usual) for name in names):
        return known
    from transformers import AutoConfig

    # Building the model says what is wrong with a configuration that transformers cannot read.
    with contextlib.suppress(Exception), clean_view(folder) as clean:
        asked = getattr(type(AutoConfig.from_pretrained(clean, trust_remote_code=trust_remote_code)), "extra_files", ())
        return [*known, *(name for name in asked if name in names)]
    return known


def _entry_of(label: Path, config: dict[str, Any], names: list[str], variant: str) -> tuple[str, bool]:
    """The file that opens the checkpoint, and whether it is an index."""
    own = config.get("transformers_weights")
    if isinstance(own, str) and not variant:
        if own not in names:
            raise CheckpointError(
                engine.printable(f"{label} lacks '{own}', which its config.json names as the weights. Check the model.")
            )
        return own, own.endswith(".json")
    beside = [name for name in names if "/" not in name]
    is_diffusers = "_class_name" in config and any(name.startswith(engine.DIFFUSERS_STEM) for name in beside)
    entry = engine.choose_checkpoint(label, beside, variant, engine.DIFFUSERS_STEM if is_diffusers else "")
    return entry.path.name, entry.is_index


def refuse_pipeline(label: Path, names: list[str]) -> None:
    if MODEL_INDEX in names:
        raise PipelineFoundError(
            f"{engine.printable(str(label))} is a diffusers pipeline, not one model. Choose a subfolder, such as "
            "'unet' or 'transformer'."
        )


def _refuse_without_config(label: Path, names: list[str], variant: str) -> None:
    # The engine has better words for a repository with no weights that it can read.
    engine.choose_checkpoint(label, [name for name in names if "/" not in name], variant)
    raise CheckpointError(
        f"{engine.printable(str(label))} has no {CONFIG} to build a model from. Choose a subfolder that has one, or "
        "download the weights and give them to stream."
    )


def refuse_only_gguf(label: Path, names: list[str]) -> None:
    """Such a repository may have a copy of the original's config.json."""
    has_other_weights = any(name.endswith((".safetensors", ".bin")) for name in names)
    if not has_other_weights and (choices := list_gguf_files(names)):
        raise CheckpointError(
            f"{engine.printable(str(label))} has its weights in GGUF files. Choose one with gguf_file= or --gguf-file: "
            f"{choices}."
        )


def gather(
    label: Path, names: list[str], fetch: Callable[[str], Path], variant: str, kinds: Collection[engine.SideFile]
) -> Path:
    """Fetches the checkpoint, an adapter and the side files of these `kinds`, and returns the folder that they are in.

    `names` are relative to that folder. The files that a model may lack come first, so that a download which was cut
    short lacks one that the others name, and cannot pass for complete.
    """
    refuse_only_gguf(label, names)
    has_adapter = ADAPTER_CONFIG in names
    if CONFIG not in names and not has_adapter:
        refuse_pipeline(label, names)
        _refuse_without_config(label, names, variant)
    folder = fetch(ADAPTER_CONFIG if has_adapter else CONFIG).parent
    for name in names:
        if engine.classify_side_file(name) in kinds:
            fetch(name)
    if not has_adapter or has_own_weights(folder, names):
        extras = _extra_files(folder, names, engine.SideFile.code in kinds)
        others = [name for name in names if name not in extras and name not in ADAPTER_WEIGHTS]
        entry, is_index = _entry_of(label, read_json_object(folder / CONFIG), others, variant)
        shards = [shard.file_name for shard in engine.read_index(fetch(entry))] if is_index else []
        engine.check_quantization(folder, str(label))
        for name in [*extras, *(str(PurePosixPath(entry).with_name(shard)) for shard in shards), entry]:
            fetch(name)
    if has_adapter:
        fetch(next((name for name in ADAPTER_WEIGHTS if name in names), ADAPTER_WEIGHTS[0]))
    return folder
