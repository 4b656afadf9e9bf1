"""Data, models and runs on Google Cloud Storage, and on S3 with credentials for one prefix."""

# ruff: noqa: F811
import gzip
import random
import shutil
from pathlib import Path

import fsspec
import pytest
from gcs import gcs  # noqa: F401
from runs import contents, result, saved
from s3 import s3, s3_prefix  # noqa: F401

from bench.kills import outcome
from infra.errors import UsageError
from infra.rows.readers import read_rows
from infra.rows.sources import resolve
from infra.storage import urls
from infra.storage.model_files import ModelFiles


@pytest.fixture(params=["gcs", "s3_prefix"])
def root(request):
    return request.getfixturevalue(request.param)


def put(root, files):
    store = fsspec.core.url_to_fs(root)[0]
    for name, body in files.items():
        store.pipe_file(f"{root}/{name}", body)
    return store


def test_data_is_read_by_name_folder_and_pattern_and_never_stale(root):
    def prompts(spec):
        return [row["prompt"] for file in resolve(f"{root}/{spec}") for _, row in read_rows(file)]

    put(root, {"d/1.jsonl.gz": gzip.compress(b'{"prompt": "a"}'), "d/e/2.csv": b"prompt\nb"})
    assert prompts("d") == prompts("d/") == prompts("d/{1.jsonl.gz,e}") == prompts("") == ["a", "b"]
    assert prompts("d/*.jsonl.gz") == prompts("d/1.jsonl.gz") == ["a"]
    assert prompts("d/**/*.csv") == ["b"]
    with pytest.raises(UsageError, match=f"did you mean {root}/d/e/2.csv"):
        prompts("d/e/3.csv")
    before = resolve(f"{root}/d/e")[0].digest()
    put(root, {"d/e/2.csv": b"prompt\nc"})
    assert resolve(f"{root}/d/e")[0].digest() != before and prompts("d/e") == ["c"]


def test_a_models_files_are_whole_and_never_stale(root, tmp_path):
    large, file = random.Random(0).randbytes(6 << 20), tmp_path / "large"  # sent in its own way
    file.write_bytes(large)
    store = put(root, {"m/config.json": b'{"model_type": "llama"}', "m/more/a.txt": b"one"})
    urls.upload(store, file, f"{root}/m/large")
    files = ModelFiles(f"{root}/m")
    assert files.find("large").read_bytes() == large
    assert files.find("absent") is None and files.find("none/absent") is None
    assert files.find("more/a.txt").read_text() == "one"
    put(root, {"m/more/a.txt": b"two"})
    assert files.find("more/a.txt").read_text() == "two"
    assert (files.names("more"), files.names("none")) == (["a.txt"], [])
    with pytest.raises(UsageError, match="no such folder"):
        ModelFiles(f"{root}/n")


def test_a_run_that_keeps_everything_in_a_bucket_resumes_on_an_empty_machine(root, train):
    whole = train("dpo", "whole", "--steps 3")
    store = put(f"{root}/in", contents(Path("inputs")))
    flags = f"--model {root}/in/base/final --data {root}/in/pairs.jsonl --keep 1"
    train("dpo", "first", f"{flags} --steps 2 --save-every 1 --upload-to {root}/run")
    assert "already holds a run" in train.fails("dpo", f"{root}/run", flags)
    shutil.rmtree("first")
    train("dpo", f"{root}/run", f"{flags} --steps 3 --resume")
    assert "step-000002." in train.capsys.readouterr().err.partition("Resuming from")[2]
    store.invalidate_cache()
    for path in store.find(f"{root}/run"):
        copy = Path("copy", path.partition("/run/")[2])
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(store.cat_file(path))
    assert result(Path("copy")) == outcome(whole)
    assert (saved(Path("copy")), saved(Path("copy"), "exports")) == ([3], [2])


def test_the_prefix_itself_takes_a_run_and_no_other_place_does(s3, s3_prefix, train):
    assert "AccessDenied" in train.fails("sft", "run", f"--resume --upload-to {s3}/other")
    train("sft", "run", f"--steps 1 --upload-to {s3_prefix}")
    assert ModelFiles(f"{s3_prefix}/final").find("model.safetensors")


@pytest.mark.parametrize("store", ["gcs", "s3"])
def test_a_misspelt_bucket_is_refused_and_not_made(store, train, request):
    url = request.getfixturevalue(store) + "x"
    assert f"{url}/run cannot be reached" in train.fails("sft", "run", f"--upload-to {url}/run")
    assert not fsspec.core.url_to_fs(url)[0].exists(url)
