"""Episodes with the calculator: a GRPO step beside TRL's, and a rollout with tools that sleep.

    python -m bench tool-use

Each side samples for itself, so the table gives the episodes' lengths too.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

import tyro

from bench.runs import ROOT, launch_peer, peer_python
from bench.tables import machine, table
from bench.workloads import MODEL, local_model
from infra.accel.compute import Compute
from infra.flags import NonNegative, Size
from kernels import onednn
from tasks import calculator

Lines = list[dict[str, Any]]
_LR, _NEW_TOKENS = 1e-6, 96


@dataclass(frozen=True)
class Args:
    parts: tuple[Literal["trl", "sleep"], ...] = ("trl", "sleep")  # What to measure.
    model: str = MODEL  # Hub id or folder of a ChatML model.
    steps: Size = 1  # Steps per side. Beside TRL, the first counts only if it is alone.
    prompts: Size = 6  # Per step, as in the task.
    group_size: Size = 8  # Episodes per prompt.
    kl_coeff: NonNegative = 0.0  # Beside TRL. At 0, the task's, we skip groups with no signal.
    peer_micro_batch: Size = 2  # TRL's episodes per pass.
    longest_sleep: NonNegative = 20.0  # Seconds.


def ours(args: Args, flags: str, sleep: float = 0.0) -> tuple[Lines, Lines]:
    """The steps' metrics and samples."""
    with tempfile.TemporaryDirectory() as folder:
        words = f"""--data calculator --no-shuffle --max-eval-rows 1 --eval-group-size 1 --lr {_LR}
            --steps {args.steps} --batch-size {args.prompts} --group-size {args.group_size}
            --max-new-tokens {_NEW_TOKENS} --log-samples 9999 --max-rows 64 {flags}""".split()
        argv = [sys.executable, "grpo.py", "--model", args.model, "--out-dir", folder, *words]
        env = os.environ | {"LONGEST_SLEEP": str(sleep)}
        done = subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"grpo.py failed:\n{done.stderr[-4000:]}")
        logs = (
            Path(folder, f"{log}.jsonl").read_text().splitlines() for log in ("metrics", "samples")
        )
        metrics, samples = (list(map(json.loads, lines)) for lines in logs)
    return [m for m in metrics if "seconds" in m], [s for s in samples if s["split"] == "train"]


def trl(args: Args) -> dict[str, Any]:
    compute, rows = Compute(), calculator.rows("train")[: args.steps * args.prompts]
    on_cpu = compute.torch_device.type == "cpu"
    spec = {
        # As text, or `datasets` would fill every message up with the others' keys.
        "rows": [{"prompt": json.dumps(row["prompt"]), "answer": row["answer"]} for row in rows],
        "model": local_model(args.model),
        "steps": args.steps,
        "batch": args.prompts * args.group_size,
        "micro_batch": args.peer_micro_batch,
        "group_size": args.group_size,
        "new_tokens": _NEW_TOKENS,
        "temperature": 1.0,
        "kl_coeff": args.kl_coeff,
        "lr": _LR,
        "bf16": compute.torch_dtype.itemsize == 2,
        "head_skip": on_cpu,
        "onednn": on_cpu and onednn.is_faster(),
        "options": {},
        "lora_rank": 0,
    }
    return launch_peer(peer_python("grpo"), "trl_tools", spec, keep_memory=True)


def beside_trl(args: Args) -> str:
    (metrics, samples), theirs = ours(args, f"--kl-coeff {args.kl_coeff}"), trl(args)
    cold = int(args.steps > 1)  # steps that are left out
    samples, metrics = [s for s in samples if s["step"] > cold], metrics[cold:]
    timed = list(zip(theirs["seconds"], theirs["phases"], strict=True))[cold:]
    sides = {
        "ours": (
            [(m["seconds"], m["seconds/generate"]) for m in metrics],
            [(len(s["prompt_ids"]), [len(s["response_ids"])]) for s in samples],
            metrics[-1].get("peak_gpu_memory_gib") or metrics[-1]["peak_memory_gib"],
        ),
        theirs["settings"]: (
            [(seconds, phases["generate"]) for seconds, phases in timed],
            [pair for step in theirs["lengths"][cold:] for pair in step],
            theirs["memory"],
        ),
    }
    rows, own = [], median(m["seconds"] for m in metrics)
    for side, (times, tokens, memory) in sides.items():
        step, generate = map(median, zip(*times, strict=True))
        prompt, episode = fmean(p for p, _ in tokens), fmean(e for _, [e] in tokens)
        numbers = f"{step:.1f}", f"{generate:.1f}", f"{prompt:.0f}", f"{episode:.0f}"
        rows.append([side, *numbers, f"{memory:.1f}", f"{step / own:.1f}x"])
    header = ["Side", "s/step", "Generate", "Prompt tokens", "Episode tokens", "Peak GiB"]
    skipped = 0 if args.kl_coeff else fmean(m["no_signal"] for m in metrics)
    return table([*header, "Our speed"], rows) + f"\nWe skipped {skipped:.0%} of the groups.\n"


def sleeping(args: Args) -> str:
    rows, file = [], "bench/sleepy.py"
    for longest in 0.0, args.longest_sleep:
        flags = f"--kl-coeff 0 --tools --env {file}:Sleepy --reward {file}"
        metrics, samples = ours(args, flags, longest)
        for line in metrics:
            slept = [sum(s["sleeps"]) for s in samples if s["step"] == line["step"]]
            times = line["seconds/generate"], max(slept), sum(slept), line["idle_seconds"]
            rows.append([f"{longest:g}", line["step"], *(f"{x:.1f}" for x in times)])
    header = ["Longest sleep", "Step", "Rollout, s", "Its slowest episode sleeps", "All sleep"]
    return table([*header, "Generator idle"], rows)


def main(args: Args) -> None:
    print(f"{args.model} on {machine()}\n")
    for part in args.parts:
        print({"trl": beside_trl, "sleep": sleeping}[part](args), flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
