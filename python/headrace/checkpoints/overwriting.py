"""Letting `torch.save` write over a pickle that a model streams from, as programs do after `from_pretrained`.

It would empty the file first, and so lose the weights that it is about to write. It gets a new file of that name
instead, while the model goes on reading the old one.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch

from headrace._native import engine
from headrace.errors import CheckpointError

# The device and the inode of each file.
_streamed: set[tuple[int, int]] = set()


def _is_open(status: os.stat_result) -> bool:
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # It may have been closed since it was listed.
            if os.path.samestat(descriptor.stat(), status):
                return True
    return False


def _make_way(name: str) -> None:
    path = Path(name).resolve()
    status = path.stat()
    if (status.st_dev, status.st_ino) not in _streamed or not os.access(path, os.W_OK) or not _is_open(status):
        return
    try:
        path.unlink()
    except PermissionError as error:
        raise CheckpointError(
            f"A model streams from {engine.printable(str(path))}, and its folder takes no new file, so writing it "
            "would lose the weights. Save to another folder."
        ) from error
    path.touch(status.st_mode)


@functools.cache
def _wrap_writer() -> None:
    writer: Any = torch.serialization._open_zipfile_writer_file
    original = writer.__init__

    def open_anew(self: Any, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _make_way(name)
        original(self, name)

    writer.__init__ = open_anew


def keep_from_torch_save(path: Path) -> None:
    """For a file that has been opened to stream from."""
    status = path.stat()
    _streamed.add((status.st_dev, status.st_ino))
    _wrap_writer()
