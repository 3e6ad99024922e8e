"""Turns a Hub name into a local folder, downloading only the files that are needed."""

import dataclasses
import os
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from headrace._native import PathLike, engine, path_argument
from headrace.errors import CheckpointError, HeadraceError, PipelineFoundError
from headrace.loading.files import read_json_object
from headrace.loading.hub_files import ADAPTER_CONFIG, CONFIG, MODEL_INDEX, gather

if TYPE_CHECKING:
    from headrace.loading.hub_requests import Repository


def names_in(folder: Path) -> list[str]:
    """The files of a snapshot, without links whose targets have been cleared from the cache."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@dataclasses.dataclass
class Source:
    name: PathLike
    variant: str | None = None
    subfolder: PathLike | None = None
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: PathLike | None = None
    local_files_only: bool = False
    trust_remote_code: bool = False
    with_tokenizer: bool = False
    with_processor: bool = False

    def hub_options(self) -> dict[str, Any]:
        """As the libraries' own loaders take them."""
        return {"token": self.token, "cache_dir": self.cache_dir, "local_files_only": self.local_files_only}

    def folder(self) -> Path:
        if self.is_hub_name():
            return self._from_hub(os.fspath(self.name))
        folder = path_argument(self.name) / (self.subfolder or "")
        if not folder.is_dir():
            raise CheckpointError(
                f"'{engine.printable(str(folder))}' is not a folder. Give the folder that holds config.json."
            )
        return folder

    def fetch_tokenizer(self, folder: Path) -> Path:
        """For the folder that a Hub name gave. The files come from the same commit as its weights did."""
        return dataclasses.replace(self, with_tokenizer=True, revision=self._snapshot_of(folder).name).folder()

    def is_hub_name(self) -> bool:
        """Raises if the name can only be a path, and nothing is there."""
        path, text = path_argument(self.name), os.fspath(self.name)
        if text and os.path.lexists(path):
            return False
        if not isinstance(self.name, str) or text.startswith((".", "/", "~")) or text.count("/") > 1 or not text:
            raise CheckpointError(f"'{engine.printable(text)}' does not exist. Check the path.")
        return True

    @property
    def _inside(self) -> PurePosixPath:
        return PurePosixPath(self.subfolder or "")

    def _snapshot_of(self, folder: Path) -> Path:
        return Path(*folder.parts[: len(folder.parts) - len(self._inside.parts)])

    def _from_hub(self, name: str) -> Path:
        from huggingface_hub import constants, errors

        from headrace.loading.hub_requests import Repository

        label = f"'{engine.printable(name)}'"
        cache_dir = None if self.cache_dir is None else path_argument(self.cache_dir)
        repository = Repository(name, self.revision, self.token, cache_dir)
        cached, state = None, "is not in the cache"
        try:
            cached = self._complete_in_cache(repository)
        except errors.HFValidationError:
            raise CheckpointError(f"{label} is neither a folder nor a model on the Hub. Check the name.") from None
        except PipelineFoundError:
            raise
        except (OSError, ValueError) as error:
            state = f"cannot be loaded from the cache ({str(error).rstrip('.')})"
        if self.local_files_only or constants.HF_HUB_OFFLINE:
            if cached is None:
                raise CheckpointError(
                    f"{label} is not a folder, {state}, and downloads are turned off. Check the name, or load it once "
                    "without local_files_only and HF_HUB_OFFLINE."
                )
            return cached
        repository.has_fallback = cached is not None and not self._may_lack_side_files(cached)
        commit = None
        try:
            commit, paths = repository.list_files()
            return self._download(repository, commit, paths)
        except HeadraceError:
            raise
        except Exception as error:  # Each HTTP library has its own exception classes.
            problem, remedy = repository.explain(error)
            # If the Hub has just listed the cached commit, what failed is a file that this snapshot needs and lacks.
            if cached is None or self._snapshot_of(cached).name == commit:
                raise CheckpointError(f"{label} cannot be downloaded: {problem}. {remedy}") from error
        warnings.warn(f"{label} is loaded from the cache, and may be out of date: {problem}.", stacklevel=4)
        return cached

    def _kinds(self) -> list[engine.SideFile]:
        optional = {engine.SideFile.tokenizer: self.with_tokenizer, engine.SideFile.code: self.trust_remote_code}
        optional[engine.SideFile.processor] = self.with_processor
        return [engine.SideFile.configuration, *(kind for kind, wanted in optional.items() if wanted)]

    def _download(self, repository: "Repository", commit: str, paths: Iterable[str]) -> Path:
        """Every file comes from one commit, whatever is pushed meanwhile."""
        inside = self._inside
        names = [str(path.relative_to(inside)) for path in map(PurePosixPath, paths) if inside in path.parents]
        label = Path(repository.name, inside)

        def fetch(name: str) -> Path:
            if name not in names:
                raise CheckpointError(engine.printable(f"{label} lacks '{name}', which it needs. Tell its authors."))
            return repository.download(str(inside / name), commit)

        folder = gather(label, names, fetch, self.variant or "", self._kinds())
        repository.remember(self._snapshot_of(folder))
        return folder

    def _complete_in_cache(self, repository: "Repository") -> Path | None:
        """None if the cache knows nothing of the revision. Raises if a download would not have stopped there."""
        found = (repository.cached_file(str(self._inside / name)) for name in (CONFIG, ADAPTER_CONFIG, MODEL_INDEX))
        if (folder := next((path.parent for path in found if path), None)) is None:
            return None

        def fetch(name: str) -> Path:
            if not (folder / name).is_file():
                raise CheckpointError(f"'{engine.printable(name)}' has not been downloaded")
            return folder / name

        return gather(Path(repository.name, self._inside), names_in(folder), fetch, self.variant or "", self._kinds())

    def _may_lack_side_files(self, folder: Path) -> bool:
        """An earlier load need not have asked for the tokenizer or the code."""
        kinds = {engine.classify_side_file(name) for name in names_in(folder)}
        if self.with_tokenizer and engine.SideFile.tokenizer not in kinds:
            return True
        if self.with_processor and engine.SideFile.processor not in kinds:
            return True
        needs_code = (folder / CONFIG).exists() and "auto_map" in read_json_object(folder / CONFIG)
        return self.trust_remote_code and needs_code and engine.SideFile.code not in kinds
