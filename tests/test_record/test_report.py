import json
import os
import struct
import sys
from pathlib import Path

import pytest
import torch
from runs import raising
from scripts import evaluations, steps, write_lines

from infra.record import trackers
from infra.stats import Stats, peak_memory
from tools import plot

PHASES = {"generate", "reward", "critic", "reference", "update"}


def test_a_step_logs_its_phases_speed_and_memory_and_a_profile_names_them(train):
    run = train("ppo", "run", "--steps 2 --update-epochs 1 --profile --upload-to copy")
    for line in steps(run):
        assert {name[8:] for name in line if name.startswith("seconds/")} == PHASES
        tokens = 2 * (len("1 + 1 =") + line["response_len"])
        assert line["tokens_per_second"] == pytest.approx(tokens / line["seconds"], abs=0.1)
        assert 0.05 < line["peak_memory_gib"] < 500
    events = json.loads(Path("copy/trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event.get("cat") == "user_annotation"} >= PHASES


@pytest.mark.parametrize(("platform", "peak"), [("linux", 3 * 2**20), ("darwin", 3 * 2**30)])
def test_peak_memory_is_in_gib_whatever_the_systems_unit(monkeypatch, platform, peak):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr("resource.getrusage", lambda who: type("Usage", (), {"ru_maxrss": peak}))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**29)
    assert peak_memory() == {"peak_memory_gib": 3, "peak_gpu_memory_gib": 0.5}


def test_the_summary_compares_the_first_and_last_evaluation_and_names_the_model(train, capsys):
    run = train("sft", "run", "--steps 4 --eval-every 2")
    out, err = capsys.readouterr()
    first, _, last = evaluations(run)
    head, before, after, ending = out.splitlines()[-4:]
    assert head.startswith("Trained 4 steps") and ending == "The model is in run/final"
    assert f"step 0: loss {first['eval/loss']:.3f}" in before
    assert f"step 4: loss {last['eval/loss']:.3f}" in after
    assert "3/4" in err and "\r" not in err


def test_a_mean_is_over_elements_and_none_where_it_is_not_a_number():
    stats = Stats()
    stats.add(a=torch.tensor([1.0, 1.0, 1.0]), empty=torch.ones(0), broken=torch.inf)
    stats.add(a=5.0, broken=1.0)
    assert stats.means() == {"a": 2.0, "empty": None, "broken": None}


def test_tensorboard_shows_each_step_once_across_a_resume(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = "--tracker tensorboard --run-name mine --save-every 1 --eval-every 1 --resume"
    run = train("sft", "run", f"--steps 2 {flags}")
    (run / "checkpoints/step-000002").rename("lost")
    for file in run.glob("tensorboard/mine/*"):  # files are read in the order of their names
        file.rename(file.with_name("events.out.tfevents.0"))
    train("sft", "run", f"--steps 3 {flags}")
    events = EventAccumulator("run/tensorboard/mine")
    events.Reload()
    shown = [(event.step, pytest.approx(event.value)) for event in events.Scalars("loss")]
    assert shown == [(line["step"], line["loss"]) for line in steps(run)]
    assert [event.step for event in events.Scalars("eval/loss")] == [0, 1, 2, 3]


def test_wandb_gets_the_flags_and_every_metric(train, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(train.folder / "home"))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    secret = "--system-prompt http://me:hunter2@127.0.0.1"
    try:
        run = train("sft", "run", f"--steps 2 --tracker wandb --run-name mine {secret}")
    finally:
        wandb.teardown()
    content = next(run.glob("wandb/offline-*/*.wandb")).read_bytes()
    assert b"hunter2" not in content
    records = [Record.FromString(data) for data in _leveldb_records(content)]
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.project, started.display_name) == ("plainrlhf", "mine")
    assert {item.key: item.value_json for item in started.config.update}["lr"] == "0.01"
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    ]
    for name, lines in [("loss", steps(run)), ("eval/loss", evaluations(run))]:
        sent = [(line["step"], line[name]) for line in history if name in line]
        assert sent == [(line["step"], line[name]) for line in lines]


def _leveldb_records(content):
    """After a 7-byte header, blocks of 32 KiB hold pieces of records; kinds 1 and 4 end one."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""


@pytest.mark.parametrize("failing", ["start", "log", "close"])
def test_a_failing_tracker_never_ends_a_run(train, monkeypatch, capsys, failing):
    for method in ("start", "log", "close"):
        monkeypatch.setattr(trackers._Wandb, method, lambda *args: None)
    monkeypatch.setattr(trackers._Wandb, failing, raising(RuntimeError("quota")))
    assert len(steps(train("sft", "run", "--steps 2 --tracker wandb"))) == 2
    assert capsys.readouterr().err.count("wandb failed (quota)") == 1


def test_a_missing_tracker_is_refused_at_once(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in train.fails("sft", "run", "--tracker wandb")


LINES = [
    {"step": 0, "setup_seconds": 60},
    {"step": 0, "eval/loss": 3},
    {"step": 1, "seconds": 30, "loss": 2},
    {"step": 2, "seconds": 30, "loss": None},
    {"step": 3, "seconds": 60, "loss": 1},
]


def test_a_curve_goes_by_step_or_by_minutes_and_leaves_gaps_out():
    assert plot.curve(LINES, "loss", by_time=False) == ([1, 3], [2, 1])
    assert plot.curve(LINES, "loss", by_time=True) == ([1.5, 3.0], [2, 1])


def test_plot_draws_a_live_run_and_refuses_what_it_cannot_draw(tmp_path, capsys):
    file, out = write_lines(tmp_path / "metrics.jsonl", LINES), tmp_path / "new/curves.png"
    file.write_text(file.read_text() + '{"step": 4, "sec')
    plot.main([tmp_path, file], out)
    assert out.read_bytes().startswith(b"\x89PNG")
    for runs, metrics, message in [([file], ("los",), "loss"), ([out.parent], (), "no such file")]:
        with pytest.raises(SystemExit, match="2"):
            plot.main(runs, out, metrics)
        assert message in capsys.readouterr().err
