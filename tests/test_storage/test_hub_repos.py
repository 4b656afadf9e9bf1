"""A busy, gated, edited or absent hub, for models and data sets alike."""

# ruff: noqa: F811
import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hub import hub  # noqa: F401
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from runs import contents, result

from bench.kills import outcome
from infra.errors import UsageError
from infra.rows.sources import resolve
from infra.storage.model_files import ModelFiles

MODEL, SET = "owner/model", "datasets/owner/set"
SHARDS = [f"data/train-0000{i}-of-00005.jsonl" for i in range(5)]


@pytest.fixture(autouse=True)
def published(hub):
    hub.push(MODEL, {"config.json": b'{"model_type": "llama"}', "a.txt": b"one", "README.md": b"#"})
    hub.push(
        SET,
        {name: name.encode() for name in ["README.md", *SHARDS, "data/test-00000-of-00001.jsonl"]},
    )


def model_text(name=MODEL):
    return ModelFiles(name).find("a.txt").read_text()


def shards(*revisions):
    files = resolve("owner/set", "train", revisions) if revisions else resolve("owner/set")
    return [file.path.read_text() for file in files]


def refusal(call, *args):
    with pytest.raises(UsageError) as caught:
        call(*args)
    return str(caught.value)


def test_no_shard_is_lost_where_the_hubs_summary_lists_only_some(hub):
    hub.most_siblings = 4
    assert shards() == SHARDS


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("warm", [False, True])
def test_every_request_may_meet_a_busy_hub_at_first(hub, capsys, status, warm):
    if warm:
        model_text(), shards()
    hub.push(MODEL, {"a.txt": b"two"})
    hub.push(SET, {SHARDS[0]: b"new"})
    hub.new_process()
    seen = Counter()

    def trouble(*request):
        seen[request] += 1
        return status if seen[request] <= 2 else None

    hub.trouble = trouble
    assert (model_text(), shards()) == ("two", ["new", *SHARDS[1:]])
    assert hub.waits and "cached" not in capsys.readouterr().err


def test_a_hub_that_stays_busy_is_called_busy_and_a_warm_cache_serves(hub, capsys):
    hub.trouble = lambda *request: 429
    for read in model_text, shards:
        assert "stays busy (HTTP 429)" in refusal(read)
    assert 10 < sum(hub.waits) < 120
    hub.trouble = lambda *request: None
    warm = model_text(), shards()
    hub.new_process()
    hub.trouble = lambda *request: 503
    assert (model_text(), shards()) == warm
    assert capsys.readouterr().err.count("cached are used, since the hub stays busy") == 2


def test_a_gated_model_is_called_gated_whatever_is_cached(hub, capsys):
    hub.gated = {MODEL, SET}
    hf_hub_download(MODEL, "README.md")
    assert "accept its terms at https://huggingface.co/owner/model" in refusal(model_text)
    assert "accept its terms at https://huggingface.co/datasets/owner/set" in refusal(shards)
    hub.gated = set()
    model_text()
    hub.new_process()
    hub.gated = {MODEL}
    assert model_text() == "one"
    note = capsys.readouterr().err
    assert "it is gated" in note and "HF_TOKEN" in note and "out of reach" not in note


@pytest.mark.parametrize("outage", ["offline mode", "no connection"])
def test_what_hf_download_fetched_works_without_the_hub(hub, outage):
    snapshot_download(MODEL)
    snapshot_download("owner/set", repo_type="dataset", allow_patterns=["*.md", "data/train*"])
    hub.set_offline(True) if outage == "offline mode" else hub.stop()
    assert (model_text(), shards()) == ("one", SHARDS) and not hub.waits
    assert "cached" in refusal(resolve, "owner/set@test")
    assert "nothing of that name is cached" in refusal(resolve, "owner/other")


@pytest.mark.parametrize("with_list", [True, False])
def test_an_unfinished_hf_download_does_not_pass_for_the_split(hub, capsys, with_list):
    snapshot = Path(snapshot_download("owner/set", repo_type="dataset"))
    if not with_list:  # as older clients leave it
        shutil.rmtree(snapshot.parents[1] / "trees", ignore_errors=True)
    elif not (snapshot.parents[1] / "trees").exists():
        pytest.skip("this client keeps no list")
    hub.set_offline(True)
    assert shards() == SHARDS
    assert ("may not be all" in capsys.readouterr().err) != with_list
    (snapshot / SHARDS[3]).unlink()
    assert (f"{SHARDS[3]} cannot be read" if with_list else "4 of the 5") in refusal(shards)


def test_a_data_set_that_the_first_release_cached_works_offline(hub):
    commit = hub.refs[SET, "main"]
    for name in SHARDS:
        hf_hub_download("owner/set", name, repo_type="dataset", revision=commit)
    saved = Path("assets/plainrlhf/owner--set/default/files.json")
    saved.parent.mkdir(parents=True)
    saved.write_text(json.dumps([commit, [*SHARDS, "data/test-00000-of-00001.jsonl"]]))
    hub.set_offline(True)
    assert shards() == SHARDS
    assert "00001.jsonl cannot be read" in refusal(resolve, "owner/set@test")


def test_the_client_can_still_read_its_cache(hub):
    model_text(), shards()
    cache = scan_cache_dir("hub-cache")
    assert not cache.warnings and [set(repo.refs) for repo in cache.repos] == [{"main"}] * 2


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "commit"])
def test_a_revision_is_read_online_and_then_offline(hub, revision):
    old = hub.push(MODEL, {"a.txt": b"old"}, revision), hub.push(SET, {SHARDS[0]: b"old"}, revision)
    model, data = old if revision == "commit" else (revision, revision)
    for offline in False, True:
        hub.set_offline(offline)
        assert (model_text(f"{MODEL}@{model}"), model_text()) == ("old", "one")
        assert shards(data)[0] == shards("x", f"owner/set={data}")[0] == "old"
        assert shards() == shards("owner/other=x") == SHARDS


def test_a_wrong_revision_is_named():
    assert "no revision 'v9'" in refusal(model_text, f"{MODEL}@v9")
    assert "no revision 'v9'" in refusal(shards, "v9")
    assert "--data-revision" in refusal(resolve, "owner/set@v9")


def test_a_models_folders_are_listed_from_any_source(hub):
    hub.push(MODEL, {"more/b.jinja": b"b", "more/a.jinja": b"a", "more/deep/c.jinja": b"c"})
    folder = snapshot_download(MODEL, cache_dir="elsewhere")
    for name, offline in [
        (folder, False),
        (f"local://{Path(folder).absolute()}", False),
        (MODEL, False),
        (MODEL, True),
    ]:
        hub.set_offline(offline)
        files = ModelFiles(name)
        assert files.names("more") == ["a.jinja", "b.jinja"] and files.names("none") == []


def test_a_mirror_that_lists_nothing_still_serves_a_model(hub):
    hub.trouble = lambda method, path: 403 if path.startswith("/api/") else None
    assert model_text() == "one" and ModelFiles(MODEL).names("more") == []


@pytest.mark.parametrize("spec", ["saved", "saved/train", "saved/*/*.arrow", "owner/saved", "file"])
def test_what_save_to_disk_wrote_is_refused_with_a_conversion_that_works(hub, spec):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"prompt": "a"}])
    datasets.DatasetDict(train=rows).save_to_disk("saved")
    hub.push("datasets/owner/saved", {str(k): v for k, v in contents(Path("saved")).items()})
    message = refusal(
        resolve, str(next(Path().glob("saved/*/*.arrow"))) if spec == "file" else spec
    )
    assert "save_to_disk" in message and "load_from_disk(FOLDER).to_parquet" in message
    datasets.load_from_disk("saved")["train"].to_parquet("saved/train/train.parquet")
    assert [file.name for file in resolve("saved")] == ["saved/train/train.parquet"]


@pytest.fixture
def from_hub(hub, train):
    """Flags for DPO on the tiny inputs, which are on the hub, and a way to edit those."""
    model = {str(name): body for name, body in contents(Path("inputs/base/final")).items()}
    rows, edits = Path("inputs/pairs.jsonl").read_bytes(), itertools.count(1)
    hub.push(MODEL, model)
    hub.push("datasets/owner/pairs", {"train.jsonl": rows})

    def edit():
        weights = model["model.safetensors"][:-4] + bytes([next(edits), 0, 0, 63])
        hub.push(MODEL, {"model.safetensors": weights})
        hub.push("datasets/owner/pairs", {"train.jsonl": rows.replace(b"+", b"plus")})
        hub.new_process()

    return f"--model {MODEL} --data owner/pairs", edit


def test_an_upstream_edit_reaches_a_new_run_but_not_a_resumed_one(hub, train, from_hub):
    flags, edit = from_hub
    whole = train("dpo", "whole", f"{flags} --steps 3")
    run = train("dpo", "run", f"{flags} --steps 1")
    first = {
        "owner/model": hub.refs[MODEL, "main"],
        "owner/pairs": hub.refs["datasets/owner/pairs", "main"],
    }
    for steps in 2, 3:
        edit()
        shutil.rmtree("hub-cache")  # as on another machine
        train("dpo", "run", f"{flags} --steps {steps} --resume")
    assert result(run) == outcome(whole)
    record = json.loads((run / "config.json").read_text())
    assert {x["repo"]: x["commit"] for x in record["hub_commits"]} == first
    assert outcome(train("dpo", "new", "--config run/config.json " + flags)) != outcome(whole)

    named = (
        f"--model {MODEL}@{first[MODEL]} --data owner/pairs --data-revision {first['owner/pairs']}"
    )
    assert outcome(train("dpo", "again", f"{named} --steps 3")) == outcome(whole)


def test_a_run_outlives_a_squashed_history_if_the_files_are_the_same(hub, train, from_hub):
    train("dpo", "run", f"{from_hub[0]} --steps 1")
    old = hub.refs[MODEL, "main"]
    hub.push(MODEL, {"README.md": b"squashed"})
    del hub.commits[MODEL, old]
    shutil.rmtree("hub-cache")
    train("dpo", "run", f"{from_hub[0]} --steps 2 --resume")
    assert f"no longer has the run's commit, {old}" in train.capsys.readouterr().err


def test_a_run_with_no_recorded_commits_goes_on_once_they_are_named(hub, train, from_hub):
    flags, edit = from_hub
    model, data = hub.refs[MODEL, "main"], hub.refs["datasets/owner/pairs", "main"]
    file = train("dpo", "run", f"{flags} --steps 1") / "config.json"
    flags += " --steps 2 --resume"
    assert "--model was" in train.fails("dpo", "run", f"{flags} --model {MODEL}@{model}")
    record = json.loads(file.read_text())
    del record["hub_commits"], record["data_revision"]
    file.write_text(json.dumps(record))
    edit()
    assert "data has changed" in train.fails("dpo", "run", flags)
    flags += f" --data-revision {data}"
    newest = f"--model {MODEL}@{hub.refs[MODEL, 'main']}"
    assert "reference model has changed" in train.fails("dpo", "run", f"{flags} {newest}")
    train("dpo", "run", f"{flags} --model {MODEL}@{model}")


@pytest.mark.parametrize("offline", [False, True])
def test_a_test_split_that_cannot_be_fetched_is_not_replaced_by_validation(hub, train, offline):
    rows = Path("inputs/pairs.jsonl").read_bytes()
    hub.push("datasets/owner/pairs", {"validation.jsonl": rows, "test.jsonl": rows + b"\n"})
    resolve("owner/pairs@validation")
    hub.set_offline(offline)
    hub.trouble = lambda method, path: 503 if path.endswith("test.jsonl") else None
    message = train.fails("dpo", "run", "--steps 0 --eval-split 0 --eval-data owner/pairs")
    assert "test.jsonl cannot be read" in message


@pytest.mark.parametrize(
    "flags",
    [
        "--data-revision main",
        "--data owner/pairs --data-revision owner/piars=main",
        "--data owner/pairs --data-revision main main",
        "--data owner/pairs --data-revision x owner/pairs=main",
    ],
)
def test_a_data_revision_with_no_effect_is_refused(train, from_hub, flags):
    assert "applies to no hub data set" in train.fails("dpo", "run", flags)


def test_an_adapter_names_its_base_as_peft_looks_it_up(hub, train, from_hub, monkeypatch):
    from peft import AutoPeftModelForCausalLM

    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers an endpoint
    commit = hub.refs[MODEL, "v1"] = hub.refs[MODEL, "main"]
    run = train("sft", "run", f"--model {MODEL}@v1 --lora-rank 2 --steps 1")
    hub.push(MODEL, {"model.safetensors": b"broken"})
    config = AutoPeftModelForCausalLM.from_pretrained(run / "final/adapter").peft_config["default"]
    assert (config.base_model_name_or_path, config.revision) == (MODEL, commit)
