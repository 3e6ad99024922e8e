"""The JSON files in a model's folder."""

import codecs
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace._native import engine
from headrace.errors import CheckpointError

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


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


def _has_byte_order_mark(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_BYTE_ORDER_MARKS)


@contextlib.contextmanager
def clean_view(folder: Path, pending: dict[str, Path] | None = None) -> Iterator[Path]:
    """The folder, or a stand-in where other libraries find `pending` files in place and no byte order marks."""
    paths = {path.name: path for path in folder.iterdir()} | (pending or {})
    marked = {name for name, path in paths.items() if name.endswith(".json") and _has_byte_order_mark(path)}
    if not marked and not pending:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="headrace-") as clean:
        for name, path in paths.items():
            if name in marked:
                data = path.read_bytes()
                Path(clean, name).write_bytes(data.decode(json.detect_encoding(data), "replace").encode())
            else:
                Path(clean, name).symlink_to(path.absolute())
        yield Path(clean)
