"""The tokenizer beside a model, opened when it is first needed."""

import dataclasses
import weakref
from pathlib import Path
from typing import Any

from headrace._native import engine
from headrace.errors import CheckpointError, HeadraceError, describe
from headrace.loading.adapters import has_tokenizer
from headrace.loading.files import clean_view
from headrace.loading.from_file import tokenizer_in
from headrace.loading.hub import Source


@dataclasses.dataclass
class Home:
    """Where a model came from."""

    source: Source
    path: Path | None = None  # Its folder or its GGUF file.
    adapter: Path | None = None
    lacks_tokenizer: bool = False  # It is on the Hub, and was not downloaded with the weights.
    tokenizer: Any = None
    is_missing: bool = False


# They are kept apart from the models, which would take a source's access token along when they are pickled.
_homes: weakref.WeakKeyDictionary[Any, Home] = weakref.WeakKeyDictionary()


def note_home(model: Any, source: Source, path: Path, adapter: Path | None) -> None:
    lacks_tokenizer = path.is_dir() and source.is_hub_name() and not source.with_tokenizer
    _homes[model] = Home(source, path.absolute(), adapter.absolute() if adapter else None, lacks_tokenizer)


def home_of(model: Any) -> Home | None:
    """A model that transformers loaded or built knows only a name, under which nothing is downloaded."""
    model = vars(model).get("_orig_mod", model)
    if model not in _homes and (name := getattr(model, "name_or_path", None)):
        _homes[model] = Home(Source(name, local_files_only=True, with_tokenizer=True))
    return _homes.get(model)


def _open(home: Home) -> Any:
    import transformers

    if home.adapter and has_tokenizer(home.adapter):
        folder = home.adapter
    elif home.path and home.path.is_file():
        return tokenizer_in(home.path)
    elif home.path:
        folder = home.source.fetch_tokenizer(home.path) if home.lacks_tokenizer else home.path
    else:
        folder = home.source.folder()
    label, remedy = engine.printable(str(folder)), "Save the model's tokenizer into the same folder."
    try:
        with clean_view(folder) as clean:
            trusted = home.source.trust_remote_code
            tokenizer = transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=trusted)
    except Exception as error:
        raise CheckpointError(f"No tokenizer can be read from {label} ({describe(error)}). {remedy}") from error
    # Without its files, a tokenizer class comes back with special tokens only.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError(f"{label} holds no tokenizer. {remedy}")
    return tokenizer


def tokenizer_of(model: Any, required: bool = True) -> Any:
    """None if there is none and none is required."""
    home = home_of(model)
    try:
        if home is None:
            raise CheckpointError("The model comes from no folder, so no tokenizer lies beside it. Pass tokenizer=.")
        if home.tokenizer is None and (required or not home.is_missing):
            home.is_missing = True
            home.tokenizer = _open(home)
    except HeadraceError:
        if required:
            raise
    return home and home.tokenizer


def processor_of(model: Any) -> Any:
    """What prepares a vision-language model's inputs. Its source was given `with_processor`."""
    import transformers

    home = _homes[model]
    assert home.path is not None
    label = engine.printable(str(home.path))
    try:
        with clean_view(home.path) as clean:
            processor = transformers.AutoProcessor.from_pretrained(
                clean, trust_remote_code=home.source.trust_remote_code
            )
    except Exception as error:
        remedy = "Save the model's processor into the same folder, and install what it needs."
        raise CheckpointError(f"No processor can be read from {label} ({describe(error)}). {remedy}") from error
    if not hasattr(processor, "image_processor"):
        raise CheckpointError(f"{label} holds no processor for pictures. Save the model's into the same folder.")
    return processor
