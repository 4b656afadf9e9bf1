"""Resident memory over many steps of varied shapes, and over many evaluation rows.

    python -m bench long-run --checkouts ../an-older-clone .

sft.py trains a Llama of 0.7M weights on rows of random lengths, and grpo.py evaluates a smaller one
with --steps 0. Each run is a process of its own. Linux only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import tyro

from bench.made_up_models import write_model, write_weights
from bench.tables import machine, table
from infra.accel.compute import Compute

# Runs in the checkout. Notes the resident memory, its peak and the CPU time after each step, and at
# the end.
_WATCH = """
import json, pathlib, re, runpy, sys, time
script, out, onednn = sys.argv[1], sys.argv.pop(), sys.argv.pop() == "True"
sys.argv[:] = sys.argv[1:]
sys.path.insert(0, str(pathlib.Path(script).parent))
import kernels.onednn
from infra.run import Run
log, notes = Run.log, []

def note():
    status = pathlib.Path("/proc/self/status").read_text()
    sizes = (int(re.search(name + r":\\s*(\\d+)", status)[1]) / 1024 for name in ("VmRSS", "VmHWM"))
    notes.append([*sizes, time.process_time()])

if onednn:
    kernels.onednn.is_faster = lambda: True
Run.log = lambda run, stats: (log(run, stats), note())
runpy.run_path(script, run_name="__main__")
note()
pathlib.Path(out).write_text(json.dumps(notes))
"""
_REWARD = "def reward(completions, **_):\n    return [len(text) % 2 for text in completions]\n"


@dataclass(frozen=True)
class Args:
    checkouts: tuple[Path, ...] = (Path("."),)
    steps: tuple[int, ...] = (10, 150, 500, 1000, 2000)  # After which to report; none to skip.
    eval_rows: tuple[int, ...] = (2000, 20000)  # A run for each number.
    dtype: Literal["float32", "bfloat16"] = "float32"
    onednn: bool = True  # Take oneDNN for float32 on any chip, and not only where it is faster.


def _model(name: str, folder: Path, **sizes: int) -> Path:
    write_model(name, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    write_weights(folder, False, torch.device("cpu"))
    return folder


def _rows(path: Path, count: int, **longest: int) -> Path:
    rng = random.Random(0)

    def text(most: int) -> str:
        return "".join(rng.choices("abcdefgh", k=rng.randint(5, most)))

    rows = ({key: text(most) for key, most in longest.items()} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _watch(script: Path, flags: list[object], args: Args) -> list[list[float]]:
    """MiB now, MiB at the peak and CPU seconds: after each step, and at the end."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [*flags, "--device", "cpu", "--dtype", args.dtype, "--cache-dir", folder]
        words = map(str, [script, *flags, args.onednn, out := Path(folder, "notes")])
        command = [sys.executable, "-P", "-c", _WATCH, *words]
        # Importing this checkout's kernels has sized oneDNN's caches. Each must do so for itself.
        env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(out.read_text())


def training(root: Path, folder: Path, args: Args) -> list[float]:
    """Resident MiB after each of `args.steps`, and then the CPU milliseconds of a step."""
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 3}
    model = _model("llama-3m", folder / "trained", **sizes)
    data = _rows(folder / "answers.jsonl", 4000, prompt=60, completion=120)
    flags = ["--model", model, "--data", data, "--eval-split", 0, "--batch-size", 4]
    *notes, _ = _watch(root / "sft.py", [*flags, "--steps", max(args.steps)], args)
    step_seconds = (notes[-1][2] - notes[0][2]) / max(len(notes) - 1, 1)
    return [*(notes[step - 1][0] for step in args.steps), 1000 * step_seconds]


def evaluation(root: Path, folder: Path, args: Args) -> list[float]:
    """Peak MiB for each of `args.eval_rows`."""
    model, reward = _model("toy", folder / "evaluated"), folder / "reward.py"
    reward.write_text(_REWARD)
    data = _rows(folder / "prompts.jsonl", max(args.eval_rows), prompt=60)
    flags = ["--model", model, "--data", data, "--eval-data", data, "--reward", reward]
    flags += ["--steps", 0, "--max-new-tokens", 32, "--max-eval-rows"]
    return [_watch(root / "grpo.py", [*flags, rows], args)[-1][1] for rows in args.eval_rows]


def main(args: Args) -> None:
    print(machine(Compute("cpu", args.dtype)))
    parts = []
    if args.steps:
        parts.append((training, [*(f"MiB at step {n:,}" for n in args.steps), "CPU ms a step"]))
    if args.eval_rows:
        parts.append((evaluation, [f"Peak MiB for {n:,} evaluation rows" for n in args.eval_rows]))
    for measure, header in parts:
        rows = []
        for root in args.checkouts:
            with tempfile.TemporaryDirectory() as folder:
                rows.append([root, *map(round, measure(root.resolve(), Path(folder), args))])
        print(f"\n{table(['Checkout', *header], rows)}", end="", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
