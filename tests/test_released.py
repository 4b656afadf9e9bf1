"""A program written against the last release keeps working, and so does what it stored."""

import ast
import functools
import importlib
import re
import tarfile
from pathlib import Path

import pytest
from released import flags, signature
from scripts import read_lines, run, steps

LINES = (Path(__file__).parent / "released.txt").read_text().split("\n")
NAMES = [found.groups() for line in LINES if (found := re.fullmatch(r"(\S+?):([\w.]+)(.*)", line))]
FLAGS = [found.groups() for line in LINES if (found := re.fullmatch(r"(\w+) --(\w+) (.*)", line))]


def parameters(text):
    """From a signature: the positional names in order, and every name's default or None."""
    args = ast.parse(f"def f{text}: pass").body[0].args
    positional = [a.arg for a in args.posonlyargs + args.args]
    padded = [None] * (len(positional) - len(args.defaults)) + args.defaults
    names = positional + [a.arg for a in args.kwonlyargs]
    defaults = zip(names, padded + args.kw_defaults, strict=True)
    starred = {star: "..." for star, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
    return positional, {name: value and ast.unparse(value) for name, value in defaults} | starred


def breaks(old, new):
    """Why a call that suited the old signature might fail, or mean something else, with the new."""
    (old_order, old_defaults), (new_order, new_defaults) = parameters(old), parameters(new)
    if new_order[: len(old_order)] != old_order:
        return "the positional arguments have changed; add new ones at the end"
    for name, default in old_defaults.items():
        if name not in new_defaults or default not in (None, new_defaults[name]):
            return f"{name} is gone, or has another default"
    if needed := [k for k, v in new_defaults.items() if v is None and k not in old_defaults]:
        return f"the new {needed[0]} needs a default"
    return None


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a=0, b=1, d=3, *, c=2, e=4)", True),
        ("(a, b=1, c=2)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_only_additions_count_as_compatible(new, compatible):
    assert (breaks("(a, b=1, *, c=2)", new) is None) == compatible


def test_every_released_name_takes_its_released_arguments():
    assert len(NAMES) + len(FLAGS) == sum(map(bool, LINES)) > 0
    broken = []
    for module, path, old in NAMES:
        try:
            value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            broken.append(f"{module}.{path} is gone")
            continue
        if old and (why := breaks(old, str(signature(value)))):
            broken.append(f"{module}.{path}: {why}")
    assert not broken, "\n".join(broken)


def test_every_released_flag_keeps_its_default_and_its_choices():
    scripts = {script: importlib.import_module(script).Args() for script, _, _ in FLAGS}
    today = {(script, name): rest for script in scripts for name, *rest in flags(scripts[script])}
    for script, name, text in FLAGS:
        (old_default, old_choices), (default, choices) = ast.literal_eval(text), today[script, name]
        assert default == old_default and set(old_choices) <= set(choices), f"{script} --{name}"


@pytest.fixture
def released_run(tmp_path, monkeypatch):
    """The archive holds tiny inputs, and four steps of the released ppo.py with their logs.

    Only the checkpoint of step 2 is left in it. The command is in its run/config.json.
    """
    with tarfile.open(Path(__file__).parent / "released_run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flag", ["--dynamic-sampling", "--lora-rank 2"])
def test_a_flag_that_a_released_run_lacks_cannot_change_it(flag, released_run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("ppo", "--config run/config.json --resume --group-size 2", flag)
    assert f"{flag.split()[0]} was " in capsys.readouterr().err


def test_a_released_checkpoint_resumes_to_the_released_results(released_run, capsys):
    old_steps, old_samples = steps(Path("run")), read_lines("run/samples.jsonl")
    run("ppo", "--config run/config.json --resume")
    assert "Resuming from run/checkpoints/step-000002" in capsys.readouterr().err

    samples = read_lines("run/samples.jsonl")
    assert [s["response_ids"] for s in samples] == [s["response_ids"] for s in old_samples]
    assert steps(Path("run"))[3]["seconds"] != old_steps[3]["seconds"]  # it has run again
    for new, old in zip(steps(Path("run")), old_steps, strict=True):
        for key in (key for key in old if "second" not in key and "memory" not in key):
            assert new[key] == pytest.approx(old[key], rel=1e-3, abs=1e-6), key
