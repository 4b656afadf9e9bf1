"""A softmax over the output head, a chunk of the vocabulary at a time: the steps that are the same
for the torch and the Triton kernel.

For one token with logits z = weight @ hidden / temperature, let

    top = max(z),   x = z - top,   total = sum(exp(x)),   moment = sum(exp(x) * x).

These three numbers can be found per chunk and merged (Milakov and Gimelshein 2018), and they are
all that the log-probability, the entropy and their gradients need of the other chunks.
Chunks cut the vocabulary and not the tokens, so each row of the weight's gradient is written once.

Shapes: n tokens, d hidden size, V vocabulary, C chunks of c entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernels import onednn


class Softmax(NamedTuple):
    """Each token's distribution in three float32 numbers: [n] each."""

    top: Tensor
    total: Tensor
    moment: Tensor

    def logp(self, logit: Tensor) -> Tensor:
        return logit - self.top - self.total.log()

    def entropy(self) -> Tensor:
        return self.total.log() - self.moment / self.total

    def gradient(
        self, grad_logp: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(hit, base, slope), each [n], such that dloss/dz = hit onehot + exp(x) (base + slope x).

        With p = exp(x) / total:  dlogp/dz = onehot - p,  dentropy/dz = -p (x - moment / total).
        """
        zeros = torch.zeros_like(self.total)
        hit = zeros if grad_logp is None else grad_logp.contiguous()
        slope = zeros if grad_entropy is None else -grad_entropy / self.total
        return hit, -(hit + slope * self.moment) / self.total, slope


def merge_chunks(tops: Tensor, totals: Tensor, moments: Tensor) -> Softmax:
    """[C, n] each, every chunk measured from its own top -> the whole vocabulary."""
    top = tops.amax(dim=0)
    drop = tops - top
    shrink = drop.exp()
    return Softmax(top, (shrink * totals).sum(0), (shrink * (moments + drop * totals)).sum(0))


def chunk_width(n: int, logits: int) -> int:
    """The c at which a chunk has about this many logits, in whole tiles for the matrix products."""
    return max(1, logits // max(n, 1) // 256) * 256


def multiply(a: Tensor, b: Tensor, scale: float, out: Tensor, add: bool = False) -> Tensor:
    """Write, or add, scale * a @ b to the float32 `out`. With `out=`, autocast leaves it alone."""
    # For the tensor cores. By default the twin's `a` is float32, so it can be the check on this.
    if a.is_cuda and a.dtype != torch.float32:
        return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), alpha=scale, out=out)
    if onednn.takes(a, b):
        product = onednn.product(a, b.T)
        return out.add_(product, alpha=scale) if add else torch.mul(product, scale, out=out)
    return torch.addmm(out, a.float(), b.float(), beta=int(add), alpha=scale, out=out)


def head_gradients(
    hidden: Tensor,
    weight: Tensor,
    scale: float,  # 1 / temperature
    width: int,
    grad_logits: Callable[[int, Tensor], Tensor],  # (first entry, its chunk [c, d]) -> [n, c]
    needs_hidden: bool,
    needs_weight: bool,
    grad_weight: Tensor | None = None,  # to write into, a chunk after its `grad_logits`
) -> tuple[Tensor | None, Tensor | None]:
    """Carry each chunk's dloss/dz back through z = scale * hidden @ weight.T."""
    # float32, since a 16-bit sum would be rounded once per chunk
    grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needs_hidden else None
    if needs_weight and grad_weight is None:
        grad_weight = weight.new_empty(weight.shape)
    for first in range(0, len(weight), width):
        chunk = weight[first : first + width]
        grad = grad_logits(first, chunk)
        if grad_hidden is not None:
            multiply(grad, chunk, scale, grad_hidden, add=True)
        if grad_weight is not None:
            rows = grad_weight[first : first + width]
            if rows.dtype == torch.float32:
                multiply(grad.T, hidden, scale, rows)
            else:
                torch.addmm(rows, grad.T.to(rows.dtype), hidden, beta=0, alpha=scale, out=rows)
        del grad  # or two chunks would be alive at once
    return grad_hidden, grad_weight  # autograd rounds each to its input's dtype


def check_inputs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> None:
    """A kernel would read out of bounds where torch would raise."""
    shapes = [list(x.shape) for x in (hidden, weight, targets)]
    if hidden.dim() != 2 or shapes[1][1:] != shapes[0][1:] or shapes[2] != shapes[0][:1]:
        raise ValueError(f"expected hidden [n, d], weight [V, d] and targets [n], got {shapes}")
    if hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} but weight is {weight.dtype}; cast one")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
