"""Very small runs, for tests of the plumbing. conftest.py shares the `train` fixture."""

import functools
import itertools
import shutil

import pytest
from scripts import run

from bench import kills

SIZES = {
    "ppo": "--batch-size 2 --max-new-tokens 3 --critic policy --minibatch-size 1 --normalize-reward"
    " --kl-target 0.01 --kl-horizon 8",
    "grpo": "--batch-size 2 --max-new-tokens 3 --group-size 2",
    "distill": "--batch-size 2 --max-new-tokens 3",
}


@functools.cache
def _made(base):
    (base / "run-inputs").mkdir()
    kills.make_inputs(base / "run-inputs")
    return base / "run-inputs"


class Train:
    """Runs a script on 8 rows, 2 a step, with the inputs in `inputs/`."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys

    def __call__(self, script, out, flags=""):
        inputs = " ".join(kills.inputs(script, "inputs"))
        run(script, inputs, SIZES.get(script, "--batch-size 2"), f"--out-dir {out}", flags)
        return self.folder / out

    def fails(self, script, out, flags="", status=2):
        """What the run printed on stderr: for status 2, its one error message."""
        self.capsys.readouterr()
        try:
            self(script, out, flags)
        except SystemExit as error:
            code = error.code
        else:
            pytest.fail("the run went through")
        text = self.capsys.readouterr().err
        assert code == status and "Traceback" not in text, text
        if status != 2:
            return text
        assert text.count("error: ") == 1 or "I/O error: " in text, text
        return text.partition("error: ")[2]


@pytest.fixture
def train(tmp_path, tmp_path_factory, monkeypatch, capsys):
    shutil.copytree(_made(tmp_path_factory.getbasetemp()), tmp_path / "inputs")
    monkeypatch.chdir(tmp_path)
    return Train(tmp_path, capsys)


def before_call(monkeypatch, owner, name, number, action):
    """Do `action` just before that call of a function, counted from 1."""
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


def raising(error):
    def action(*args, **kwargs):
        raise error

    return action


def saved(run, kind="checkpoints"):
    """The steps of a run's checkpoints or exports. Anything else there is an error."""
    return sorted(int(path.name.removeprefix("step-")) for path in (run / kind).glob("*"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def result(run):
    """The outcome but for the exports, where a run that was extended keeps its earlier end."""
    return {k: v for k, v in kills.outcome(run).items() if not k.startswith("exports")}
