"""Turns a Hub name into a local folder, downloading only the files that are needed."""

import dataclasses
import fnmatch
import os
from pathlib import Path, PurePosixPath
from typing import Any

from headrace._native import engine
from headrace.errors import CheckpointError, describe

_SMALL_FILES = ("config.json", "generation_config.json")


@dataclasses.dataclass
class Source:
    name: str | os.PathLike[str]
    variant: str | None = None
    subfolder: str | os.PathLike[str] | None = None
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    trust_remote_code: bool = False

    def folder(self, also: tuple[str, ...] = ()) -> Path:
        """`also` are patterns for further files to download."""
        path = Path(self.name).expanduser()
        text = os.fspath(self.name)
        if not (text and os.path.lexists(path)):
            if not isinstance(self.name, str) or text.startswith((".", "/", "~")) or text.count("/") > 1 or not text:
                raise CheckpointError(f"'{engine.printable(text)}' does not exist. Check the path.")
            path = self._download(text, also)
        folder = path / (self.subfolder or "")
        if not folder.is_dir():
            raise CheckpointError(
                f"'{engine.printable(str(folder))}' is not a folder. Give the folder that holds config.json."
            )
        return folder

    def _download(self, name: str, also: tuple[str, ...]) -> Path:
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        label = f"'{engine.printable(name)}'"
        options = {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}
        try:
            if not (self.local_files_only or constants.HF_HUB_OFFLINE):
                return self._download_from(hub, name, also, options)
            problem = "downloads are turned off"
        except errors.GatedRepoError:
            raise CheckpointError(
                f"{label} is a gated model. Accept its terms on the Hub, and log in with 'hf auth login'."
            ) from None
        except errors.RevisionNotFoundError:
            raise CheckpointError(f"{label} has no revision {self.revision!r}. Check it on the Hub.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise CheckpointError(
                f"{label} is neither a folder nor a model on the Hub. Check the name, or log in with 'hf auth login' "
                "if the model is private."
            ) from None
        except CheckpointError:
            raise
        except Exception as error:  # Each HTTP library has its own.
            problem = f"it could not be fetched from the Hub ({describe(error)})"
        config = str(PurePosixPath(self.subfolder or "", "config.json"))
        cached = hub.try_to_load_from_cache(name, config, cache_dir=self.cache_dir, revision=self.revision)
        if not isinstance(cached, str):
            raise CheckpointError(
                f"{label} is not a folder, is not in the cache, and {problem}. Check the name and the connection."
            )
        return Path(cached).parents[config.count("/")]

    def _download_from(self, hub: Any, name: str, also: tuple[str, ...], options: dict[str, Any]) -> Path:
        info = hub.model_info(name, revision=self.revision, token=self.token)
        inside = PurePosixPath(self.subfolder or "")
        paths = [PurePosixPath(sibling.rfilename) for sibling in info.siblings]
        names = [path.name for path in paths if path.parent == inside]
        entry = engine.choose_checkpoint(Path(name, inside), names, self.variant or "")

        def fetch(file_name: str) -> Path:
            return Path(hub.hf_hub_download(name, str(inside / file_name), **options))

        patterns = (*_SMALL_FILES, *also, *(("*.py",) if self.trust_remote_code else ()))
        for file_name in names:
            if any(fnmatch.fnmatchcase(file_name, pattern) for pattern in patterns):
                fetch(file_name)
        chosen = fetch(entry.path.name)
        for shard in engine.read_index(chosen) if entry.is_index else ():
            fetch(shard.file_name)
        return chosen.parents[len(inside.parts)]
