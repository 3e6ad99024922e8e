"""Makes the native program's requests to the Hub. Its questions, from cli/hub.cpp, are lines of JSON."""

import json
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from huggingface_hub import constants, errors

from headrace._native import engine
from headrace.commands.entry import Arguments, main, say
from headrace.errors import CheckpointError, HeadraceError
from headrace.loading.hub import names_in
from headrace.loading.hub_files import ADAPTER_CONFIG, CONFIG, MODEL_INDEX
from headrace.loading.hub_requests import Repository

_AT_ONCE = 8
# The engine's first read of a safetensors file, and the longest header that it takes.
_FIRST_BYTES, _LONGEST_HEADER = 256, 100_000_000


def _describes_the_model(name: str) -> bool:
    is_configuration = engine.classify_side_file(PurePosixPath(name).name) == engine.SideFile.configuration
    return is_configuration or name == MODEL_INDEX or (".index." in name and name.endswith(".json"))


class StandInFolder:
    """It has a link for each of the repository's files that is in the cache, and an empty file for each other one."""

    def __init__(self, root: Path, repository: Repository) -> None:
        self.repository, self._folder = repository, root / repository.name
        self._commit, self._starts = "", dict[str, bytes]()

    def _in_cache(self, gguf_file: str) -> tuple[str, list[str]] | None:
        for name in filter(None, (gguf_file, MODEL_INDEX, CONFIG, ADAPTER_CONFIG)):
            if path := self.repository.cached_file(name):
                snapshot = path.parents[len(PurePosixPath(name).parts) - 1]
                return snapshot.name, names_in(snapshot)
        return None

    def _listing(self, gguf_file: str) -> tuple[str, list[str]]:
        try:
            cached = self._in_cache(gguf_file)
        except errors.HFValidationError:
            raise CheckpointError("No model on the Hub could have that name either. Check it.") from None
        if constants.HF_HUB_OFFLINE and cached is None:
            raise CheckpointError("Nor is it in the Hub's cache, and HF_HUB_OFFLINE is set. Check the name.")
        self.repository.has_fallback = cached is not None
        try:
            return cached if cached and constants.HF_HUB_OFFLINE else self.repository.list_files()
        except Exception as error:  # Each HTTP library has its own exception classes.
            if cached is None:
                raise
            problem, _ = self.repository.explain(error)
            say(f"warning: Only the cached files are known, and may be out of date: {problem}.")
            return cached
        finally:
            self.repository.has_fallback = False

    def lay_out(self, gguf_file: str) -> None:
        self._commit, listed = self._listing(gguf_file)
        names = [name for name in listed if not name.startswith("/") and ".." not in PurePosixPath(name).parts]
        self._folder.mkdir(parents=True)
        for name in names:
            (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            cached = self.repository.cached_file(name, self._commit)
            path.symlink_to(cached.absolute()) if cached else path.touch()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(self._fetch, filter(_describes_the_model, names)))

    def _fetch(self, name: str) -> Path:
        cached = self.repository.download(name, self._commit).absolute()
        (self._folder / name).unlink()
        (self._folder / name).symlink_to(cached)
        return cached

    def _name_of(self, path: str) -> str:
        return str(PurePosixPath(path).relative_to(self.repository.name))

    def download(self, paths: list[str]) -> None:
        names = [self._name_of(path) for path in paths]
        first, *_ = map(self._fetch, names)
        self.repository.remember(first.parents[len(PurePosixPath(names[0]).parts) - 1])

    def _examine(self, path: str) -> int:
        size = self.repository.size_of(name := self._name_of(path), self._commit)
        if name.endswith(".safetensors") and size > _FIRST_BYTES:
            start = self.read(path, 0, _FIRST_BYTES)
            end = 8 + int.from_bytes(start[:8], "little")
            is_sound = _FIRST_BYTES < end <= min(size, _LONGEST_HEADER)
            self._starts[path] = start + (self.read(path, _FIRST_BYTES, end - _FIRST_BYTES) if is_sound else b"")
        return size

    def examine(self, paths: list[str]) -> list[int]:
        """Their sizes. It also fetches their headers, many at a time."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(self._examine, paths))

    def read(self, path: str, offset: int, count: int) -> bytes:
        known = self._starts.get(path, b"")[offset : offset + count]
        return known if len(known) == count else self.repository.read(self._name_of(path), self._commit, offset, count)


def _answer(folder: StandInFolder, root: str, question: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    if "open" in question:
        folder.lay_out(question["gguf_file"])
        return {"folder": root}, b""
    if "examine" in question:
        return {"sizes": folder.examine(question["examine"])}, b""
    if "download" in question:
        folder.download(question["download"])
        return {}, b""
    return {}, folder.read(question["read"], question["offset"], question["bytes"])


def answer_questions(_: Arguments, output: TextIO) -> int:
    # After Ctrl-C the folder is removed, and the threads' requests are not waited for.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder = None
    try:
        with tempfile.TemporaryDirectory(prefix="headrace-") as root:
            for question in map(json.loads, sys.stdin):
                folder = folder or StandInFolder(
                    Path(root), Repository(question["open"], question["revision"] or None, None, None)
                )
                try:
                    answer, data = _answer(folder, root, question)
                except HeadraceError as error:
                    answer, data = {"error": str(error)}, b""
                except Exception as error:  # Each HTTP library has its own exception classes.
                    problem, remedy = folder.repository.explain(error)
                    answer, data = {"error": f"It cannot be downloaded: {problem}. {remedy}"}, b""
                output.buffer.write(json.dumps(answer).encode() + b"\n" + data)
                output.flush()
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    # The program waits for this process, and PyTorch takes half a second to unload.
    os._exit(0)


if __name__ == "__main__":
    sys.exit(main(answer_questions))
