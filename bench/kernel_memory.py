"""Peak memory of the fused head against plain logits, over one forward and backward pass.

    python -m bench kernel-memory

Each runs in a process of its own. The peak is what the pass adds to its inputs, gradients included.
Exits with status 1 unless the fused kernels need under a quarter of what plain logits do.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch
import tyro
from torch import Tensor

from kernels.select import select_logprobs


@dataclass(frozen=True)
class Args:
    tokens: int = 4096  # Rows of hidden states.
    vocab_size: int = 128_256  # Rows of the head's weight.
    hidden_size: int = 576  # Columns of both.
    device: Literal["cpu", "cuda"] = "cpu"  # cpu is float32; cuda is bfloat16, and adds Triton.


def _plain_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Plain logits at their leanest: the entropy gets no gradient, and is found in slices."""
    logp = ((hidden / temperature) @ weight.T).log_softmax(dim=-1, dtype=torch.float32)
    entropy = torch.cat([-(rows.exp() * rows).sum(dim=-1) for rows in logp.detach().split(128)])
    return logp.gather(1, targets[:, None])[:, 0], entropy


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _measure(name: Literal["plain", "torch", "triton"], args: Args) -> tuple[int, float]:
    """Bytes and seconds."""
    device = torch.device(args.device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    function = _plain_logprobs if name == "plain" else select_logprobs(name, device, dtype, print)
    torch.manual_seed(0)
    hidden = torch.randn(args.tokens, args.hidden_size, device=device, dtype=dtype)
    weight = hidden.new_empty(args.vocab_size, args.hidden_size).normal_(std=0.02)
    targets = torch.randint(args.vocab_size, (args.tokens,), device=device)
    inputs = hidden.requires_grad_(), weight.requires_grad_()

    before, seconds = _peak_bytes(device), 0.0
    for _ in range(2 if device.type == "cuda" else 1):  # a GPU's first pass compiles
        start = time.perf_counter()
        logp, _entropy = function(hidden, weight, targets, 0.7)
        torch.autograd.grad(logp.sum(), inputs)
        peak, seconds = _peak_bytes(device), time.perf_counter() - start
    return peak - before, seconds


def main(args: Args) -> None:
    names = ["plain", "torch"] + ["triton"] * (args.device == "cuda")
    peaks: list[int] = []
    print("| Kernel | Peak, MiB | Share of plain | Seconds |\n|---|---|---|---|")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, seconds = pool.submit(_measure, name, args).result()  # type: ignore[arg-type]
        peaks.append(peak)
        share = peak / max(peaks[0], 1)
        print(f"| {name} | {peak / 2**20:,.0f} | {share:.1%} | {seconds:.3g} |", flush=True)
    if 4 * max(peaks[1:]) >= peaks[0]:
        sys.exit("a fused kernel needed a quarter or more of the memory of plain logits")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
