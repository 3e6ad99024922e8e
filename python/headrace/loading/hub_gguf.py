"""Finds one GGUF file in a folder or on the Hub, and downloads nothing but its parts."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from headrace._native import PathLike, engine, path_argument
from headrace.errors import ArgumentError, CheckpointError
from headrace.loading.hub import Source, names_in
from headrace.loading.hub_files import GGUF_PART, list_gguf_files

if TYPE_CHECKING:
    from headrace.loading.hub_requests import Repository


def _parts_of(name: str) -> list[str]:
    found = GGUF_PART.fullmatch(name)
    if not found or not 1 <= int(found["number"]) <= int(found["count"]):
        return [name]
    return [f"{found['stem']}-{number:05}-of-{found['count']}.gguf" for number in range(1, int(found["count"]) + 1)]


def _no_such_file(label: str, name: str, names: Iterable[str]) -> CheckpointError:
    choices = list_gguf_files(names)
    remedy = f"Give one of these as gguf_file: {choices}." if choices else "It has no GGUF files: leave gguf_file out."
    return CheckpointError(f"'{engine.printable(label)}' has no file '{engine.printable(name)}'. {remedy}")


@dataclasses.dataclass
class _GgufSource(Source):
    """Goes to the cache and the Hub as any source does, for a file in place of a folder."""

    file: str = ""

    def path(self) -> Path:
        if self.is_hub_name():
            if self._inside.is_absolute() or ".." in self._inside.parts:
                raise ArgumentError(
                    f"'{engine.printable(str(self._inside))}' is not inside a repository. Give gguf_file as the Hub "
                    "lists it, or give the path of a local file alone."
                )
            return self._from_hub(os.fspath(self.name))
        folder = path_argument(self.name) / (self.subfolder or "")
        if not folder.is_dir():
            raise CheckpointError(
                f"'{engine.printable(str(folder))}' is not a folder. Give the folder that holds gguf_file, or the "
                "file's path alone."
            )
        if not (folder / self.file).is_file():
            raise _no_such_file(str(folder), self.file, names_in(folder))
        return folder / _parts_of(self.file)[0]

    @property
    def _inside(self) -> PurePosixPath:
        return PurePosixPath(self.subfolder or "", self.file)

    def _download(self, repository: "Repository", commit: str, paths: Iterable[str]) -> Path:
        listed, parts = set(paths), _parts_of(str(self._inside))
        if str(self._inside) not in listed:
            folder = PurePosixPath(self.subfolder or "")
            names = (str(path.relative_to(folder)) for path in map(PurePosixPath, listed) if folder in path.parents)
            raise _no_such_file(str(repository.name / folder), self.file, names)
        if lacking := next((part for part in parts if part not in listed), None):
            raise CheckpointError(
                engine.printable(f"{repository.name} lacks '{lacking}', one of {len(parts)} parts. Tell its authors.")
            )
        first, *_ = (repository.download(part, commit) for part in parts)
        repository.remember(self._snapshot_of(first))
        return first

    def _complete_in_cache(self, repository: "Repository") -> Path | None:
        parts = _parts_of(str(self._inside))
        first = repository.cached_file(parts[0])
        for part in parts:
            if first is None or not first.with_name(PurePosixPath(part).name).is_file():
                raise CheckpointError(f"'{engine.printable(part)}' has not been downloaded")
        return first

    def _may_lack_side_files(self, folder: Path) -> bool:
        return False


def locate_gguf(
    source: PathLike,
    gguf_file: PathLike,
    *,
    subfolder: PathLike | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Path:
    """The local path of `gguf_file`, or of its first part, in the folder or the Hub repository `source`.

    The other parts lie beside that path, but not beside its target if it is a link, as it is in the Hub's cache.
    """
    name = os.fspath(gguf_file) if isinstance(gguf_file, str | os.PathLike) else None
    if not name or not isinstance(name, str):
        raise ArgumentError(f"gguf_file takes a file's name, such as 'model-Q4_K_M.gguf', not {gguf_file!r}.")
    return _GgufSource(source, None, subfolder, revision, token, cache_dir, local_files_only, file=name).path()


def gguf_path(source: Source, gguf_file: PathLike | None) -> Path | None:
    """The local GGUF file that these name. None if they name another kind of checkpoint."""
    path = path_argument(source.name)
    if gguf_file is None and path.suffix == ".gguf" and not path.exists():
        raise CheckpointError(
            f"'{engine.printable(os.fspath(source.name))}' does not exist. Check the path. For a file on the Hub, give "
            "its repository, and its name as gguf_file= or --gguf-file."
        )
    if gguf_file is None and not engine.is_gguf_file(path):
        return None
    if source.variant:
        raise ArgumentError("A GGUF file has no variants. Leave the variant out, and name the file that you mean.")
    if gguf_file is None:
        return path
    return locate_gguf(
        source.name,
        gguf_file,
        subfolder=source.subfolder,
        revision=source.revision,
        token=source.token,
        cache_dir=source.cache_dir,
        local_files_only=source.local_files_only,
    )
