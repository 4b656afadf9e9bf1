"""How the time and memory of our GRPO step grow with group size, and with ten times the length.

    python -m bench scaling

Flags that are not listed here go to grpo.py.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import tyro

from bench.flops import useful_flops
from bench.runs import run_ours
from bench.tables import machine, phase_seconds, step_seconds, table
from bench.workloads import MODEL, Workload, groups, local_model, prepare
from infra.hf.model_config import read_config


@dataclass(frozen=True)
class Args:
    model: str = MODEL  # Hub id or folder.
    steps: int = 2  # Steps per size, at least 2. The first is not counted.
    prompts: int = 1  # Prompts per step.
    group_sizes: tuple[int, ...] = (2, 4, 8, 16)  # The lengths grow at the first of these.
    prompt_len: int = 128  # Tokens per prompt.
    new_tokens: int = 32  # Tokens per response.


def main(args: Args, flags: list[str]) -> None:
    if args.steps < 2:
        raise SystemExit("--steps must be 2 or more, since the first is not counted")
    model, prompt, new = local_model(args.model), args.prompt_len, args.new_tokens
    sizes = [(prompt, group, new) for group in args.group_sizes]
    sizes += [(prompt, args.group_sizes[0], 10 * new), (10 * prompt, args.group_sizes[0], new)]
    phases, base = ("generate", "reference", "update"), None
    header = [
        "Prompt",
        "Group",
        "New tokens",
        "s/step",
        *phases,
        "Peak GiB",
        "Time",
        "Useful FLOPs",
    ]
    print(f"{args.model} on {machine()}; prompts per step: {args.prompts}\n")
    print(table(header, []), end="")
    for size in sizes:
        work = Workload("grpo", groups(args.prompts, *size))
        with tempfile.TemporaryDirectory() as folder:
            run = run_ours(prepare(work, model, args.steps, Path(folder)), flags)
        assert run.lengths == [work.lengths] * args.steps
        seconds = median(step_seconds([run]))
        flops, _ = useful_flops(read_config(model), "grpo", work.lengths)
        base = base or (seconds, flops)
        numbers = [seconds, *(phase_seconds([run], name) for name in phases), run.memory]
        growth = [f"{seconds / base[0]:.1f}x", f"{flops / base[1]:.1f}x"]
        row = [*map(str, size), *(f"{x:.2f}" for x in numbers), *growth]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(*tyro.cli(Args, description=__doc__, return_unknown_args=True))
