"""For `bench.gpu`: whole steps of our scripts, beside transformers and TRL on the same tokens.

Our scripts run as a user starts them, with their default flags. Responses end at stop tokens, and
the peers' at the lengths that ours drew.
"""

import importlib.util
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.compare import check_lengths
from bench.made_up_models import write_model, write_weights
from bench.runs import Result, run_ours, run_peer
from bench.tables import phase_seconds, step_seconds
from bench.workloads import Job, Workload, groups, prepare
from infra.accel.compute import Compute
from infra.errors import UsageError

_WORK = [
    Workload("grpo", groups(8, 256, 8, 256), stop_one_in=128),
    Workload("dpo", [(512, [64 + 24 * i, 64 + 24 * (5 * i % 16)]) for i in range(16)]),
    Workload("ppo", [(64 + 3 * i, [128]) for i in range(64)], kl_coeff=0.05, stop_one_in=64),
]
_TOY_WORK = [
    replace(_WORK[0], lengths=groups(2, 4, 2, 6), stop_one_in=8),
    replace(_WORK[1], lengths=[(4, [3, 5]), (6, [4, 2])]),
    replace(_WORK[2], lengths=[(3, [6]), (5, [6])], stop_one_in=8),
]
_STEPS = 4  # of which the first is not counted
_COLUMNS = (
    "Work",
    "Side",
    "s/step",
    "Range",
    "Ours is",
    "Generate",
    "Update",
    "Peak GiB",
    "Start, s",
)


def all_weights(toy: bool) -> bool:
    if toy:
        return _compare("toy", _TOY_WORK[1:], 0, {"dpo": 1, "ppo": 1})
    return _compare("qwen-1.5b", _WORK, 0, {"grpo": 16, "dpo": 4, "ppo": 8})


def adapters(toy: bool) -> bool:
    """Adam's state for all weights of a 7B model would not fit one card."""
    if toy:
        return _compare("toy", _TOY_WORK[:1], 2, {"grpo": 2})
    return _compare("mistral-7b", _WORK, 16, {"grpo": 8, "dpo": 2, "ppo": 8})


def _compare(shape: str, works: list[Workload], lora_rank: int, peer_rows: dict[str, int]) -> bool:
    """The peers put `peer_rows` responses or pairs through a pass: about what 80 GB holds."""
    trained = f"LoRA of rank {lora_rank}" if lora_rank else "all weights trained"
    print(f"{shape}, {trained}\n\n| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}")
    passed = True
    with tempfile.TemporaryDirectory() as name:
        policy, reward = Path(name, "policy"), Path(name, "reward")
        for folder in policy, reward:
            write_model(shape, folder, whole_vocabulary=True)
            write_weights(folder, folder is reward, Compute().torch_device)
        for work in works:
            job = prepare(work, str(policy), _STEPS, Path(name), str(reward))
            passed &= _run_sides(replace(job, lora_rank=lora_rank), peer_rows[work.script])
    return passed


def _run_sides(job: Job, peer_rows: int) -> bool:
    script = job.work.script
    try:
        ours = run_ours(job)
    except SystemExit as error:
        _print_failure(script, "ours", error)
        return False
    _print_row(script, "ours", ours, ours)
    for peer in ("transformers",) if script == "ppo" else ("transformers", "trl"):  # TRL has no PPO
        needed = [peer, "peft"] if job.lora_rank else [peer]
        if missing := [name for name in needed if not importlib.util.find_spec(name)]:
            print(f"| {script} | {peer} | {missing[0]} is not installed |")
            continue
        try:
            result = _run_fitting(job, ours, peer, peer_rows)
            check_lengths(result.lengths, ours.lengths, peer)
            _print_row(script, peer, result, ours)
        except (SystemExit, UsageError) as error:
            _print_failure(script, peer, error)
    return "falling back" not in ours.settings


def _run_fitting(job: Job, ours: Result, peer: str, rows: int) -> Result:
    try:
        return run_peer(job, ours.lengths, rows, False, False, {}, installed=peer)
    except SystemExit as error:
        if rows == 1 or "OutOfMemoryError" not in str(error):
            raise
        return _run_fitting(job, ours, peer, rows // 2)


def _print_failure(script: str, side: str, error: BaseException) -> None:
    print(error, file=sys.stderr)
    print(f"| {script} | {side} | failed |")


def _print_row(script: str, side: str, result: Result, ours: Result) -> None:
    seconds = step_seconds([result])
    lead = "" if result is ours else f"{median(seconds) / median(step_seconds([ours])):.1f}x"
    cells = [script, f"{side} ({result.settings})", f"{median(seconds):.2f}"]
    cells += [f"{min(seconds):.2f} to {max(seconds):.2f}", lead]
    cells += [f"{phase_seconds([result], name):.2f}" for name in ("generate", "update")]
    cells += [f"{result.memory:.1f}", f"{result.startup + result.seconds[0]:.0f}"]
    print(f"| {' | '.join(cells)} |")
