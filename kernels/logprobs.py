"""The output head fused with log-probability and entropy, in plain torch.

This is the CPU's real path and the twin of `logprobs_triton.py`. `chunked_softmax.py` has the
formulas and names the shapes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernels.chunked_softmax import (
    Softmax,
    check_inputs,
    chunk_width,
    head_gradients,
    merge_chunks,
    multiply,
)

# (hidden [n, d], weight [V, d], targets [n], temperature) -> (logp [n], entropy [n])
FusedLogprobs = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

_CPU_CHUNK = 2**19  # logits per chunk: few enough to stay in cache between elementwise passes
_GPU_CHUNK = 2**24  # enough to hide the cost of launching those passes
_KEEP = 2**26  # up to this many logits (256 MiB) are kept, which saves one matrix product in four
_FLOOR = -60.0  # of x: exp(-60) is lost in any sum, and a CPU's exp is slow where it underflows


def torch_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float = 1.0,
    tensor_cores: bool = False,
) -> tuple[Tensor, Tensor]:
    """Log-probability of each target, and entropy, under softmax(hidden @ weight.T / temperature).

    Both are float32 [n] and differentiable. A target outside the vocabulary has a logp of NaN.
    Products have float32 operands or, with `tensor_cores`, those of the inputs' type.
    """
    check_inputs(hidden, weight, targets, temperature)
    training = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    keep = training and len(hidden) * len(weight) <= _KEEP
    operands = hidden.dtype if tensor_cores else torch.float32
    return _TorchLogprobs.apply(hidden, weight, targets, 1 / temperature, keep, operands)


def _logits(hidden: Tensor, chunk: Tensor, scale: float) -> Tensor:
    """[n, d], [c, d] -> [n, c], in float32 since bf16 rounds a logit of 20 to the nearest 1/8."""
    z = hidden.new_empty(len(hidden), len(chunk), dtype=torch.float32)
    return multiply(hidden, chunk.T, scale, z)


def _locate(targets: Tensor, first: int, size: int) -> tuple[Tensor, Tensor]:
    """A valid column [n, 1] of a chunk for each token, and whether [n] its target is there."""
    column = (targets - first).clamp(0, size - 1)
    return column[:, None], column + first == targets


class _TorchLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: float,
        keep: bool,
        operands: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        width = chunk_width(len(hidden), _GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK)
        chunks, kept = weight.split(width), []
        tops, totals, moments = hidden.new_empty(3, len(chunks), len(hidden), dtype=torch.float32)
        target_logit = torch.full_like(tops[0], torch.nan)
        for i, chunk in enumerate(chunks):
            z = _logits(hidden.to(operands), chunk, scale)
            column, here = _locate(targets, i * width, len(chunk))
            target_logit = torch.where(here, z.gather(1, column)[:, 0], target_logit)
            tops[i] = z.amax(dim=1)
            x = (z - tops[i, :, None]).clamp_(min=_FLOOR)
            e = x.exp()
            totals[i] = e.sum(dim=1)
            moments[i] = e.mul_(x).sum(dim=1)
            if keep:
                kept.append(z)
        softmax = merge_chunks(tops, totals, moments)
        ctx.save_for_backward(hidden, weight, targets, *softmax, *kept)
        ctx.scale, ctx.width, ctx.operands = scale, width, operands
        ctx.set_materialize_grads(False)  # an unused output's gradient arrives as None
        return softmax.logp(target_logit), softmax.entropy()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logp: Tensor | None, grad_entropy: Tensor | None) -> Any:
        hidden, weight, targets, top, total, moment, *kept = ctx.saved_tensors
        hit, base, slope = Softmax(top, total, moment).gradient(grad_logp, grad_entropy)
        rows = hidden.to(ctx.operands)

        def grad_logits(first: int, chunk: Tensor) -> Tensor:
            z = kept[first // ctx.width] if kept else _logits(rows, chunk, ctx.scale)
            x = (z - top[:, None]).clamp_(min=_FLOOR)
            if grad_entropy is None:
                grad = x.exp_().mul_(base[:, None])
            else:
                grad = x.exp().mul_(x.mul_(slope[:, None]).add_(base[:, None]))
            column, here = _locate(targets, first, len(chunk))
            return grad.scatter_add_(1, column, (hit * here)[:, None]).to(ctx.operands)

        needs = ctx.needs_input_grad[:2]
        grads = head_gradients(hidden, weight, ctx.scale, ctx.width, grad_logits, *needs)
        return *grads, None, None, None, None
