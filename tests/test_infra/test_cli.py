import dataclasses
import importlib
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from pages import SCRIPTS
from scripts import flags

import ppo
from infra.accel.compute import Compute
from infra.cli import launch
from infra.errors import UsageError
from infra.record import config


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(
        "SETTINGS = {'max_new_tokens': 7, 'lr': 0.1, 'ppo': {'lr': 0.2, 'steps': 9, 'clip': 0.3}}"
    )


def given(line, script="ppo"):
    return config.flatten(flags(script, line))


def test_flags_win_over_the_config_which_wins_over_the_task():
    Path("c.toml").write_text('data = "task.py"\nclip = 0.4\ngamma = 0.5\n[optim]\nwarmup = 3')
    found = given("--config c.toml --gamma 0.6")
    names = ["max_new_tokens", "lr", "clip", "gamma", "warmup"]
    assert [found[name] for name in names] == [7, 0.2, 0.4, 0.6, 3]
    assert given("--data task.py", "sft")["lr"] == 0.1


def test_epochs_win_over_the_steps_of_a_weaker_layer_only():
    Path("c.toml").write_text("epochs = 2")
    assert given("--data task.py --epochs 2")["steps"] is None
    assert given("--data task.py --config c.toml")["steps"] is None
    assert given("--data task.py --config c.toml --steps 5")["steps"] == 5


@pytest.mark.parametrize(
    "line", ["--data mine.jsonl", "--data task.py mine.jsonl", "--steps 0 --eval-data mine.jsonl"]
)
def test_a_users_own_data_inherits_no_settings_of_a_task(line):
    default, found = config.flatten(ppo.Args()), given(line)
    changed = {name for name in found if found[name] != default[name]}
    assert changed <= {"data", "eval_data"} or changed == {"data", "eval_data", "steps"}


def test_a_task_that_is_asked_for_brings_its_settings_and_says_so(capsys):
    assert given("--data mine.jsonl --task task.py --clip 0.1")["max_new_tokens"] == 7
    said = capsys.readouterr().err
    assert "--max-new-tokens 7" in said and "--clip" not in said


@pytest.mark.parametrize(
    "content",
    [
        "lr = 3e-4\r\nkl-coeff = 1\r\n".encode("utf-8-sig"),
        'LR = "3e-4"\nkl_coeff = 1.0'.encode("utf-16"),
        "```toml\nlr =\xa03e-4  # it's low\nkl_coeff = 1\nschedule = ' Linear'\n```".encode(),
        b'// mine\n{"lr": 3e-4, "kl_coeff": 1,\n}',
        b'{"optim": {"lr": 0.0003}, "--kl-coeff": 1}',
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(content):
    Path("c.txt").write_bytes(content)
    found = given("--config c.txt")
    assert (found["lr"], found["kl_coeff"]) == (3e-4, 1.0)


def test_quoted_text_in_a_config_stays_as_it_is():
    text = "# a,]\xa0\n```\n// b"
    Path("c.toml").write_text(f'a = """{text}"""\nb = "\\"#,}}"\nc = \'#\'', encoding="utf-8")
    assert config.read_config("c.toml") == {"a": text, "b": '"#,}', "c": "#"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("kl_coef = 1", "'kl_coef' is not a flag; did you mean 'kl_coeff'"),
        ("", "sets no flags"),
        ("gamma = 1.5", "--gamma is 1.5, but must be at most 1"),
        ("lr = nan", "--lr is nan, but must be a finite number"),
        ("steps = 2.5", "--steps is 2.5, but must be a whole number"),
        ("steps = true", "--steps is True, but must be a whole number"),
        ('schedule = "cos"', "one of constant, linear, cosine"),
        ("adam_betas = [0.9]", "must be 2 values"),
        ("lr = 1\n[optim]\nlr = 2", "'lr' is set twice"),
        ('{"lr": 1, "lr": 2}', "'lr' is set twice"),
        ("seed = 1\nlr: 3", "not valid TOML.*line 2"),
        ('{"format_version": 2}', "newer plainrlhf"),
    ],
)
def test_a_bad_config_is_refused_with_its_name_and_the_cause(content, message):
    Path("c.toml").write_text(content)
    with pytest.raises(UsageError, match=f"c.toml.*{message}"):
        given("--config c.toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lr nan", "--lr is .*a finite number"),
        ("--clip inf", "--clip is .*a finite number"),
        ("--max-new-tokens=-1", "--max-new-tokens is .*at least"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--adam-betas 0.9 0.99 --patience 2", "--patience needs --eval-every"),
        ("--resume", "--resume needs the --out-dir"),
        ("--config none.toml", "none.toml: no such file"),
        ("--task nothing", "one of arithmetic"),
    ],
)
def test_a_bad_flag_is_refused_by_its_own_name(line, message):
    with pytest.raises(UsageError, match=message):
        given(line)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_flag_has_a_name_of_its_own_and_help_text(script, capsys, monkeypatch):
    def names(args):
        for name, value in vars(args).items():
            yield from names(value) if dataclasses.is_dataclass(value) else [name]

    counts = Counter(names(importlib.import_module(script).Args()))
    assert [name for name, count in counts.items() if count > 1] == []
    monkeypatch.setenv("COLUMNS", "100")
    with pytest.raises(SystemExit):
        given("--help", script)
    text = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    entries = {
        entry.split()[0].rstrip(","): entry for entry in re.split(r"\n│? {1,2}(?=--\w)", text)[1:]
    }
    assert set(entries) >= {config.spell(name) for name in counts if name != "stop_ids"}
    for flag, entry in entries.items():
        assert re.search(r"\w+ \w+.*\.[\s│]+\(default", entry, re.DOTALL), flag


def _launch(script, main, monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"{script}.py"])
    launch(main, importlib.import_module(script).Args, script, "sentiment")


@pytest.mark.parametrize("script", ["ppo", "dpo"])
@pytest.mark.parametrize("kind", ["torch", "python", "gpu"])
def test_running_out_of_memory_names_the_scripts_flags_that_help(script, kind, monkeypatch, capsys):
    def main(args):
        if kind == "gpu":
            raise torch.OutOfMemoryError("CUDA out of memory")
        torch.empty(2**60, dtype=torch.uint8) if kind == "torch" else bytearray(2**60)

    with pytest.raises(SystemExit, match="2"):
        _launch(script, main, monkeypatch)
    message = capsys.readouterr().err
    assert "out of memory. Lower --micro-batch-tokens" in message
    resumable, _, rest = message.partition("error")[2].partition("works with --resume")
    assert ("--precompute-ref" in resumable) == (script == "dpo") and "--max-" not in resumable
    assert ("--max-new-tokens" in rest) == (script == "ppo")


def test_a_bug_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="size"):
        _launch("sft", lambda args: torch.ones(2) + torch.ones(3), monkeypatch)


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (2, "cuda")])
def test_the_device_is_detected_and_one_that_is_not_there_is_refused(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert Compute().torch_device.type == expected and Compute("cpu").torch_device.type == "cpu"
    for device, cause in ("tpu", "is unknown"), (f"cuda:{gpus}", f"torch sees {gpus} GPUs"):
        with pytest.raises(UsageError, match=cause):
            Compute(device)
