"""Secrets in URLs, and the bars on slow work."""

import random
import socket

import fsspec
import pytest

from infra.errors import UsageError
from infra.hf import weights
from infra.rows.sources import resolve
from infra.storage import progress, urls
from infra.storage.model_files import ModelFiles


@pytest.mark.parametrize(
    ("url", "plain", "marked"),
    [
        ("https://me:p@w@h:1/a?key=x@y", "https://h:1/a", "https://***@h:1/a?***"),
        ("--reward=HTTP://token@h", "--reward=HTTP://h", "--reward=HTTP://***@h"),
        ("sftp://me:pw@h/part-?", "sftp://h/part-?", "sftp://***@h/part-?"),
        ("https://me:a/b@h/c?key=x@y", "https://h/c", "https://***@h/c?***"),
        ("https://me:a?b=c@h/d", "https://h/d", "https://***@h/d"),
        ("https://me@corp.test:12#/b@h", "https://h", "https://***@h"),
        ("https://me:pw@h.test/a@b", "https://h.test/a@b", "https://***@h.test/a@b"),
        ("http://h:1/a?key=x@y", "http://h:1/a", "http://h:1/a?***"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a", "s3://***@bucket/a"),
        *((x, x, x) for x in ["http://127.0.0.1:80/a@b", "http://[::1]:80/a@b", "http://h/a:b@c"]),
        *((x, x, x) for x in ["abfs://box@account/a", "hf://a/b@main", "Is http://h up?", 3]),
    ],
)
def test_only_logins_and_web_queries_are_hidden(url, plain, marked):
    assert urls.redact(url) == urls.redact(marked) == plain
    assert urls.redact([url], urls.HIDDEN) == [marked]
    assert urls.is_redacted([marked]) == (marked != plain) and not urls.is_redacted(url)


def test_a_password_is_hidden_whatever_it_holds():
    rng = random.Random(0)
    for _ in range(2000):
        password = "".join(rng.choices("aZ09/#?@:%+ ", k=rng.randint(1, 9)))
        scheme, place = rng.choice(["https", "ftp"]), rng.choice(["h", "h.test:80/a", "[::1]/a"])
        assert urls.redact(f"{scheme}://me:{password}@{place}") == f"{scheme}://{place}", password


@pytest.mark.parametrize("mark", "/#?")
@pytest.mark.parametrize("scheme", ["http", "ftp"])
@pytest.mark.parametrize("read", [resolve, ModelFiles])
def test_a_client_that_misreads_a_password_does_not_quote_it(read, scheme, mark, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)  # no piece of it is looked up as a host
    with pytest.raises(UsageError) as caught:
        read(f"{scheme}://me:hunter{mark}two@127.0.0.1/a.jsonl")
    message = str(caught.value)
    assert "hunter" not in message and "two" not in message
    assert f"{scheme}://127.0.0.1/a.jsonl" in message and "%2F" in message


def test_a_models_broken_file_is_named_without_the_password(tmp_path):
    url = f"memory://me:hunter@{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{url}/config.json", b"{")
    with pytest.raises(UsageError, match=f"^memory://{tmp_path.name}/config.json is not valid"):
        ModelFiles(url)


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_slow_work_gets_a_bar_and_quick_work_none(protocol, tiny_lm, tmp_path, monkeypatch, capsys):
    store, file = fsspec.filesystem(protocol), tmp_path / "a.txt"
    file.write_text("row")

    def work():
        urls.upload(store, file, f"{tmp_path}/b.txt")
        urls.download(store, f"{tmp_path}/b.txt", tmp_path / "c.txt")
        resolve(str(tmp_path / "c.txt"))[0].digest()
        weights.fingerprint(str(tiny_lm))
        return capsys.readouterr().err

    assert work() == "" and (tmp_path / "c.txt").read_text() == "row"
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    shown = work()
    for label in ("Uploading", "Downloading", f"Hashing {tmp_path}", f"Hashing {tiny_lm}"):
        assert any(line.startswith(label) and "100%" in line for line in shown.splitlines())
    assert "\r" not in shown
