"""distill.py's step beside TRL's DistillationTrainer, and its kernel's memory beside plain logits.

    python -m bench distillation
    python -m bench distillation --work default --stock --no-memory

Both sides run the reverse KL on the same prompts and response lengths, each in a process of its
own. TRL gets our matrix library and allocator settings, as in `python -m bench compare`. Exits
with status 1 unless the fused kernels need under a quarter of the memory that plain logits do.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

import torch
import tyro
from torch import Tensor

from bench.compare import check_lengths
from bench.kernel_memory import _peak_bytes
from bench.runs import Result, run_ours, run_peer
from bench.tables import machine, phase_seconds, step_seconds, table
from bench.workloads import MODEL, Workload, groups, local_model, prepare
from infra.accel.compute import Compute
from infra.errors import UsageError, require
from infra.flags import Size
from infra.hf.model_config import read_config
from infra.teacher import TeacherArgs
from kernels import onednn
from kernels.divergence import Head
from kernels.select import select_divergences

_WORKLOADS = {
    "default": Workload("distill", groups(16, 39, 1, 12), preamble=27),  # as the default task's
    "groups": Workload("distill", groups(2, 128, 8, 32), peer_micro_batch=4),  # as GRPO's
    "unshared": Workload("distill", groups(16, 32, 1, 32)),
}
_Kernel = Literal["plain", "torch", "triton"]


@dataclass(frozen=True)
class Args:
    # A shared opening, groups of responses to a prompt, or no token in common.
    work: tuple[Literal["default", "groups", "unshared"], ...] = ("default", "groups", "unshared")
    model: str = MODEL  # The student.
    teacher: str = TeacherArgs.teacher  # Its teacher.
    steps: Size = 3  # Steps per process. The first is not counted.
    peer_micro_batch: Size | None = None  # TRL's rows in a pass; by default the workload's.
    stock: bool = False  # Also time TRL with nothing lent to it.
    memory: bool = True  # Measure the kernel's peak, at the two models' sizes.
    tokens: Size = 2048  # Rows of hidden states for that.


def _plain(student: Head, teacher: Head) -> Tensor:
    log_s, log_t = (
        (h.hidden @ h.weight.T).log_softmax(1, torch.float32) for h in (student, teacher)
    )
    return (log_s.exp() * (log_s - log_t)).sum(dim=1)


def _peak(name: _Kernel, tokens: int, vocab_size: int, widths: tuple[int, int]) -> int:
    """The bytes that a forward and backward pass adds to its inputs, gradients included."""
    device, dtype = Compute().torch_device, Compute().torch_dtype
    fused = name != "plain" and select_divergences(name, device, dtype, widths, 1.0, print)

    def random(rows: int, d: int, std: float) -> Tensor:
        return torch.empty(rows, d, device=device, dtype=dtype).normal_(std=std)

    student, teacher = (Head(random(tokens, d, 1), random(vocab_size, d, 0.02)) for d in widths)
    inputs = student.hidden.requires_grad_(), student.weight.requires_grad_()
    before = _peak_bytes(device)
    kl = fused(student, teacher, 1.0).student if fused else _plain(student, teacher)
    torch.autograd.grad(kl.sum(), inputs)
    return _peak_bytes(device) - before


def _memory(model: str, teacher: str, tokens: int) -> None:
    config, on_gpu = read_config(model), Compute().torch_device.type == "cuda"
    sizes = tokens, config.vocab_size, (config.hidden_size, read_config(teacher).hidden_size)
    names: list[_Kernel] = ["plain", "torch", "triton"]
    peaks = {}
    for name in names[: 2 + on_gpu]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[name] = pool.submit(_peak, name, *sizes).result()
    plain = max(peaks["plain"], 1)
    rows = [(name, f"{peak / 2**20:,.0f}", f"{peak / plain:.1%}") for name, peak in peaks.items()]
    print(table(["Kernel", "Peak, MiB", "Share of plain"], rows), flush=True)
    if 4 * max(peak for name, peak in peaks.items() if name != "plain") >= plain:
        sys.exit("a fused kernel needed a quarter or more of the memory of plain logits")


def _sides(work: Workload, model: str, teacher: str, args: Args) -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(work, model, args.steps, Path(folder))
        lengths, results = [work.lengths] * args.steps, {}
        results["ours"] = run_ours(job, ["--teacher", teacher])
        for side, lent in [("TRL", True), ("TRL, stock", False)][: 1 + args.stock]:
            options, library = {"teacher": teacher}, lent and onednn.is_faster()
            results[side] = run_peer(
                job, lengths, args.peer_micro_batch, lent, lent, options, library
            )
    for side, result in results.items():
        check_lengths(result.lengths, lengths, side)
    return results


def main(args: Args) -> None:
    require(args.steps > 1, "--steps must be 2 or more, since the first is not counted")
    model, teacher = local_model(args.model), local_model(args.teacher)
    print(f"{args.teacher} into {args.model}, on {machine()}\n")
    rows = []
    for name in args.work:
        sides = _sides(_WORKLOADS[name], model, teacher, args)
        ours = median(step_seconds([sides["ours"]]))
        for side, run in sides.items():
            seconds = median(step_seconds([run]))
            cells = seconds, phase_seconds([run], "generate"), run.memory, seconds / ours
            rows.append([name, side, *(f"{x:.2f}" for x in cells)])
            print(*rows[-1], file=sys.stderr)
    if rows:
        print(table(["Work", "Side", "Step, s", "Generating, s", "Peak, GiB", "Over ours"], rows))
    if args.memory:
        _memory(model, teacher, args.tokens)


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, description=__doc__))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
