"""Finding files in folders, in fsspec stores and on a stand-in for the hub on loopback."""

# ruff: noqa: F811
import json

import fsspec
import pytest
from hub import hub  # noqa: F401

from infra.errors import UsageError
from infra.storage.model_files import ModelFiles

CONFIG = b'{"model_type": "llama"}'


@pytest.fixture(autouse=True)
def published(hub):
    hub.push("owner/model", {"config.json": CONFIG, "a.txt": b"one", "b.txt": b"unused"})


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
    hub.new_process()
    assert len(requests_of_a_look_up()) == (2 if mirror else 1)


def test_a_new_commit_on_the_hub_is_picked_up(hub):
    assert ModelFiles("owner/model").find("a.txt").read_text() == "one"
    hub.push("owner/model", {"a.txt": b"two"})
    hub.new_process()
    assert ModelFiles("owner/model").find("a.txt").read_text() == "two"


def test_a_repository_needs_no_config(hub):
    hub.push("owner/model", {"config.json": None})
    assert ModelFiles("owner/model").find("a.txt").read_text() == "one"


@pytest.mark.parametrize("outage", ["offline mode", "server error", "no connection"])
def test_without_the_hub_a_warm_cache_works_and_a_cold_one_says_why(hub, outage):
    ModelFiles("owner/model").find("a.txt")
    hub.set_offline(outage == "offline mode")
    hub.trouble = lambda *request: 503 if outage == "server error" else None
    if outage == "no connection":
        hub.stop()
    files = ModelFiles("owner/model")
    assert files.find("a.txt").read_text() == "one" and files.find("absent.txt") is None
    assert ("busy" if outage == "server error" else "the network") in refusal("owner/other")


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
