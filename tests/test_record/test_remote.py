# ruff: noqa: F811
import shutil
from pathlib import Path

import fsspec
import pytest
from runs import before_call, contents, raising, result, saved
from s3 import s3  # noqa: F401

from bench.kills import outcome
from infra.errors import UsageError
from infra.record.trackers import Trackers
from infra.record.uploads import Remote


def fetched(url):
    shutil.rmtree("fetched", ignore_errors=True)
    fsspec.filesystem("s3").invalidate_cache()
    fsspec.filesystem("s3").get(url, "fetched", recursive=True)
    return Path("fetched")


def test_a_run_at_a_url_resumes_on_an_empty_machine_under_one_name(train, s3, monkeypatch):
    whole, identities = train("dpo", "whole", "--steps 3"), []
    monkeypatch.setattr(
        Trackers, "start", lambda self, _, *identity: identities.append(identity[:2])
    )
    train("dpo", f"{s3}/mine", "--steps 2 --keep 1 --resume")
    shutil.rmtree("runs")
    assert "already holds a run" in train.fails("dpo", f"{s3}/mine", "--steps 3")
    train("dpo", f"{s3}/mine", "--steps 3 --keep 1 --resume")
    assert "Resuming from" in train.capsys.readouterr().err
    assert result(fetched(f"{s3}/mine")) == outcome(whole) and saved(Path("fetched")) == [3]
    assert saved(Path("fetched"), "exports") == [2]
    assert identities[0] == identities[1] and identities[0][0] == "mine"

    local = train("sft", "local", "--steps 1 --model whole/final")
    assert outcome(train("sft", "url", f"--steps 1 --model {s3}/mine/final")) == outcome(local)


def test_a_half_sent_checkpoint_is_passed_over_and_cleared_away(train, s3, monkeypatch):
    whole, put = train("sft", "whole", "--steps 3"), Remote._put

    def flaky(self, file):
        if file.parent.name == "step-000002" and file.suffix == ".distcp":
            raise ConnectionError("reset")
        put(self, file)

    flags = f"--upload-to {s3}/run --keep 1 --resume"
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "_put", flaky)
        message = train.fails("sft", "run", f"--steps 2 --save-every 1 {flags}")
    assert "ConnectionError: reset" in message and "files are in run" in message
    fsspec.filesystem("s3").pipe(f"{s3}/run/checkpoints/step-000002/.metadata", b"part")
    assert outcome(train("sft", "elsewhere", f"--steps 3 {flags}")) == outcome(whole)
    assert "Resuming from elsewhere/checkpoints/step-000001" in train.capsys.readouterr().err
    assert saved(fetched(f"{s3}/run")) == [3]


def test_a_wrong_url_or_a_models_is_refused_before_training(train, s3):
    assert "cannot be reached" in train.fails("sft", "run", "--upload-to nowhere://x")
    assert "--out-dir itself" in train.fails("sft", "run", "--upload-to run")
    fsspec.filesystem("s3").pipe(f"{s3}/model/config.json", b'{"model_type": "llama"}')
    assert "not a run's" in train.fails("sft", f"{s3}/model", "--resume")
    assert (fetched(f"{s3}/model") / "config.json").read_text() == '{"model_type": "llama"}'


def test_an_upload_that_fails_once_does_not_end_the_run(train, monkeypatch):
    before_call(monkeypatch, Remote, "upload", 2, raising(UsageError("no network")))
    run = train("sft", "run", "--steps 2 --save-every 1 --upload-to copy")
    assert "no network. The next save will try again" in train.capsys.readouterr().err
    assert outcome(Path("copy")) == outcome(run) and saved(Path("copy")) == [1, 2]


@pytest.mark.parametrize("local", ["none", "older", "newer"])
def test_resume_takes_the_newer_copy_and_its_best_model(train, local):
    flags = "--eval-every 1 --patience 9 --min-delta 99 --resume"  # step 0 stays the best
    whole = train("sft", "whole", f"--steps 4 {flags}")
    train("sft", "run", f"--steps 1 {flags}")
    shutil.copytree("run", "older")
    train("sft", "run", f"--steps 2 {flags} --upload-to copy")
    train("sft", "run", f"--steps 3 {flags}").rename("newer")
    train.capsys.readouterr()
    assert result(train("sft", local, f"--steps 4 {flags} --upload-to copy")) == outcome(whole)
    assert f"step-00000{3 if local == 'newer' else 2}." in train.capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("name", ["checkpoints/step-5", "final", "best/step-5", "exports/step-1"])
def test_a_place_with_folders_of_someone_elses_is_refused(train, name, flags):
    Path("theirs", name).mkdir(parents=True)
    Path("theirs", name, "config.json").write_text("{}")
    assert "not a run's" in train.fails("sft", "run", f"--steps 1 --upload-to theirs {flags}")
    assert "another --out-dir" in train.fails("sft", "theirs", f"--steps 1 {flags}")
    assert contents(Path("theirs")) == {Path(name, "config.json"): b"{}"}


def test_a_checkpoint_whose_upload_failed_is_found_by_the_next_start(train, monkeypatch):
    url = f"file://{train.folder}/copy"
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "_put_folder", raising(ConnectionError("reset")))
        train.fails("sft", url, "--steps 2 --resume")
    train("sft", url, "--steps 2 --resume")
    [folder] = Path("runs").glob("*")
    assert f"Resuming from {folder}/checkpoints/step-000002" in train.capsys.readouterr().err
    assert folder.name.startswith("copy-") and saved(Path("copy")) == [2]
