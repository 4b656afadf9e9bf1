"""Finding files in folders, in fsspec stores and on a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from huggingface_hub import constants

import infra.storage.model_files
from infra.errors import UsageError
from infra.storage.model_files import ModelFiles

CONFIG = b'{"model_type": "llama"}'


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as owner/model. Like some mirrors, it may omit the error codes."""

    def do_HEAD(self):
        server = self.server
        server.requests.append((self.command, self.path))
        repo, _, rest = self.path[1:].partition("/resolve/")
        body = server.files.get(rest.partition("/")[2])
        headers = {"X-Repo-Commit": hashlib.sha1(repr(server.files).encode()).hexdigest()}
        if server.down:
            status, code = 503, "Down"
        elif repo == "owner/gated":
            status, code = 401, "GatedRepo"
        elif repo != "owner/model":
            status, code = 404, "RepoNotFound"
        elif body is None:
            status, code = 404, "EntryNotFound"
        else:
            status, code = 200, None
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        if code:
            body, headers = b"", {} if server.mirror else headers | {"X-Error-Code": code}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def new_process():
    infra.storage.model_files._from_hub.cache_clear()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Every test here has empty caches, and a hub that is not the real one."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {"config.json": CONFIG, "a.txt": b"one", "b.txt": b"unused"}
    server.requests, server.mirror, server.down = [], False, False
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    new_process()
    yield server
    new_process()
    server.shutdown()
    server.server_close()


def refusal(name, filename="config.json"):
    with pytest.raises(UsageError) as caught:
        ModelFiles(str(name)).read_json(filename)
    assert str(name) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def test_a_folder_is_read_in_place_under_any_spelling_and_wins_over_the_hub(
    tmp_path, hub, monkeypatch
):
    folder = tmp_path / "owner/model"
    folder.mkdir(parents=True)
    (folder / "a.txt").write_text("local")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ["owner/model", "owner/model/", "~/owner/model", str(folder), f"file://{folder}"]:
        files = ModelFiles(name)
        assert files.name == name and files.find("a.txt").samefile(folder / "a.txt")
        assert files.find("b.txt") is None and files.read_json("b.json") is None
    assert not hub.requests


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "x.json").write_text('{"a": "é"}\r\n', encoding)
    assert ModelFiles(str(tmp_path)).read_json("x.json") == {"a": "é"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"a": 1,,}', "line 2"),
        (b"", "not valid JSON"),
        (b'{"\xe9": 1}', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "x.json").write_bytes(content)
    message = refusal(tmp_path, "x.json")
    assert "x.json" in message and cause in message


def test_a_runs_folder_points_to_its_final_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model": "owner/model", "lr": 1e-6}))
    (tmp_path / "metrics.jsonl").touch()
    assert f"{tmp_path}/final" in refusal(tmp_path)


def test_a_file_or_nothing_in_place_of_a_folder_is_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert f"folder, {tmp_path}" in refusal(tmp_path / "model.safetensors")
    assert "empty" in refusal("")


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("name", ["runs/x/finl", "./finl", "runs/finl", "owner/modle"])
def test_a_wrong_name_is_neither_a_folder_nor_on_the_hub(hub, name, mirror):
    hub.mirror = mirror
    assert "no such folder exists, and the hub has no such model" in refusal(name)


def test_a_gated_model_says_how_to_get_access():
    message = refusal("owner/gated")
    assert "accept its terms" in message and "HF_TOKEN" in message


@pytest.mark.parametrize("mirror", [False, True])
def test_the_hub_is_asked_only_for_what_is_needed_and_only_once(hub, mirror):
    hub.mirror = mirror

    def requests_of_a_look_up():
        hub.requests.clear()
        files = ModelFiles("owner/model")
        assert files.find("a.txt").read_text() == "one" and files.find("absent.txt") is None
        return hub.requests

    fetched = [path for method, path in requests_of_a_look_up() if method == "GET"]
    assert [path.rpartition("/")[2] for path in fetched] == ["config.json", "a.txt"]
    assert not requests_of_a_look_up()
    new_process()
    assert len(requests_of_a_look_up()) == (2 if mirror else 1)


def test_a_new_commit_on_the_hub_is_picked_up(hub):
    assert ModelFiles("owner/model").find("a.txt").read_text() == "one"
    hub.files["a.txt"] = b"two"
    new_process()
    assert ModelFiles("owner/model").find("a.txt").read_text() == "two"


def test_a_repository_needs_no_config(hub):
    del hub.files["config.json"]
    assert ModelFiles("owner/model").find("a.txt").read_text() == "one"


@pytest.mark.parametrize("outage", ["offline mode", "server error", "no connection"])
def test_without_the_hub_a_warm_cache_works_and_a_cold_one_says_why(hub, outage, monkeypatch):
    ModelFiles("owner/model").find("a.txt")
    new_process()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    hub.down = outage == "server error"
    if outage == "no connection":
        hub.shutdown()
        hub.server_close()
    files = ModelFiles("owner/model")
    assert files.find("a.txt").read_text() == "one" and files.find("absent.txt") is None
    assert "the network" in refusal("owner/other")


def test_a_url_is_cached_and_never_stale(tmp_path, monkeypatch):
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.pipe({f"{root}/config.json": CONFIG, f"{root}/a.txt": b"one"})
    files = ModelFiles(f"memory:/{root}")
    old = files.find("a.txt")
    assert old.read_text() == "one" and files.find("absent.txt") is None
    with monkeypatch.context() as patch:
        patch.setattr(type(store), "get_file", None)
        assert ModelFiles(files.name).find("a.txt") == old

    store.pipe(f"{root}/a.txt", b"two")  # of the same size
    assert files.find("a.txt").read_text() == "two" and not old.exists()
    store.rm(f"{root}/a.txt")
    assert files.find("a.txt") is None


def test_a_broken_download_is_reported_and_not_kept(tmp_path, monkeypatch):
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.pipe(f"{root}/config.json", CONFIG)

    def get_half(self, remote, local, callback):
        with open(local, "wb") as file:
            file.write(CONFIG[:9])
        raise ConnectionResetError("reset")

    with monkeypatch.context() as patch:
        patch.setattr(type(store), "get_file", get_half)
        assert "ConnectionResetError" in refusal(f"memory:/{root}")
    assert ModelFiles(f"memory:/{root}").find("config.json").read_bytes() == CONFIG


def test_a_wrong_url_is_refused():
    assert "no such folder" in refusal("memory://nowhere/at/all")
    assert "Protocol not known" in refusal("s4://bucket/model")
