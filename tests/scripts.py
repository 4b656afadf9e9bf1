"""Run a script as a user would, in this process or another, and read what it wrote."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from infra.cli import launch, parse

ROOT = Path(__file__).resolve().parent.parent


def _default_task(script):
    tasks = {"grpo": "arithmetic", "distill": "arithmetic", "kto": "verdicts"}
    return tasks.get(script, "sentiment")


def words(*parts):
    """Text is split at spaces; anything else, such as a path, is one word."""
    return [w for part in parts for w in (part.split() if isinstance(part, str) else [str(part)])]


def flags(script, *parts):
    """The script's Args for a command line."""
    return parse(importlib.import_module(script).Args, script, _default_task(script), words(*parts))


def run(script, *parts):
    """Run in this process. Bad input raises SystemExit(2), with its message on stderr."""
    module = importlib.import_module(script)
    with mock.patch.object(sys, "argv", [f"{script}.py", *words(*parts)]):
        launch(module.main, module.Args, script, _default_task(script))


def command(script, *parts, **env):
    """Run in another process, and return its CompletedProcess."""
    argv = [sys.executable, str(ROOT / f"{script}.py"), *words(*parts)]
    return subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, timeout=300)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def steps(folder):
    """The training lines of a run's metrics."""
    return [line for line in read_lines(folder / "metrics.jsonl") if "seconds" in line]


def evaluations(folder):
    return [line for line in read_lines(folder / "metrics.jsonl") if "eval/rows" in line]
