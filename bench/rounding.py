"""How closely training with rounded weights and moments follows float32, at RLHF's small rates.

    python -m bench rounding

Each row fine-tunes the same model on the same sums, and gives its held-out loss, its gain as a
share of float32's, and the loss of its export in transformers. The last line is the error of
adding up micro-batches' gradients in bfloat16.
"""

import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from bench.tables import machine, table
from data import Sample, pack
from infra.accel.compute import Compute
from infra.hf.export import export
from infra.hf.weights import load_lm
from infra.optim import OptimArgs, Optimizer
from infra.text.encode import encode_responses
from infra.text.tokenizer import load_tokenizer
from model import Transformer
from tasks.arithmetic import rows


@dataclass(frozen=True)
class Args:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its weights must be stored in bfloat16.
    lr: float = 3e-6
    steps: int = 10
    batch_size: int = 2
    micro_batches: int = 256  # Gradients to add up.


_SAFEGUARDS_OFF: dict[str, Any] = {
    "": nullcontext(),
    # Dice that always fall halfway round to the nearest.
    ", rounded to nearest": mock.patch("kernels.adamw._hash", lambda x: torch.full_like(x, 0x8000)),
    ", centred in their cells": mock.patch("infra.hf.weights.spread_in_cells"),
}
# --dtype, --param-dtype, --optim-dtype, and the safeguard that is turned off.
_ROWS: list[tuple[Any, Any, Any, str]] = [
    ("float32", "float32", "float32", ""),
    ("bfloat16", "float32", "float32", ""),
    ("float16", "float32", "float32", ""),
    ("bfloat16", "bfloat16", "float32", ""),
    ("bfloat16", "bfloat16", "bfloat16", ""),
    ("bfloat16", "bfloat16", "int8", ""),
    ("bfloat16", "float32", "float32", ", centred in their cells"),
    ("bfloat16", "bfloat16", "float32", ", rounded to nearest"),
]


def _loss(model: Transformer, samples: list[Sample]) -> Tensor:
    return -model(pack(samples, model.device)).logp.mean()


@torch.no_grad()
def _exported_loss(model: Transformer, source: str, samples: list[Sample]) -> float:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        export(model, source, load_tokenizer(source), Path(folder))
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
        total = 0.0
        for s in samples:
            logits = loaded(torch.tensor([s.prompt + s.response])).logits[0, len(s.prompt) - 1 : -1]
            total += F.cross_entropy(logits, torch.tensor(s.response), reduction="sum").item()
    return total / sum(s.length for s in samples)


def _accumulation_errors(model: Transformer, samples: list[Sample]) -> dict[int, float]:
    """For the last block's matrices, after 4, 16, 64... micro-batches of one row."""
    last = model.requires_grad_(False).layers[-1]
    matrices: list[Any] = [p for p in last.parameters() if p.ndim > 1]
    exact, errors = [torch.zeros_like(p, dtype=torch.float32) for p in matrices], {}
    for p, total in zip(matrices, exact, strict=True):
        p.requires_grad_().register_hook(lambda grad, total=total: (total.add_(grad), None)[1])
    for count, sample in enumerate(samples, start=1):
        _loss(model, [sample]).backward()
        if count in (4, 16, 64, 256, 1024):
            gaps = [(total - p.grad).norm() for p, total in zip(matrices, exact, strict=True)]
            errors[count] = float(torch.stack(gaps).norm() / torch.nn.utils.get_total_norm(exact))
    return errors


def main(args: Args) -> None:
    tokenizer = load_tokenizer(args.model)
    train, held_out = (
        [encode_responses(tokenizer, row["prompt"], [row["answer"]])[0] for row in rows(split)]
        for split in ("train", "eval")
    )
    columns = "Products", "Weights", "Moments", "Loss before", "After", "Gain", "Export's loss"
    print(f"{machine()}\n\n{table(columns, [])}", end="")
    gains = []
    for products, weights, moments, flaw in _ROWS:
        with _SAFEGUARDS_OFF[flaw]:
            kernels: Any = "torch" if flaw else "auto"  # Triton's hash cannot be replaced
            compute = Compute(dtype=products, param_dtype=weights, kernels=kernels)
            model = load_lm(args.model, compute, trainable=True)
            before = _loss(model, held_out[:16]).item()
            optimizer = Optimizer(model, OptimArgs(args.lr, optim_dtype=moments), args.steps)
            for first in range(0, args.steps * args.batch_size, args.batch_size):
                _loss(model, train[first : first + args.batch_size]).backward()
                optimizer.step()
        after = _loss(model, held_out[:16]).item()
        gains.append(before - after)
        cells = products, weights + flaw, moments, f"{before:.3f}", f"{after:.3f}"
        exported = _exported_loss(model, args.model, held_out[:16])
        print(f"| {' | '.join(cells)} | {gains[-1] / gains[0]:.0%} | {exported:.3f} |", flush=True)

    errors = _accumulation_errors(model, train[: args.micro_batches])
    print("\nError of a bfloat16 sum:", ", ".join(f"{e:.2%} of {n}" for n, e in errors.items()))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
