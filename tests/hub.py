"""A Hugging Face hub on loopback. In a test module: `from hub import hub  # noqa: F401`."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfApi, constants, file_download, hf_hub_url
from huggingface_hub.hf_api import api
from huggingface_hub.utils import _http

from infra.storage.hub_repos import pin_commits

PAGE = 3  # entries in a page of a listing


class Hub(ThreadingHTTPServer):
    """A repository is named as in its URL: owner/model, or datasets/owner/set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.gated, self.requests, self.waits = {}, {}, set(), [], []
        self.mirror = False  # like some mirrors, omit the error codes
        self.most_siblings = None  # in a repository's summary, which has no further pages
        self.trouble = lambda method, path: None  # or a status to answer with

    def push(self, repo, files, branch="main"):
        """Commit these changes to main's files; None deletes one."""
        old = self.commits.get((repo, self.refs.get((repo, "main"))), {})
        files = {name: body for name, body in (old | files).items() if body is not None}
        commit = self.refs[repo, branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repo, commit] = files
        return commit

    def new_process(self):
        pin_commits()
        self.requests.clear()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        if status := self.server.trouble(self.command, self.path):
            body, headers = b"", {}
        else:
            status, body, headers = self.answer()
        self.send_response(status)
        headers = {} if self.server.mirror and status != 200 else headers
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def answer(self):
        hub, url = self.server, urlsplit(self.path)
        parts = url.path.removeprefix("/api").removeprefix("/models").split("/")[1:]
        length = 3 if parts[0] == "datasets" else 2
        repo = "/".join(parts[:length])
        verb, revision, *rest = map(unquote, parts[length:] or ["revision", "main"])
        commit, name = hub.refs.get((repo, revision), revision), "/".join(rest)
        if (repo, "main") not in hub.refs:
            return 404 if hub.mirror else 401, b"", {"X-Error-Code": "RepoNotFound"}
        if repo in hub.gated and verb == "resolve" and name != "README.md":
            return 403, b"", {"X-Error-Code": "GatedRepo"}
        if (repo, commit) not in hub.commits:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        files, headers = hub.commits[repo, commit], {"X-Repo-Commit": commit}
        if verb == "revision":
            siblings = [{"rfilename": name} for name in sorted(files)[: hub.most_siblings]]
            return 200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode(), {}
        if verb == "tree":
            folders = sorted({name.rpartition("/")[0] for name in files} - {""})
            entries = [{"type": "directory", "path": x, "oid": "0"} for x in folders]
            entries += [
                {"type": "file", "path": x, "oid": "0", "size": len(files[x])} for x in files
            ]
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            if start + PAGE < len(entries):
                headers["Link"] = f'<{hub.url}{url.path}?cursor={start + PAGE}>; rel="next"'
            return 200, json.dumps(entries[start : start + PAGE]).encode(), headers
        if name not in files:
            return 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
        return 200, files[name], headers | {"ETag": hashlib.sha1(files[name]).hexdigest()}

    def log_message(self, *args):
        pass


def point_client(monkeypatch, url, folder):
    """Send all of the client's requests to `url`, and keep its caches in `folder`."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(folder / "hub-cache"),
        "HF_ASSETS_CACHE": str(folder / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # Copies that are made at import, the first only by older versions.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(api, "endpoint", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert hf_hub_url("a/b", "c").startswith(url) and HfApi().endpoint == url


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Empty caches, an empty working folder, and a client that notes its pauses and skips them."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_client(monkeypatch, server.url, tmp_path)
    monkeypatch.setattr(_http, "time", mock.Mock(wraps=time, sleep=server.waits.append))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def set_offline(value):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", value)
        getattr(_http, "reset_sessions", lambda: None)()  # before 1.0, a session is made offline
        server.new_process()

    server.set_offline = set_offline
    set_offline(False)
    yield server
    set_offline(False)
    server.stop()
