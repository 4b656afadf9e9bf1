import json
import sys
from dataclasses import replace

import pytest

from bench import curves, curves_report
from infra.errors import UsageError


@pytest.fixture
def args(tiny_lm, tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "peer_python", lambda script: sys.executable)
    small = {"steps": 3, "eval_rows": 3, "flags": "--device cpu"}
    return curves.Args(seeds=(1,), model=str(tiny_lm), out=tmp_path / "curves.json", **small)


@pytest.mark.slow
def test_dpo_follows_trls_curve_and_is_not_run_twice(args, capsys, monkeypatch):
    pytest.importorskip("trl")
    args = replace(args, scripts=("dpo",))
    curves.main(args)
    sides = json.loads(args.out.read_text())["runs"]["dpo"]
    ours, theirs = sides["ours"]["1"], sides["trl"]["1"]
    assert len(ours["train"]["loss"]) == 3 and abs(ours["held_out"]["margin"][1]) > 1e-3
    for part, name in ("train", "loss"), ("train", "grad_norm"), ("held_out", "margin"):
        assert ours[part][name] == pytest.approx(theirs[part][name], rel=2e-3, abs=1e-6)
    assert 0 < ours["held_out"]["at"][0] <= ours["train"]["at"][0] <= ours["held_out"]["at"][1]
    assert args.out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    table = capsys.readouterr().out
    monkeypatch.delattr(curves, "start")
    curves.main(args)
    assert capsys.readouterr().out == table
    with pytest.raises(UsageError, match="another steps: 3, not 4"):
        curves.main(replace(args, steps=4))


@pytest.mark.slow
def test_grpo_and_trl_see_the_same_prompts(args):
    pytest.importorskip("trl")
    record, failed = curves.measure(replace(args, scripts=("grpo",), steps=2))
    ours, theirs = (record["runs"]["grpo"][side]["1"] for side in ("ours", "trl"))
    assert not failed and ours["prompts"] == theirs["prompts"] is not None
    assert ours["train"].keys() == theirs["train"].keys() >= {"reward", "kl"}


def test_a_failed_run_is_reported(args, capsys, monkeypatch):
    monkeypatch.setattr(curves, "peer_python", lambda script: "false")
    with pytest.raises(UsageError, match="no run has finished"):
        curves.main(replace(args, sides=("trl",), seeds=(0, 1), parallel=2))
    assert capsys.readouterr().err.count("failed") == 4


def test_the_record_names_the_precision_and_threads_that_ran(args, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(curves.os, "cpu_count", lambda: 15)
    record, _ = curves.measure(replace(args, seeds=(), flags="--dtype bfloat16", parallel=3))
    assert "threads: 5, bfloat16" in record["setting"]["machine"]


def test_flags_that_trl_would_not_get_are_refused(args):
    with pytest.raises(UsageError, match="--clip-high is neither"):
        curves.main(replace(args, flags="--compile --clip-high=0.3"))


def test_files_are_merged_into_a_table_of_means_and_ranges(tmp_path, capsys):
    def saved(side, seed, after, at, prompts=7):
        run = {"train": {"at": at, "reward": [0, 1, 1]}, "held_out": {"reward": [0.1, after]}}
        runs = {"grpo": {side: {seed: run | {"prompts": prompts, "versions": None}}}}
        setting = {"model": "m", "machine": "a CPU", "parallel": 1, "peer_options": "{}"}
        setting |= {"flags": "", "eval_rows": None}
        path = tmp_path / f"{side}{seed}.json"
        path.write_text(json.dumps({"setting": setting, "date": "", "runs": runs}))
        return path

    files = [saved("ours", "0", 0.5, [4, 5, 6]), saved("ours", "1", 0.7, [6, 9, 12])]
    curves.main(curves.Args(redraw=tuple(files), out=tmp_path / "all.json"))
    row = "| plainrlhf | 2 | 3 | 0.100 | 0.600 (0.500 to 0.700) | 5.0 | 9.0 (6.0 to 12.0) | 2.00 |"
    assert row in capsys.readouterr().out
    other = saved("trl", "1", 0.7, [1, 2, 3], prompts=8)
    assert "different prompt" in curves_report.table(curves.read([tmp_path / "all.json", other]))
