"""How the Makefile makes and keeps .venv, with shell scripts in place of Python and pip."""

import os
import shutil
import subprocess

import pytest
from scripts import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

# It logs what it installs and runs inside .venv, so the log is lost when .venv is made again.
PYTHON = """#!/bin/sh
case "$*" in
    *version_info*) exit {too_old} ;;
    "-m venv --clear --without-pip .venv")
        rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; echo {name} > .venv/log ;;
    "-m venv .venv") [ "$FAIL" != venv ] && touch .venv/pip ;;
    "-m pip --version") [ -f .venv/pip ] ;;
    *find_spec*triton*) grep -q -e rocm -e triton .venv/log ;;
    "-m pip install"*)
        shift 4; [ -f .venv/pip ] && [ "$FAIL" != "$1" ] && echo "$*" >> .venv/log ;;
    ppo.py* | "-m pytest"*) echo ran >> .venv/log ;;
esac
"""
DEFAULT = ["python3", "torch==2.13.0", "-e .", "ran"]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Returns the log, or make's errors if it is meant to fail."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    os.utime("pyproject.toml", (0, 0))
    for name in "python3", "python3.12", "python3.9":
        (tmp_path / name).write_text(PYTHON.format(name=name, too_old=int(name == "python3.9")))
        (tmp_path / name).chmod(0o755)

    def make(*words, fails=False, **variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}  # not `make test`'s own
        done = subprocess.run(["make", *words], env=env, capture_output=True, text=True, timeout=60)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else (tmp_path / ".venv/log").read_text().splitlines()

    return make


def existing(tmp_path, *files, python="python3", name=".venv"):
    """An environment with no saved settings, as the released Makefile or a person leaves it."""
    venv = tmp_path / name
    (venv / "bin").mkdir(parents=True)
    if python:
        shutil.copy(python, venv / "bin/python")
    (venv / "log").write_text("mine\n")
    for file in files:
        (venv / file).touch()


def test_the_environment_is_made_once(make):
    assert make("run") == DEFAULT
    assert make("run") == [*DEFAULT, "ran"]
    assert make("run", "TORCH=torch==2.13.0", "TORCH_INDEX=") == [*DEFAULT, "ran", "ran"]


@pytest.mark.parametrize("python", ["python3.9", "no-such-python"])
def test_an_old_python_is_refused_and_changes_nothing(make, tmp_path, python):
    message = make("run", f"PYTHON={python}", fails=True)
    assert f"{python} is not Python 3.11 or newer" in message and "PYTHON=python3.12" in message
    assert not (tmp_path / ".venv").exists()
    make("run")
    make("run", f"PYTHON={python}", fails=True)
    assert make("run") == [*DEFAULT, "ran"]


@pytest.mark.parametrize("from_environment", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "start"),
    [
        ("PYTHON", "python3.12", ["python3.12", "torch==2.13.0"]),
        ("TORCH", "torch>=2.11,<2.12", ["python3", "torch>=2.11,<2.12"]),
        ("TORCH_INDEX", "cu126", ["python3", "torch==2.13.0 --index-url cu126"]),
    ],
)
def test_a_changed_setting_takes_effect_and_stays(make, name, value, start, from_environment):
    make("test")
    words, variables = ([], {name: value}) if from_environment else ([f"{name}={value}"], {})
    log = make("test", *words, **variables)
    assert log[:2] == start and "s3fs" in log
    assert make("test", *words, **variables) == [*log, "ran"]
    assert make("run") == [*log, "ran", "ran"]


def test_changing_one_setting_keeps_the_others(make):
    make("run", "TORCH=torch==2.11.0", "TORCH_INDEX=cu126")
    assert make("run", "PYTHON=python3.12")[:2] == ["python3.12", "torch==2.11.0 --index-url cu126"]
    assert make("run", "TORCH_INDEX=")[:2] == ["python3.12", "torch==2.11.0"]


@pytest.mark.parametrize("step", ["venv", "torch==2.11.0", "-e"])
def test_a_half_made_environment_is_finished_as_it_was_asked_for(make, step):
    make("run", "TORCH=torch==2.11.0", FAIL=step, fails=True)
    assert list(dict.fromkeys(make("run"))) == ["python3", "torch==2.11.0", "-e .", "ran"]


@pytest.mark.parametrize("python", ["python3.9", None])
def test_an_environment_whose_python_is_old_or_gone_is_replaced(make, tmp_path, python):
    existing(tmp_path, "pip", ".run", python=python)
    assert make("run") == DEFAULT


def test_a_released_environment_keeps_its_torch_until_another_is_asked_for(make, tmp_path):
    existing(tmp_path, "pip", ".run", ".test")
    assert make("test") == ["mine", "ran"]
    os.utime(".venv/.run", (0, 0))
    os.utime("pyproject.toml")
    assert make("run") == ["mine", "ran", "-e .", "ran"]
    assert make("run", "TORCH=torch==2.13.0") == DEFAULT


def test_an_environment_made_by_hand_is_used(make, tmp_path):
    existing(tmp_path)
    assert make("run") == ["mine", *DEFAULT[1:]]


def test_an_environment_that_is_linked_to_is_not_cleared(make, tmp_path):
    existing(tmp_path, "pip", ".run", name="shared")
    (tmp_path / ".venv").symlink_to("shared")
    stub = tmp_path / "python3.12"  # venv clears through a link
    stub.write_text(stub.read_text().replace("rm -rf .venv", "rm -rf .venv/*"))
    assert make("run", "PYTHON=python3.12") == ["python3.12", *DEFAULT[1:]]
    assert (tmp_path / "shared/log").read_text() == "mine\n"


@pytest.mark.parametrize(("index", "installs"), [("cpu", 1), ("rocm7.2", 0)])
def test_the_tests_get_triton_unless_torch_brought_its_own(make, index, installs):
    assert not any("triton" in line for line in make("run", f"TORCH_INDEX={index}"))
    assert sum("triton" in line for line in make("test")) == installs
