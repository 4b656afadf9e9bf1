"""A damaged checkpoint is never trained on or exported, and the advice that is given works."""

import json
import pickle
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from runs import contents, result
from scripts import run
from tiny import edit_json

from bench.kills import outcome
from infra.errors import UsageError
from infra.record import checkpoint


class _Code:
    def __reduce__(self):
        return open, ("ran", "w")


def _halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def _flip(file, at, bit=0):
    content = bytearray(file.read_bytes())
    content[at] ^= 1 << bit
    file.write_bytes(content)


def flip_a_weight(folder, files="*.distcp"):
    """One bit, within the numbers of the file's first tensor."""
    file = next(Path(folder).glob(files))
    _flip(file, file.read_bytes().index(b"/data/0") + 100)


def _replace(file, old, new):
    file.write_text(file.read_text().replace(old, new, 1))


DAMAGE = {
    "a flipped bit": flip_a_weight,
    "short tensors": lambda folder: _halve(next(folder.glob("*.distcp"))),
    "no tensors": lambda folder: next(folder.glob("*.distcp")).unlink(),
    "short index": lambda folder: _halve(folder / ".metadata"),
    "text for an index": lambda folder: (folder / ".metadata").write_text("Internal error\n"),
    "code for an index": lambda folder: (folder / ".metadata").write_bytes(pickle.dumps(_Code())),
    "short state": lambda folder: _halve(folder / "state.json"),
    "another step": lambda folder: _replace(folder / "state.json", '"step": 2', '"step": 0'),
    "a lost key": lambda folder: _replace(folder / "state.json", '"loader"', '"loadeR"'),
    "a bad generator": lambda folder: _replace(folder / "state.json", '"torch": "', '"torch": "x'),
}


def follow(advice):
    """Move away what the message names. Returns the checkpoint that it calls whole."""
    whole, places = re.search(r"(\S+) is whole\. .* move (.*) out of", advice).groups()
    for place in places.split(" and "):
        shutil.rmtree(place)
    return whole


def test_each_kind_of_damage_is_refused_and_leaves_the_run_as_it_was(train):
    train("sft", "whole", "--steps 2 --save-every 1")
    for name, damage in DAMAGE.items():
        folder = Path(shutil.copytree("whole", name.replace(" ", "-")))
        damage(newest := folder / "checkpoints/step-000002")
        before = contents(folder)
        message = train.fails("sft", folder, "--steps 2 --resume")  # which would only export
        assert f"{newest} cannot be loaded" in message
        assert f"{folder}/checkpoints/step-000001 is whole" in message
        assert contents(folder) == before and not Path("ran").exists()


def test_the_newest_whole_checkpoint_is_named_and_leads_to_the_same_end(train):
    flags = "--steps 4 --save-every 1 --keep 4 --resume"
    expected = outcome(train("sft", "run", flags))
    flip_a_weight("run/checkpoints/step-000004")
    flip_a_weight("run/checkpoints/step-000003")
    message = train.fails("sft", "run", flags)
    assert re.search(r"__0_0\S*\.distcp is damaged: \S+ fails its checksum", message)
    assert follow(message) == "run/checkpoints/step-000002"
    assert outcome(train("sft", "run", flags)) == expected  # no export under a wrong step either


def test_with_no_whole_checkpoint_none_is_named(train):
    train("sft", "run", "--steps 2 --save-every 1")
    flip_a_weight("run/checkpoints/step-000002")
    edit_json(Path("run/checkpoints/step-000001/state.json"), drop=["rng"])
    assert "No other checkpoint of this run is whole" in train.fails("sft", "run", "--resume")


@pytest.mark.parametrize(
    ("damaged", "folder", "whole"),
    [
        ("run", "run", "copy/checkpoints/step-000002"),
        ("copy", "empty", "copy/checkpoints/step-000001"),
        ("run copy", "run", "run/checkpoints/step-000001"),
    ],
)
def test_the_uploaded_checkpoints_count_too(train, damaged, folder, whole):
    flags = "--save-every 1 --resume --upload-to copy"
    expected = result(train("sft", "whole", "--steps 3"))
    train("sft", "run", f"--steps 2 {flags}")
    for place in damaged.split():
        flip_a_weight(f"{place}/checkpoints/step-000002")
    assert follow(train.fails("sft", folder, f"--steps 3 {flags}")) == whole
    assert not list(Path(folder).rglob(".partial-*"))
    assert result(train("sft", folder, f"--steps 3 {flags}")) == expected
    assert f"Resuming from {folder}/checkpoints/{whole[-11:]}" in train.capsys.readouterr().err


def test_damage_that_only_the_second_rank_reads_ends_both_with_one_message(jobs):
    flags = "--save-every 1 --resume"
    job, out = jobs.on(2, "sft", "qwen3", flags)
    job.succeeded()
    flip_a_weight(out / "checkpoints/step-000002", "__1_*.distcp")
    job, _ = jobs.on(2, "sft", "qwen3", flags, out)
    assert job.statuses == [2, 2] and job.output.count("step-000001 is whole") == 1, job.output
    with pytest.raises(SystemExit, match="2"):
        run("sft", *jobs.flags("sft", "qwen3", flags, out))


@pytest.mark.parametrize("name", ["*.distcp", ".metadata"])
def test_a_flipped_bit_is_refused_or_changes_no_number(tmp_path, name):
    tensors = {"a": torch.arange(200.0), "b": torch.arange(200.0) + 1, "c": torch.tensor(3)}
    checkpoint.save(folder := tmp_path / "step", tensors, {})
    [file], rng, refused = folder.glob(name), random.Random(0), 0
    for _ in range(150):
        at, bit = rng.randrange(file.stat().st_size), rng.randrange(8)
        _flip(file, at, bit)
        loaded = {name: torch.full_like(x, -1) for name, x in tensors.items()}
        try:
            checkpoint.load_into(folder, loaded)
        except UsageError:
            refused += 1
        else:
            torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, msg=f"byte {at}, bit {bit}")
        _flip(file, at, bit)
    assert refused > 30


def test_a_part_that_the_index_has_moved_leaves_no_gap(tmp_path):
    checkpoint.save(folder := tmp_path / "step", {"x": torch.ones(4)}, {})
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.state_dict_metadata["x"].chunks[0].sizes = torch.Size([3])
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UsageError, match=r"\.metadata is damaged"):
        checkpoint.load_into(folder, {"x": torch.zeros(4)})


def test_a_script_that_turned_torchs_checksums_off_still_resumes(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        checkpoint.save(tmp_path / "step", {"x": torch.ones(4)}, {"n": 1})
    checkpoint.load_into(tmp_path / "step", loaded := {"x": torch.zeros(4)})
    assert loaded["x"].tolist() == [1] * 4
    assert json.loads((tmp_path / "step/state.json").read_text()) == {"format_version": 1, "n": 1}
