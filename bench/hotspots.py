"""Where one warm step of a workload spends its time: the top operators of each phase.

    python -m bench hotspots --work grpo

Times are self times on a CPU, and kernel times on a GPU. The profiler slows small operators, so
decoding looks worse here than it is. Flags that are not listed here go to our script.
"""

import json
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from bench.runs import command
from bench.tables import PHASES, machine, table
from bench.workloads import MODEL, WORKLOADS, WorkName, local_model, prepare

Event = dict[str, Any]  # of a Chrome trace: `ts` and `dur` are in microseconds


@dataclass(frozen=True)
class Args:
    work: WorkName = "grpo"  # The workload.
    model: str = MODEL  # Hub id or folder.
    top: int = 8  # Operators per phase.


def self_times(operators: list[Event]) -> dict[str, list[float]]:
    """By name: each call's microseconds, less those of the calls inside it."""
    times: dict[str, list[float]] = defaultdict(list)
    stacks: dict[int, list[tuple[float, list[float], int]]] = defaultdict(list)  # by thread
    for event in sorted(operators, key=lambda e: (e["ts"], -e["dur"])):
        stack, own = stacks[event["tid"]], times[event["name"]]
        while stack and stack[-1][0] <= event["ts"]:
            stack.pop()
        if stack:
            _, callers, i = stack[-1]
            callers[i] -= event["dur"]
        stack.append((event["ts"] + event["dur"], own, len(own)))
        own.append(event["dur"])
    return times


def summary(events: list[Event], top: int) -> str:
    kernels = [e for e in events if e.get("cat") == "kernel"]
    operators, rows = kernels or [e for e in events if e.get("cat") == "cpu_op"], []
    for phase in PHASES:
        spans = [e for e in events if e.get("cat") == "user_annotation" and e["name"] == phase]
        if not spans:
            continue
        inside = [e for s in spans for e in operators if 0 <= e["ts"] - s["ts"] < s["dur"]]
        ranked = sorted(self_times(inside).items(), key=lambda item: -sum(item[1]))
        total = sum(span["dur"] for span in spans)
        lines = [(f"`{name[:60]}`", sum(calls), f"{len(calls):,}") for name, calls in ranked]
        lines[top:] = [("other operators", sum(line[1] for line in lines[top:]), "")]
        lines.append(("between operators", total - sum(line[1] for line in lines), ""))
        rows.append([f"**{phase}**", "", f"{total / 1e6:.3f}", "", ""])
        rows += [["", name, f"{t / 1e6:.3f}", f"{t / total:.0%}", n] for name, t, n in lines]
    return table(["Phase", "Operator", "Seconds", "Of the phase", "Calls"], rows)


def main(args: Args, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = prepare(WORKLOADS[args.work], local_model(args.model), 2, folder)
        argv = command(job, folder, ["--profile", *flags])  # which starts after the first step
        done = subprocess.run(argv, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        events = json.loads((folder / "run" / "trace.json").read_bytes())["traceEvents"]
    print(f"{args.work}: {args.model} on {machine()}\n\n{summary(events, args.top)}")


if __name__ == "__main__":
    main(*tyro.cli(Args, description=__doc__, return_unknown_args=True))
