import json
import re
import shutil
from pathlib import Path

import pytest
import scripts
import torch
from runs import contents, saved
from safetensors.torch import load_file
from scripts import evaluations, steps

import infra.run
from bench.kills import outcome
from infra.optim import Optimizer
from infra.record.run_folder import RunFolder
from infra.scoring.reward_client import RewardClient
from infra.stats import Stats


def weights(model):
    tensors = load_file(Path(model) / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def test_two_runs_cannot_share_a_folder(train):
    other = RunFolder({"out_dir": "run", "upload_to": None, "resume": False})
    assert "another run is writing to run" in train.fails("sft", "run", "--resume")
    other.close()
    train("sft", "run", "--steps 1")


def test_a_folder_that_holds_a_run_is_never_overwritten(train):
    before = contents(train("sft", "run", "--steps 1"))
    assert "already holds a run; add --resume" in train.fails("sft", "run", "--steps 1")
    assert contents(Path("run")) == before
    shutil.rmtree("run/checkpoints")
    assert "--model run/final" in train.fails("sft", "run", "--steps 2 --resume")


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("name", ["config.json", "samples.jsonl", "metrics.jsonl"])
def test_a_users_own_file_with_a_name_of_ours_is_never_overwritten(train, name, flags):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"mine": 1}\n')
    assert "another --out-dir" in train.fails("sft", "mine", flags)
    assert contents(Path("mine")) == {Path(name): b'{"mine": 1}\n'}


def test_a_start_that_failed_leaves_its_folder_reusable_and_no_new_one(train):
    for out in ("run", "None"):
        assert "missing.jsonl" in train.fails("sft", out, "--data missing.jsonl")
    assert not list(Path("runs").iterdir())
    train("sft", "run", "--steps 1")


def test_runs_without_an_out_dir_get_a_folder_each(train):
    train("sft", "None", "--steps 0")
    train("sft", "None", "--steps 0")
    names = [path.parent.name for path in Path("runs").glob("*/config.json")]
    assert len(names) == 2 and all(re.match(r"sft-20\d{6}-\d{6}", name) for name in names)


def test_checkpoints_and_exports_follow_their_flags(train):
    run = train("sft", "run", "--steps 7 --save-every 2 --keep 3 --export-every 3")
    assert saved(run) == [4, 6, 7] and saved(run, "exports") == [3, 6]
    three = train("sft", "three", "--steps 3")
    assert torch.equal(weights(run / "exports/step-000003"), weights(three / "final"))


def test_save_minutes_counts_from_the_last_save(train, monkeypatch):
    minutes, step = [0], Optimizer.step

    def a_minute_long(self):
        minutes[0] += 1
        return step(self)

    monkeypatch.setattr(Optimizer, "step", a_minute_long)
    clock = type("Clock", (), {"monotonic": lambda: 60 * minutes[0]})
    monkeypatch.setattr("infra.record.saver.time", clock)
    assert saved(train("sft", "run", "--steps 7 --save-minutes 2.5 --keep 9")) == [3, 6, 7]
    assert saved(train("sft", "off", "--steps 3 --save-minutes 0 --keep 9")) == [3]


@pytest.mark.parametrize(
    ("script", "name", "values", "flags", "best", "last"),
    [
        ("sft", "loss", [5, 6, 4, 4, 4.5, 1], "", 2, 4),
        ("sft", "loss", [5, 4, 3.8, 3.6, 1], "--min-delta 0.5", 1, 3),
        ("grpo", "reward", [0, 2, 1, 1, 9], "", 1, 3),
    ],
)
def test_early_stopping_leaves_the_best_model_in_final(
    train, monkeypatch, capsys, script, name, values, flags, best, last
):
    log = infra.run.Run.log

    def scripted(self, stats):
        if self.evaluating:
            stats = Stats()
            stats.add(**{name: values[self.step]})
        log(self, stats)

    monkeypatch.setattr(infra.run.Run, "log", scripted)
    flags += " --steps 9 --eval-every 1 --export-every 1 --patience 2 --resume"
    run = train(script, "run", flags)
    assert len(steps(run)) == last == evaluations(run)[-1]["step"]
    assert torch.equal(weights(run / "final"), weights(run / f"exports/step-{best:06}"))
    assert not torch.equal(weights(run / "final"), weights(run / f"exports/step-{last:06}"))
    assert f"The best model, of step {best}, is in run/final" in capsys.readouterr().out
    stopped = outcome(run)
    assert outcome(train(script, "run", flags)) == stopped


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_gradient_never_reaches_the_weights(train, monkeypatch, poison):
    step, bad = Optimizer.step, {1}

    def poisoned(self):
        if self.steps in bad:
            next(iter(self._parameters.values())).grad[0, 0] = poison
        return step(self)

    monkeypatch.setattr(Optimizer, "step", poisoned)
    run = train("sft", "run", "--steps 3 --export-every 1 --max-grad-norm 0")
    one, two, three = (weights(run / f"exports/step-00000{i}") for i in (1, 2, 3))
    assert torch.equal(one, two) and three.isfinite().all() and not torch.equal(two, three)
    assert steps(run)[1]["grad_norm"] is None and "NaN" not in (run / "metrics.jsonl").read_text()
    bad.update(range(99))
    assert "not finite in 10 optimiser steps" in train.fails("sft", "hopeless", "--steps 20")


def test_updates_of_a_millionth_survive_bfloat16(train):
    flags = "--steps 10 --batch-size 8 --lr 1e-6 --dtype bfloat16 --export-dtype float32"
    run = train("sft", "run", flags)
    start = weights("inputs/base/final")
    moved = (weights(run / "final") - start)[start.abs() > 0.02].abs()
    assert moved[moved > 0].median().item() == pytest.approx(1e-5, rel=0.1)
    assert (moved > 0).float().mean() > 0.5


def test_a_runs_config_repeats_it_elsewhere_or_resumes_it(train):
    first = train("ppo", "first", "--steps 2 --seed 5")
    record = json.loads((first / "config.json").read_text())
    assert record["command"].startswith("python ppo.py") and "torch" in record["versions"]
    scripts.run("ppo", "--config first/config.json")
    assert outcome(next(Path("runs").iterdir())) == outcome(first)
    scripts.run("ppo", "--config first/config.json --resume --steps 3")
    assert len(steps(first)) == 3


def test_secrets_in_urls_are_neither_recorded_nor_compared(train, monkeypatch, capsys):
    monkeypatch.setattr(RewardClient, "__call__", lambda self, batch: [1.0] * len(batch))
    reward = "--reward http://me:{0}@127.0.0.1/a?key={0}".format
    run = train("ppo", "run", f"--steps 1 --upload-to copy {reward('hunter2')}")
    assert json.loads((run / "config.json").read_text())["reward"] == ["http://***@127.0.0.1/a?***"]
    with pytest.raises(SystemExit, match="2"):
        scripts.run("ppo", "--config run/config.json")
    assert "give --reward again" in capsys.readouterr().err
    scripts.run("ppo", "--config run/config.json --resume --steps 2", reward("hunter3"))
    message = train.fails("ppo", "run", f"--resume {reward('hunter4').replace('/a', '/b')}")
    assert "--reward was" in message and "hunter" not in message
    assert not any(b"hunter" in content for content in contents(train.folder).values())
