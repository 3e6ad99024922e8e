"""A model's folder: its JSON files and its checkpoint."""

import codecs
import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace._native import engine
from headrace.errors import CheckpointError
from headrace.origins import Origin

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
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4).startswith(_BYTE_ORDER_MARKS)
    return False


@contextlib.contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it if an editor left marks that other libraries' JSON readers refuse."""
    marked = [path for path in folder.glob("*.json") if path.is_file() and _has_byte_order_mark(path)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="headrace-") as clean:
        for path in folder.iterdir():
            if path in marked:
                data = path.read_bytes()
                Path(clean, path.name).write_bytes(data.decode(json.detect_encoding(data), "replace").encode())
            else:
                Path(clean, path.name).symlink_to(path.absolute())
        yield Path(clean)


def open_checkpoint(path: Path, variant: str | None = None) -> dict[str, Origin]:
    return {tensor.name: Origin.of_file(tensor) for tensor in engine.Checkpoint.open(path, variant or "").tensors}
