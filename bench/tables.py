"""Measurements as Markdown, and the machine that they were made on."""

import json
import os
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch

from bench.flops import FORMULA, useful_flops
from bench.runs import Result
from bench.workloads import WORKLOADS, Workload
from infra.accel.compute import Compute
from model import Config

SIDES = {
    "ours": "ours",
    "busy": "ours, beside a busy process",
    "other": "other checkout",
    "other-busy": "other checkout, beside a busy process",
    "trl": "TRL",
    "trl-skip": "TRL, head skip",
    "trl-onednn": "TRL, head skip, oneDNN",
}
PHASES = ("generate", "reference", "reward", "critic", "update")

Results = dict[str, dict[str, list[Result]]]  # by workload and side: one per repeat


def machine(compute: Compute | None = None, threads: int | None = None) -> str:
    """By default, with the device, precision and threads that a script takes unasked."""
    compute, info = compute or Compute(), Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    chip = f"{found[1] if found else platform.machine()} ({os.cpu_count()} logical cores)"
    if compute.torch_device.type == "cuda":
        chip = f"{torch.cuda.get_device_name()}, {chip}"
    dtype = str(compute.torch_dtype).removeprefix("torch.")
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{chip}, threads: {threads or torch.get_num_threads()}, {dtype}, {software}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def warm(runs: Sequence[Result], measure: Callable[[Result, int], float]) -> list[float]:
    """A number from each step. The first of several is left out: it also allocates memory."""
    return [measure(r, step) for r in runs for step in range(1, len(r.seconds)) or [0]]


def step_seconds(runs: Sequence[Result]) -> list[float]:
    return warm(runs, lambda run, step: run.seconds[step])


def phase_seconds(runs: Sequence[Result], name: str) -> float:
    return median(warm(runs, lambda run, step: run.phases[step].get(name, 0.0)))


def _headline(runs: Sequence[Result]) -> tuple[float, float, float]:
    startup = median(run.startup for run in runs)
    return median(step_seconds(runs)), max(run.memory for run in runs), startup


def _details(runs: Sequence[Result], work: Workload, config: Config, rate: float) -> list[str]:
    def shares(run: Result, step: int) -> tuple[float, float]:
        whole, update = useful_flops(config, work.script, run.lengths[step], work.preamble)
        return whole / run.seconds[step] / rate, update / run.phases[step]["update"] / rate

    rest = warm(runs, lambda run, step: run.seconds[step] - sum(run.phases[step].values()))
    tokens = warm(runs, lambda run, step: sum(sum(group) for _, group in run.lengths[step]))
    return [
        *(f"{x:.2f}" if (x := phase_seconds(runs, name)) else "" for name in PHASES),
        f"{median(rest):.2f}",
        f"{median(tokens):,.0f}",
        f"{median(warm(runs, lambda run, step: shares(run, step)[0])):.0%}",
        f"{median(warm(runs, lambda run, step: shares(run, step)[1])):.0%}",
    ]


def comparison(results: Results, config: Config, rate: float) -> str:
    totals, details, notes = [], [], []
    for work, sides in results.items():
        for side, runs in ((side, sides[side]) for side in SIDES if side in sides):
            name = SIDES[side] + (f" (reused from {runs[0].reused})" if runs[0].reused else "")
            (seconds, memory, startup), all_seconds = _headline(runs), step_seconds(runs)
            ratios = [""] * 3
            if side != "ours" and "ours" in sides:
                ours = _headline(sides["ours"])
                ratios = [f"{x:.2f}x" for x in (seconds / ours[0], ours[1] / memory)]
                ratios.append(f"{ours[2] / startup:.2f}x")
            spread = f"{min(all_seconds):.2f}-{max(all_seconds):.2f} ({len(all_seconds)})"
            # Both, since work that is put off until it is needed falls into the first step.
            first_step = f"{startup:.1f} / {median(r.startup + r.seconds[0] for r in runs):.1f}"
            totals.append(
                [work, name, f"{seconds:.2f}", spread, f"{memory:.2f}", first_step, *ratios]
            )
            if not WORKLOADS[work].places:
                details.append([work, name, *_details(runs, WORKLOADS[work], config, rate)])
            notes.append(f"- {work}, {SIDES[side]}: {runs[0].settings}\n")
        # Only reused figures can differ: from another number of steps, or other random draws.
        drawn = {json.dumps(run.lengths) for runs in sides.values() for run in runs}
        if WORKLOADS[work].stop_one_in and len(drawn) > 1:
            notes.append(f"- **{work}: the runs have different lengths, so ratios are rough.**\n")
    first = ["Work", "Side", "s/step", "Range (steps)", "Peak GiB", "First step starts / ends, s"]
    first += ["Our speed", "Our memory", "Our start-up"]
    second = ["Work", "Side", *PHASES, "other", "Response tokens"]
    second += ["Matmul share: step", "Matmul share: update"]
    legend = (
        "Medians over steps and repeats, without the first of several; phases are in seconds. "
        f"Shares are useful FLOPs over the measured matmul rate, {rate / 1e9:,.0f} GFLOP/s. "
        f"{FORMULA}\n"
    )
    return "\n".join([table(first, totals), table(second, details), legend, "".join(notes)])
