"""Secrets in URLs, and the bars on slow work."""

import fsspec
import pytest

from infra.hf import weights
from infra.rows.sources import resolve
from infra.storage import progress, urls


@pytest.mark.parametrize(
    ("url", "plain", "marked"),
    [
        ("https://me:p@w@h:1/a?key=x@y", "https://h:1/a", "https://***@h:1/a?***"),
        ("--reward=HTTP://token@h", "--reward=HTTP://h", "--reward=HTTP://***@h"),
        ("sftp://me:pw@h/part-?", "sftp://h/part-?", "sftp://***@h/part-?"),
        *((x, x, x) for x in ["abfs://box@account/a", "hf://a/b@main", "Is http://h up?", 3]),
    ],
)
def test_only_logins_and_web_queries_are_hidden(url, plain, marked):
    assert urls.redact(url) == urls.redact(marked) == plain
    assert urls.redact([url], urls.HIDDEN) == [marked]
    assert urls.is_redacted([marked]) == (marked != plain) and not urls.is_redacted(url)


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
