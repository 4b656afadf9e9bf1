"""Two output heads fused with the divergence between their softmaxes, in plain torch.

This is the CPU's real path and the twin of `divergence_triton.py`. With s and t the student's and
the teacher's distributions at one token, and their mixture m = (1 - share) s + share t, it finds

    KL(s || m)   and   KL(t || m).

At share 1 the first is the reverse KL, at share 0 the second is the forward KL, and between those
they are the two terms of a Jensen-Shannon divergence. Only the student gets a gradient.

A sweep computes both models' logits, a chunk of the vocabulary at a time, and keeps none:

1. Each softmax's `top` and `total`, as in `chunked_softmax.py`, and with x = z - top its
   `lead` = sum(exp(x) (x - the other's x)). These give KL(s || t) and KL(t || s).
2. Only between 0 and 1, since m needs both totals: the two KLs, and `overlap` = sum(s t / m).
3. Backward. For a loss a KL(s || m) + b KL(t || m), and pull = a share - b (1 - share),

       dloss/dz = a s (log(s / m) - KL(s || m)) + pull (s t / m - s overlap).

Shapes: n tokens, d a model's hidden size, V vocabulary, C chunks of c entries, S ranks.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernels.chunked_softmax import chunk_width, head_gradients, multiply

_CPU_CHUNK = 2**19  # logits per chunk and model, as in `logprobs.py`
_GPU_CHUNK = 2**24
_FLOOR = -60.0  # exp(-60) is lost in any sum, and a CPU's exp is slow where it underflows


class Head(NamedTuple):
    """The distributions softmax(hidden @ weight.T / temperature)."""

    hidden: Tensor  # [n, d]
    weight: Tensor  # [V, d]
    temperature: float = 1.0

    def entries(self, first: int, count: int) -> "Head":
        return self._replace(weight=self.weight[first : first + count])


class Divergences(NamedTuple):
    """float32 [n] each."""

    student: Tensor  # KL(s || m)
    teacher: Tensor  # KL(t || m)
    reverse: Tensor  # KL(s || t) whatever the share, to log: it has no gradient


# [...] -> [S, ...], from the ranks that each hold a part of the vocabulary
Gather = Callable[[Tensor], Tensor]
# (student, teacher, share, gather=None)
FusedDivergences = Callable[..., Divergences]


class Sweeps(NamedTuple):
    """What differs between torch and Triton. Each function takes the student and the teacher.

    `norms` [2, 2, n] are each model's top and log(total), and `factors` [3, n] are (a, base, pull)
    in dloss/dz = s (a log(s / m) - base) + pull s t / m.
    """

    softmaxes: Callable[..., Tensor]  # -> [C, 2, 3, n]: each model's top, total and lead
    mixture: Callable[..., Tensor]  # norms, share -> [3, n]: the two KLs, and the overlap
    gradient: Callable[..., Tensor]  # norms, share, factors -> dloss/dz [n, c] of one chunk
    width: int  # that c


def torch_divergences(
    student: Head,
    teacher: Head,
    share: float,
    gather: Gather | None = None,
    tensor_cores: bool = False,
) -> Divergences:
    """Products have float32 operands or, with `tensor_cores`, those of the inputs' type."""
    hidden = student.hidden
    width = chunk_width(len(hidden), _GPU_CHUNK if hidden.is_cuda else _CPU_CHUNK)
    operands = hidden.dtype if tensor_cores else torch.float32
    softmaxes, mixture, gradient = (
        functools.partial(sweep, width, operands) for sweep in (_softmaxes, _mixture, _gradient)
    )
    return swept(Sweeps(softmaxes, mixture, gradient, width), student, teacher, share, gather)


def _logits(width: int, operands: torch.dtype, *heads: Head) -> Iterator[list[Tensor]]:
    """Both models' float32 logits [n, c], chunk after chunk."""
    rows = [head.hidden.to(operands) for head in heads]

    def product(hidden: Tensor, chunk: Head) -> Tensor:
        z = hidden.new_empty(len(hidden), len(chunk.weight), dtype=torch.float32)
        return multiply(hidden, chunk.weight.T, 1 / chunk.temperature, z)

    for first in range(0, len(heads[0].weight), width):
        yield [product(x, head.entries(first, width)) for x, head in zip(rows, heads, strict=True)]


def _exp_(x: Tensor) -> Tensor:
    return x.clamp_(min=_FLOOR).exp_()


def _softmaxes(width: int, operands: torch.dtype, student: Head, teacher: Head) -> Tensor:
    shape = math.ceil(len(student.weight) / width), 2, 3, len(student.hidden)
    parts = student.hidden.new_empty(shape, dtype=torch.float32)
    for part, logits in zip(parts, _logits(width, operands, student, teacher), strict=True):
        for (top, _, _), z in zip(part, logits, strict=True):
            z -= torch.amax(z, dim=1, out=top)[:, None]
        gap = logits[0] - logits[1]
        for (_, total, lead), e in zip(part, map(_exp_, logits), strict=True):
            torch.sum(e, dim=1, out=total)
            torch.sum(e.mul_(gap), dim=1, out=lead)
    parts[:, 1, 2].neg_()
    return parts


def _log_probabilities(logits: list[Tensor], norms: Tensor, share: float) -> tuple[Tensor, ...]:
    """log s, log t and log(s / m): [n, c] each."""
    log_s, log_t = (
        z.sub_(top[:, None]).sub_(log_total[:, None])
        for z, (top, log_total) in zip(logits, norms, strict=True)
    )
    if share in (0, 1):
        return log_s, log_t, log_s - log_t if share else torch.zeros_like(log_s)
    mixed = (log_t - log_s).add_(math.log(share)).logaddexp(log_s.new_full((), math.log1p(-share)))
    return log_s, log_t, mixed.neg_()


def _mixture(
    width: int, operands: torch.dtype, student: Head, teacher: Head, norms: Tensor, share: float
) -> Tensor:
    sums = norms.new_zeros(3, len(student.hidden))
    for logits in _logits(width, operands, student, teacher):
        log_s, log_t, ratio = _log_probabilities(logits, norms, share)
        teacher_ratio = (log_t - log_s).add_(ratio)
        sums[2] += _exp_(log_t + ratio).sum(dim=1)
        sums[0] += _exp_(log_s).mul_(ratio).sum(dim=1)
        sums[1] += _exp_(log_t).mul_(teacher_ratio).sum(dim=1)
    return sums


def _gradient(
    width: int,
    operands: torch.dtype,
    student: Head,
    teacher: Head,
    norms: Tensor,
    share: float,
    factors: Tensor,
) -> Tensor:
    [logits], (a, base, pull) = _logits(width, operands, student, teacher), factors[:, :, None]
    log_s, log_t, ratio = _log_probabilities(logits, norms, share)
    grad = _exp_(log_s).mul_((ratio * a).sub_(base))
    if share < 1:
        grad += _exp_(log_t.add_(ratio)).mul_(pull)
    return grad.to(operands)


# The steps that are the same for the torch and the Triton kernel


def swept(
    sweeps: Sweeps, student: Head, teacher: Head, share: float, gather: Gather | None
) -> Divergences:
    """With `gather`, the weights are this rank's rows. The gradient is then that of the sum of all
    ranks' losses, as everywhere under tensor parallelism.
    """
    _check_inputs(student, teacher, share)
    frozen = Head(teacher.hidden.detach(), teacher.weight.detach(), teacher.temperature)
    gather = gather or (lambda x: x[None])
    return Divergences(*_Divergences.apply(*student, frozen, share, sweeps, gather))


def _merge(parts: Tensor) -> Tensor:
    """[C, 2, 3, n], every chunk measured from its own tops -> [2, 3, n]."""
    tops, totals, leads = parts.unbind(2)
    top = tops.amax(dim=0)
    drop = tops - top
    leads, shrink = torch.addcmul(leads, drop - drop.flip(1), totals), drop.exp_()
    return torch.stack([top, (shrink * totals).sum(0), leads.mul_(shrink).sum(0)], dim=1)


class _Divergences(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        temperature: float,
        teacher: Head,
        share: float,
        sweeps: Sweeps,
        gather: Gather,
    ) -> tuple[Tensor, Tensor, Tensor]:
        student = Head(hidden, weight, temperature)
        top, total, lead = _merge(gather(_merge(sweeps.softmaxes(student, teacher)))).unbind(1)
        norms = torch.stack([top, total.log()], dim=1)
        reverse, forward = lead / total - (norms[:, 1] - norms[:, 1].flip(0))
        if share in (0, 1):
            sums = torch.stack([share * reverse, (1 - share) * forward, torch.ones_like(reverse)])
        else:
            sums = gather(sweeps.mixture(student, teacher, norms, share)).sum(dim=0)
        ctx.save_for_backward(hidden, weight, teacher.hidden, teacher.weight, norms, sums)
        ctx.rest = temperature, teacher.temperature, share, sweeps, gather
        outputs = sums[0].clone(), sums[1].clone(), reverse.clone()
        ctx.mark_non_differentiable(outputs[2])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, a: Tensor, b: Tensor, _: Tensor) -> Any:
        hidden, weight, teacher_hidden, teacher_weight, norms, (kl, _, overlap) = ctx.saved_tensors
        temperature, teacher_temperature, share, sweeps, gather = ctx.rest
        teacher = Head(teacher_hidden, teacher_weight, teacher_temperature)
        a, b = gather(torch.stack([a, b])).sum(dim=0)
        # At share 1, m is t, and the two terms that it multiplies cancel.
        pull = a * share - b * (1 - share) if share < 1 else torch.zeros_like(a)
        factors = torch.stack([a, a * kl + pull * overlap, pull])

        def grad_logits(first: int, chunk: Tensor) -> Tensor:
            heads = Head(hidden, chunk, temperature), teacher.entries(first, len(chunk))
            return sweeps.gradient(*heads, norms, share, factors)

        needs = ctx.needs_input_grad[:2]
        grads = head_gradients(hidden, weight, 1 / temperature, sweeps.width, grad_logits, *needs)
        return *grads, None, None, None, None, None


def _check_inputs(student: Head, teacher: Head, share: float) -> None:
    """A kernel would read out of bounds where torch would raise."""
    tensors = *student[:2], *teacher[:2]
    (n, d), (vocab, _), (_, other_d), _ = shapes = [tuple(x.shape) for x in tensors]
    if shapes != [(n, d), (vocab, d), (n, other_d), (vocab, other_d)]:
        raise ValueError(f"expected hidden [n, d] and weight [V, d] with one n and V, got {shapes}")
    if len({x.dtype for x in tensors}) > 1:
        raise ValueError(f"the heads mix {[x.dtype for x in tensors]}; cast them to one type")
    if not (student.temperature > 0 and teacher.temperature > 0 and 0 <= share <= 1):
        raise ValueError("temperatures must be above 0, and the share from 0 to 1")
