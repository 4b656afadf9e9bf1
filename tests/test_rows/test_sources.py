import gzip
import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote

import fsspec
import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest
from fsspec.registry import known_implementations
from hub import point_client
from s3 import s3  # noqa: F401

from infra.errors import UsageError
from infra.rows.readers import read_rows
from infra.rows.sources import resolve
from infra.storage.hub_repos import pin_commits

COMMIT = "a" * 40


def row(prompt):
    return json.dumps({"prompt": prompt}).encode() + b"\n"


def parquet(prompt):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [prompt]}), buffer)
    return buffer.getvalue()


def prompts(spec, **options):
    return [r["prompt"] for file in resolve(spec, **options) for _, r in read_rows(file)]


def create(*names):
    """Files whose one prompt is their own name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(row(name))


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` with no support for ranges, as simple servers do."""

    def do_HEAD(self):
        body = self.server.files.get(unquote(self.path.partition("?")[0]))
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", COMMIT)
        if body is None:
            self.send_header("X-Error-Code", "RepoNotFound")
        elif self.server.etag:
            self.send_header("ETag", self.server.etag(body))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.server.downloads.append(self.path)
        self.wfile.write(self.do_HEAD()[: self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def web(tmp_path, monkeypatch):
    """An empty working folder, and a loopback server that also stands in for the hub."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.downloads, server.cut_at = {}, [], None
    server.etag = lambda body: f'"{hashlib.sha1(body).hexdigest()}"'
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_client(monkeypatch, server.url, tmp_path)
    pin_commits()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield server
    pin_commits()
    server.shutdown()
    server.server_close()


def publish(web, names, configs=None):
    """The hub data set owner/set."""
    files = {name: (parquet if name.endswith(".parquet") else row)(name) for name in names}
    if configs:
        files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n# Set\n".encode()
    tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
    web.files["/api/datasets/owner/set"] = json.dumps({"id": "owner/set", "sha": COMMIT}).encode()
    web.files[f"/api/datasets/owner/set/tree/{COMMIT}"] = json.dumps(tree).encode()
    web.files |= {f"/datasets/owner/set/resolve/{COMMIT}/{n}": b for n, b in files.items()}


def test_a_folder_gives_its_data_sorted_and_says_what_else_it_skips(capsys):
    create("d/b.jsonl", "d/a/z.JSON", "d/a.jsonl", "d/photo.png", "d/license.jsonl")
    create("d/.x.jsonl", "d/.git/x.json", "d/README.txt", "d/LICENSE", "d/dataset_info.json")
    os.symlink("..", "d/a/loop")
    assert prompts("d") == ["d/a.jsonl", "d/a/z.JSON", "d/b.jsonl", "d/license.jsonl"]
    assert capsys.readouterr().err == "d: skipped 1 file(s) that are not named as data: photo.png\n"


def test_text_beside_other_data_is_skipped_aloud_unless_it_is_named(capsys):
    create("d/train.jsonl", "d/notes.txt", "e/a.txt")
    assert prompts("d") == ["d/train.jsonl"] and "notes.txt" in capsys.readouterr().err
    assert prompts("d/*.txt") == ["d/notes.txt"] and prompts("e") == ["e/a.txt"]


@pytest.mark.parametrize("twin", ["train.jsonl.gz", "train.parquet"])
@pytest.mark.parametrize("spec", ["d", "d/train*"])
def test_one_name_in_two_formats_is_refused(twin, spec):
    create("d/train.jsonl", f"d/{twin}")
    with pytest.raises(UsageError, match=f"both train.jsonl and {twin}"):
        resolve(spec)


def test_a_folder_that_mixes_splits_says_so(capsys):
    create("d/train.jsonl", "d/test.jsonl")
    resolve("d")
    assert "train, test together" in capsys.readouterr().err


@pytest.mark.parametrize(
    "spec, expected",
    [
        ("d/*.jsonl", ["d/08.jsonl", "d/09.jsonl", "d/10.jsonl"]),
        ("d/**/1*.jsonl", ["d/10.jsonl", "d/e/1.jsonl"]),
        ("d/**", ["d/08.jsonl", "d/09.jsonl", "d/10.jsonl", "d/e/1.jsonl"]),
        ("d/{08..10}.jsonl", ["d/08.jsonl", "d/09.jsonl", "d/10.jsonl"]),
        ("d/{10,0{8,9}}.jsonl", ["d/10.jsonl", "d/08.jsonl", "d/09.jsonl"]),
        ("./d/e", ["d/e/1.jsonl"]),
        ("x[1]{a,b}.jsonl", ["x[1]{a,b}.jsonl"]),
        (".cache/part-*", [".cache/part-0"]),
    ],
)
def test_patterns_expand_as_in_a_shell(spec, expected):
    create("d/09.jsonl", "d/10.jsonl", "d/08.jsonl", "d/e/1.jsonl")
    create("x[1]{a,b}.jsonl", ".cache/part-0")
    assert prompts(spec) == expected


@pytest.mark.parametrize(
    "spec, message",
    [
        ("data/trian.jsonl", "did you mean data/train.jsonl"),
        ("dta/train.jsonl", "did you mean data/train.jsonl"),
        ("data/train", "did you mean data/train.jsonl"),
        ("data/{train,zzzzzzzzz}.jsonl", "data/zzzzzzzzz.jsonl: no such file"),
        ("data/*.csv", "no data files"),
        ("", "empty"),
        ("nobody/nothing", "neither a path here nor a hub data set"),
        ("nonsense://a/b.jsonl", "Protocol not known"),
    ],
)
def test_a_wrong_spec_is_refused_with_a_fix(spec, message):
    create("data/train.jsonl")
    with pytest.raises(UsageError, match=message):
        resolve(spec)


def test_the_digest_follows_content_and_extension_but_not_the_path():
    def digest(name, data):
        Path(name).write_bytes(data)
        return resolve(name)[0].digest()

    assert digest("a.txt", b"one") == digest("b.txt", b"one")
    assert len({digest("a.txt", b"one"), digest("a.txt", b"two"), digest("a.csv", b"one")}) == 3


def test_http_reads_any_format_from_a_server_without_ranges(web):
    web.files = {"/a.jsonl.gz": gzip.compress(row("a")), "/b c.parquet": parquet("b")}
    assert prompts(web.url + "/{a.jsonl.gz,b%20c.parquet}") == ["a", "b"]
    with pytest.raises(UsageError, match="404|Not Found"):
        resolve(web.url + "/missing.jsonl")


def test_a_signed_url_is_sent_as_it_is_and_kept_out_of_messages(web):
    web.files = {"/a.jsonl": row("a")}
    [file] = resolve(web.url + "/a.jsonl?key=se%2Fcret")
    assert list(read_rows(file)) == [(web.url + "/a.jsonl, line 1", {"prompt": "a"})]
    assert web.downloads == ["/a.jsonl?key=se%2Fcret"]


def test_a_download_that_stops_between_rows_is_refused(web):
    web.files, web.cut_at = {"/a.jsonl": row("a") + row("b")}, len(row("a"))
    with pytest.raises(UsageError, match="cannot be read"):
        prompts(web.url + "/a.jsonl")


@pytest.mark.parametrize("etag", ["strong", "weak", "none"])
def test_a_remote_digest_changes_with_the_file_and_a_strong_etag_saves_the_download(web, etag):
    web.etag = {"strong": web.etag, "weak": lambda _: 'W/"same"', "none": None}[etag]
    digests = []
    for prompt in "aab":
        web.files = {"/a.jsonl": row(prompt)}
        digests.append(resolve(web.url + "/a.jsonl")[0].digest())
    assert digests[0] == digests[1] != digests[2]
    assert bool(web.downloads) == (etag != "strong")


def test_a_missing_driver_names_the_extra(monkeypatch):
    driver = {"class": "no_such_driver.FileSystem", "err": "install it"}
    monkeypatch.setitem(known_implementations, "absent", driver)
    with pytest.raises(UsageError, match="pip install s3fs"):
        resolve("absent://bucket/a.jsonl")


def test_s3_files_folders_and_globs(s3):  # noqa: F811
    store = fsspec.filesystem("s3")
    files = {"d/b.parquet": parquet("b"), "d/e/a.jsonl": row("a"), "d/README.md": b"#", "d/f/": b""}
    store.pipe({f"{s3}/{name}": data for name, data in files.items()})
    assert prompts(f"{s3}/d") == prompts(f"{s3}/d/") == prompts(s3) == ["b", "a"]
    assert prompts(f"{s3}/d/**/*.jsonl") == prompts(f"{s3}/d/e/a.jsonl") == ["a"]
    with pytest.raises(UsageError, match=f"did you mean {s3}/d/b.parquet"):
        resolve(f"{s3}/d/b.parqet")

    before = resolve(f"{s3}/d/e")[0].digest()
    code = f"import fsspec; fsspec.filesystem('s3').pipe('{s3}/d/e/a.jsonl', {row('z')!r})"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert resolve(f"{s3}/d/e")[0].digest() != before
    assert prompts(f"{s3}/d/e") == ["z"]


def two_configs(web, **extra):
    def config(name):
        files = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "test")]
        return {"config_name": name, "data_files": files}

    names = [f"{c}/{s}-0.parquet" for c in ("main", "socratic") for s in ("train", "test")]
    publish(web, names, [config("main"), config("socratic") | extra])


def test_a_hub_config_and_split_download_only_their_own_files(web):
    two_configs(web)
    assert prompts("owner/set:main@test") == ["main/test-0.parquet"]
    assert sum(path.endswith(".parquet") for path in web.downloads) == 1
    assert prompts("owner/set:main") == ["main/train-0.parquet"]
    assert prompts("owner/set:main", default_split="test") == ["main/test-0.parquet"]


def test_the_default_config_is_the_one_marked_so(web):
    two_configs(web, default=True)
    assert prompts("owner/set") == ["socratic/train-0.parquet"]


@pytest.mark.parametrize(
    "spec, message",
    [
        ("owner/set", "several configs; choose from owner/set:main, owner/set:socratic"),
        ("owner/set:mian", "no config 'mian'; choose from owner/set:main"),
        ("owner/set:main@dev", "no split 'dev'; choose from owner/set:main@train, .*@test"),
    ],
)
def test_an_unclear_hub_spec_lists_the_choices(web, spec, message):
    two_configs(web)
    with pytest.raises(UsageError, match=message):
        resolve(spec)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001-ab.jsonl"],
        ["train/test.jsonl", "my-test/0.jsonl", "x/dev1/0.jsonl"],
        ["a/train.jsonl", "b/train.jsonl", "my_eval.jsonl", "val2.jsonl", "contest.jsonl"],
        ["a.jsonl", "b/constraint.jsonl"],
    ],
)
def test_splits_follow_file_names_as_the_datasets_library_reads_them(web, names):
    data_files = pytest.importorskip("datasets.data_files")
    create(*(f"clone/{name}" for name in names))
    clone = Path("clone").resolve()
    patterns = data_files.get_data_patterns(str(clone))
    publish(web, names)
    for split, files in data_files.DataFilesDict.from_patterns(patterns, str(clone)).items():
        expected = sorted(Path(file).relative_to(clone).as_posix() for file in files)
        assert prompts(f"owner/set@{split}") == expected


def test_a_data_dir_bounds_a_config_and_twin_formats_are_read_once(web, capsys):
    names = ["en/train.jsonl", "en/train.parquet", "fr/train.parquet"]
    publish(web, names, [{"config_name": "en", "data_dir": "en"}])
    assert prompts("owner/set") == ["en/train.parquet"]
    assert "en/train.jsonl" in capsys.readouterr().err


def test_a_warm_cache_works_offline_and_a_partial_one_is_refused(web, monkeypatch):
    publish(web, ["train-0.jsonl", "train-1.jsonl"])
    files = resolve("owner/set")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    web.files.clear()
    pin_commits()
    assert prompts("owner/set") == ["train-0.jsonl", "train-1.jsonl"]
    files[1].path.unlink()
    with pytest.raises(UsageError, match="train-1.jsonl cannot be read"):
        resolve("owner/set")


def test_a_folder_wins_over_a_hub_data_set_of_the_same_name(web):
    publish(web, ["train.jsonl"])
    create("owner/set/mine.jsonl")
    assert prompts("owner/set") == ["owner/set/mine.jsonl"]
