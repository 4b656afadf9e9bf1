"""Delete a flag, retype one or edit its default, in today's scripts and in the released ones."""

import json
import re
import runpy
import sys
from pathlib import Path
from typing import Annotated, Literal
from unittest import mock

import pytest
from annotated_types import Gt
from runs import result
from scripts import ROOT, steps, words

from bench import kills
from infra.errors import UsageError
from infra.flags import Positive
from infra.record import config

pytestmark = pytest.mark.usefixtures("train")  # a folder of its own, with a tiny model in inputs/
both = pytest.mark.parametrize("folder", [".", "tests/forks"])
DEMO = "--model inputs/base/final --device cpu --steps 1 --max-rows 8 --max-eval-rows 2"


def fork(folder, script, *changes):
    """Write mine.py: the script after these (pattern, replacement) pairs."""
    text = (ROOT / folder / f"{script}.py").read_text(encoding="utf-8")
    for pattern, replacement in changes:
        text, count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
        assert count, pattern
    Path("mine.py").write_text(text, encoding="utf-8")


def deleting(flag, value):
    return (rf"^    {flag}: .*\n", ""), (rf"\b(args|self)\.{flag}\b", value)


def mine(*parts):
    with mock.patch.object(sys, "argv", ["mine.py", *words(*parts)]):
        runpy.run_path("mine.py", run_name="__main__")


def refusal(capsys, *parts):
    with pytest.raises(SystemExit, match="2"):
        mine(*parts)
    return capsys.readouterr().err


def recorded(run):
    return json.loads(Path(run, "config.json").read_text())


def own_data(script):
    return *kills.inputs(script, "inputs"), "--batch-size 2"


def task(settings):
    Path("task.py").write_text(f"from tasks.sentiment import rows\nSETTINGS = {settings}")
    return "--data task.py"


# A new script


def test_a_script_of_any_name_takes_its_own_table_and_passes_over_the_others(capsys):
    fork(".", "sft", (r'Args, "sft"', 'Args, "new"'))
    tables = {"lr": 0.1, "batch_size": 2, "new": {"lr": 0.2}, "newer": {"lr": 0.3, "other": 1}}
    mine(DEMO, task(tables), "--out-dir run")
    assert (recorded("run")["lr"], recorded("run")["batch_size"]) == (0.2, 2)
    mine(DEMO, "--batch-size 2 --out-dir demo")
    assert "no table for 'new', only for ppo, " in capsys.readouterr().err


# Deleting a flag


@both
def test_a_flag_that_the_demo_task_sets_can_be_deleted_and_the_fork_resumes(folder, capsys):
    fork(folder, "grpo", *deleting("eval_group_size", "2"))
    line = DEMO, "--data sentiment --batch-size 2 --max-new-tokens 3"
    mine(*line, "--steps 2 --out-dir whole")
    assert "left out --eval-group-size 1, which this script has no" in capsys.readouterr().err
    mine(*line, "--out-dir parts")
    mine("--config parts/config.json --resume --steps 2")
    assert steps(Path("whole"))[1]["reward"] == steps(Path("parts"))[1]["reward"]
    weights = (Path(run, "final/model.safetensors").read_bytes() for run in ("whole", "parts"))
    assert len(set(weights)) == 1


@both
def test_a_runs_record_may_hold_a_deleted_flag_but_a_written_config_may_not(folder, capsys):
    fork(folder, "dpo")
    mine(*own_data("dpo"), "--steps 1 --beta 0.3 --sft-coeff 0.5 --out-dir before")
    fork(folder, "dpo", *deleting("sft_coeff", "0.0"))
    mine("--config before/config.json --out-dir after")
    assert "before/config.json: left out --sft-coeff 0.5" in capsys.readouterr().err
    assert recorded("after")["beta"] == 0.3
    assert (
        "--sft-coeff" in refusal(capsys, "--config before/config.json --resume").split("error")[1]
    )
    Path("c.toml").write_text("sft_coeff = 0.5")
    assert "c.toml: 'sft_coeff' is not a flag" in refusal(capsys, "--config c.toml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 2}, "'batchsize' is not a flag; did you mean 'batch_size'"),
        ({"sft": {"batchsize": 2}}, "'batchsize' is not a flag; did you mean 'batch_size'"),
        ({"optim": {"lr": 0.1}, "sft": {}}, "'optim' is not a flag"),
    ],
)
def test_a_misspelt_setting_in_a_users_task_is_refused(settings, message, capsys):
    fork(".", "sft")
    assert f"SETTINGS of task task.py: {message}" in refusal(capsys, task(settings))


# A flag of several types


def auto_beta(folder):
    typed = r"^    beta: Positive =", '    beta: Positive | Literal["auto"] ='
    fork(folder, "dpo", typed, (r"\bargs\.beta\b", '(0.5 if args.beta == "auto" else args.beta)'))


@both
def test_a_flag_that_is_a_number_or_auto_resumes_exactly(folder):
    auto_beta(folder)
    line = *own_data("dpo"), "--eval-every 1"
    mine(*line, "--beta 0.5 --steps 2 --out-dir whole")
    mine(*line, "--beta auto --steps 1 --out-dir parts")
    mine("--config parts/config.json --resume --steps 2")
    assert recorded("parts")["beta"] == "auto" and result(Path("parts")) == result(Path("whole"))


def test_it_can_come_from_a_config_or_a_task_and_a_bad_value_is_refused(capsys):
    auto_beta(".")
    Path("c.toml").write_text('beta = "auto"')
    mine(*own_data("dpo"), "--steps 1 --config c.toml --out-dir config")
    mine(DEMO, task({"beta": "auto", "batch_size": 2}), "--out-dir task")
    assert recorded("config")["beta"] == recorded("task")["beta"] == "auto"
    assert "--beta is -1.0, but must be above 0 or auto" in refusal(capsys, "--beta=-1")
    Path("c.toml").write_text('beta = "car"')
    assert "must be a finite number or auto" in refusal(capsys, "--config c.toml")


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Literal["auto"] | float, "3e-4", 3e-4),
        (Literal["auto"] | float, 1, 1.0),
        (float | Literal["auto"] | None, " Auto", "auto"),
        (float | Literal["auto"] | None, None, None),
        (None | int, 3, 3),
        (int | float, 2.0, 2.0),
        (float | int, 2, 2),
        (int | str, "3", "3"),
        (bool | Literal["auto"], False, False),
        (tuple[str, ...] | Literal["all"], "all", "all"),
        (float | tuple[float, float], [1, 2], (1.0, 2.0)),
        (Annotated[float | Literal["auto"], Gt(0)], "auto", "auto"),
    ],
)
def test_a_union_takes_the_member_that_fits_best(hint, value, expected):
    assert repr(config.checked({"x": value}, {"x": hint})["x"]) == repr(expected)


@pytest.mark.parametrize("value", [None, 0, float("nan"), True, [1]])
def test_a_value_that_fits_no_member_is_refused(value):
    with pytest.raises(UsageError, match="--x is .*, but must be .* or auto"):
        config.checked({"x": value}, {"x": Positive | Literal["auto"]})


# Editing a default


@both
def test_an_edited_default_wins_or_the_run_says_that_it_did_not_and_what_to_do(folder, capsys):
    changes = (
        (r"OptimArgs\(lr=.*\)", "OptimArgs(lr=0.25)"),
        (r"(beta: Positive) = \S+", r"\1 = 0.7"),
    )
    fork(folder, "dpo", *changes)
    mine(DEMO, "--out-dir run")
    said = capsys.readouterr().err
    assert (recorded("run")["beta"], recorded("run")["lr"]) == (0.7, 1e-5)
    assert "--lr 1e-05 (Args has 0.25)" in said and "--beta" not in said
    assert "give the flag or edit SETTINGS in tasks/sentiment.py" in said


@both
def test_help_shows_the_default_for_a_users_data_and_the_demo_tasks_value(folder, capsys):
    def shown(*parts):
        with pytest.raises(SystemExit, match="0"):
            mine("--help", *parts)
        return re.sub(r"(\x1b\[[0-9;]*m|[\s│])+", " ", capsys.readouterr().out)

    fork(folder, "grpo")
    text = shown()
    for flag, default, demo in ("--lr", "1e-06", "1e-05"), ("--max-new-tokens", "256", "12"):
        assert re.search(rf"{flag} [A-Z]+ .*?\(default: (\S+)\)", text)[1] == default
        assert f"{flag} {demo} (Args has {default})" in text
    assert "Args has" not in shown("--data mine.jsonl")
