"""A Hub on loopback that serves models from memory, and fails when it is told to. It accepts no uploads."""

import collections
import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
import urllib.parse

from huggingface_hub import constants

STALL, TRICKLE, DROP = "stall", "trickle", "drop"


class MockHub(http.server.ThreadingHTTPServer):
    """`fault(method, file)` returns None, an HTTP status, STALL, TRICKLE or DROP. A listing's file is ""."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []
        self.fault = lambda method, file: None
        self.knows_ranges, self.sent = True, collections.Counter()  # The bytes of each file.
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, files, branch="main"):
        """Makes a commit of exactly these files, from their paths to their bytes, and returns its hash."""
        commit = hashlib.sha1(f"{len(self.commits)}".encode()).hexdigest()
        self.commits[name, commit], self.branches[name, branch] = dict(files), commit
        return commit

    def replace_real_hub(self, monkeypatch, cache):
        """Also shortens the pauses between attempts."""
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", self.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        sleep = time.sleep
        monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds / 1000))

    def downloaded(self):
        return {file for method, file in self.requests if method == "GET" and file}

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/([^/]+))?()", path)
        if not (found := found or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return self._send(404)
        name, revision, file = (urllib.parse.unquote(part or "") for part in found.groups())
        hub.requests.append((self.command, file))
        if (fault := hub.fault(self.command, file)) is not None:
            return self._fail(fault)
        if not any(known == name for known, _ in hub.commits):
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get((name, revision or "main"), revision)
        if (files := hub.commits.get((name, commit))) is None:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": commit} for x in files]
            return self._send(200, json.dumps(tree).encode())
        if not file:
            listing = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self._send(200, json.dumps(listing).encode())
        if file not in files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = hashlib.sha256(files[file]).hexdigest()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if hub.knows_ranges else None
        body = files[file][int(span[1]) : int(span[2]) + 1] if span else files[file]
        hub.sent[file] += len(body) if self.command == "GET" else 0
        return self._send(206 if span else 200, body, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'})

    do_HEAD = do_GET

    def _fail(self, fault):
        if fault == STALL:
            self.server.closing.wait()
        elif fault == TRICKLE:
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while not self.server.closing.wait(0.05):
                    self.wfile.write(b".")
        elif fault != DROP:
            self._send(fault, headers={"Retry-After": "0"})

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(OSError):
                self.wfile.write(body)
