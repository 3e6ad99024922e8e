"""The JSON files in a model's folder."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace._native import engine
from headrace.errors import CheckpointError


def read_json_object(path: Path) -> dict[str, Any]:
    label = engine.printable(str(path))
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{label} is missing. Give the folder that the model was saved to.") from None
    except OSError as error:
        raise CheckpointError(f"{label} cannot be read: {error.strerror}. Check the file.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{label} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{label} does not hold a JSON object. Correct it, or download it again.")
    return value


def _as_utf8(path: Path) -> bytes | None:
    """The text of a file that an editor saved with a byte order mark, or None if there is nothing to mend."""
    if not path.is_file():
        return None
    # A file that cannot be read or decoded is left for the library that wants it to refuse.
    with contextlib.suppress(OSError, UnicodeError), path.open("rb") as file:
        start = file.read(4)
        if (encoding := json.detect_encoding(start)) != "utf-8":
            return (start + file.read()).decode(encoding).encode()
    return None


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(engine.without_quantization(json.dumps(config)))
    return plain


def for_ordinary_layers(config: dict[str, Any], declared: engine.Quantization | None) -> dict[str, Any]:
    """Without a declaration that the model's library would act on. Any other may be meant for the model's own code."""
    return without_quantization(config) if declared is not None and declared.is_binding else config


@contextlib.contextmanager
def clean_view(
    folder: Path, pending: dict[str, Path] | None = None, config: dict[str, Any] | None = None
) -> Iterator[Path]:
    """The folder, or a stand-in that other libraries can read.

    They find `pending` files in place there, no byte order marks, and a path that is UTF-8, as tokenizers requires.
    `config` takes the place of what config.json holds.
    """
    paths = {path.name: path for path in folder.iterdir()} | (pending or {})
    mended = {name: _as_utf8(path) for name, path in paths.items() if name.endswith((".json", ".jinja"))}
    if config is not None:
        mended["config.json"] = json.dumps(config).encode()
    if not any(mended.values()) and not pending and engine.printable(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="headrace-") as clean:
        for name, path in paths.items():
            if text := mended.get(name):
                Path(clean, name).write_bytes(text)
            else:
                Path(clean, name).symlink_to(path.absolute())
        yield Path(clean)
