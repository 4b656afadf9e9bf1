import json
import sys
from pathlib import Path

import pytest
import torch
from scripts import evaluations, steps, write_lines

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
