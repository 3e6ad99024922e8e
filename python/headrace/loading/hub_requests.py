"""Requests to the Hub, each with a limit on how long it may keep the caller waiting."""

import concurrent.futures
import dataclasses
import errno
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors

from headrace._native import engine
from headrace.errors import describe

Result = TypeVar("Result")

_RETRY_PAUSES_SECONDS = (1, 2, 4)
_LONGEST_PAUSE_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 20_000
_CACHE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def _cause(error: BaseException) -> BaseException:
    """huggingface_hub reports most failures to reach a file as its absence from the cache."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _response(error: BaseException) -> Any:
    return getattr(_cause(error), "response", None)


def _pause_after(error: Exception, attempt: int) -> float | None:
    """How long to wait before the next attempt, or None if there should be none."""
    if attempt >= len(_RETRY_PAUSES_SECONDS):
        return None
    if (response := _response(error)) is None:
        return 0 if attempt == 0 else None  # A connection may have been dropped or have stalled.
    if response.status_code not in (408, 429) and response.status_code < 500:
        return None
    asked = response.headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else _RETRY_PAUSES_SECONDS[attempt]


def _within(seconds: float, request: Callable[..., Result]) -> Result:
    """A client's timeout applies to each read, so it bounds neither a name look-up nor an answer that trickles in."""
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(request(timeout=seconds))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="headrace-hub", daemon=True).start()
    if not concurrent.futures.wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return outcome.result()


@dataclasses.dataclass
class Repository:
    """One revision of a model on the Hub, and its copy in huggingface_hub's cache."""

    name: str
    revision: str | None
    token: str | bool | None
    cache_dir: Path | None
    has_fallback: bool = False  # The cache can serve the caller, who should not be kept waiting for a failing Hub.

    def cached_file(self, path: str, commit: str | None = None) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, path, cache_dir=self.cache_dir, revision=commit or self.revision)
        return Path(found) if isinstance(found, str) else None

    def list_files(self) -> tuple[str, list[str]]:
        """The commit that the revision is now, and the paths of its files."""
        info = self._ask(functools.partial(hub.model_info, self.name, revision=self.revision, token=self.token))
        return info.sha or self.revision or constants.DEFAULT_REVISION, [each.rfilename for each in info.siblings or ()]

    def download(self, path: str, commit: str) -> Path:
        if cached := self.cached_file(path, commit):
            return cached
        # The download asks this too, but would go on asking for minutes.
        self.size_of(path, commit)
        options = {"revision": commit, "token": self.token, "cache_dir": self.cache_dir}
        return Path(self._retried(functools.partial(hub.hf_hub_download, self.name, path, **options), resumes=True))

    def size_of(self, path: str, commit: str) -> int:
        url = hub.hf_hub_url(self.name, path, revision=commit)
        return int(self._ask(functools.partial(hub.get_hf_file_metadata, url, token=self.token)).size or 0)

    def read(self, path: str, commit: str, offset: int, count: int) -> bytes:
        """Some bytes of a file, without the rest of it."""
        url = hub.hf_hub_url(self.name, path, revision=commit)
        headers = hub.utils.build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}

        def request(timeout: float) -> bytes:
            with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as reply:
                hub.utils.hf_raise_for_status(reply)
                # A mirror that knows no ranges sends the file from its start.
                data, skipped = bytearray(), 0 if reply.status_code == 206 else offset
                for part in reply.iter_bytes():
                    data += part[skipped:]
                    skipped = max(skipped - len(part), 0)
                    if len(data) >= count:
                        return bytes(data[:count])
            raise ConnectionError(f"the reply for '{path}' ends early")

        seconds = constants.HF_HUB_ETAG_TIMEOUT + count / _SLOWEST_BYTES_A_SECOND
        return self._retried(lambda: _within(seconds, request))

    def remember(self, snapshot: Path) -> None:
        """Points the revision at a snapshot that is complete. A download by commit does not do that itself."""
        revision = self.revision or constants.DEFAULT_REVISION
        reference = snapshot.parents[1] / "refs" / revision
        aside = reference.with_name(f".{reference.name}.{os.getpid()}.{threading.get_ident()}")
        try:
            if revision != snapshot.name and not (reference.exists() and reference.read_text() == snapshot.name):
                reference.parent.mkdir(parents=True, exist_ok=True)
                aside.write_text(snapshot.name)
                aside.replace(reference)
        except OSError:  # A cache that is shared and read-only still serves this load.
            if aside.exists():
                aside.unlink()

    def _ask(self, request: Callable[..., Result]) -> Result:
        seconds = constants.HF_HUB_ETAG_TIMEOUT / (2 if self.has_fallback else 1)
        return self._retried(lambda: _within(seconds, request))

    def _retried(self, request: Callable[[], Result], resumes: bool = False) -> Result:
        """A request that `resumes` has dealt with broken connections itself."""
        attempts = itertools.count()
        while True:
            try:
                return request()
            except Exception as error:  # Each HTTP library has its own exception classes.
                pause = _pause_after(error, next(attempts))
                if pause is None or self.has_fallback or (resumes and _response(error) is None):
                    raise
            time.sleep(pause)

    def explain(self, failure: Exception) -> tuple[str, str]:
        """What went wrong, as a clause, and the remedy, as a sentence."""
        error, status = _cause(failure), getattr(_response(failure), "status_code", None)
        log_in = "log in with 'hf auth login'"
        if isinstance(error, errors.GatedRepoError):
            return "it is a gated model", f"Accept its terms on the Hub, and {log_in}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self.revision!r}", "Check it on the Hub."
        if isinstance(error, errors.RepositoryNotFoundError):
            return "it is neither a folder nor a model on the Hub", f"Check the name, or {log_in} if it is private."
        if status in (401, 403):
            return f"the Hub refuses access (HTTP {status})", f"Check your token's permissions, or {log_in}."
        if status is not None and (status == 429 or status >= 500):
            return f"the Hub is {'busy' if status == 429 else 'failing'} (HTTP {status})", "Try again later."
        if isinstance(error, OSError) and error.errno in _CACHE_ERRORS:
            folder = engine.printable(str(self.cache_dir or constants.HF_HUB_CACHE))
            remedy = "Free some space or check its permissions, or choose another with cache_dir or HF_HOME."
            return f"the cache in {folder} cannot be written ({error.strerror})", remedy
        return f"it could not be fetched from the Hub ({describe(error)})", "Check the name and the connection."
