"""Float32 matrix products through oneDNN, on the CPUs where torch's default leaves speed unused.

torch sends them to MKL, which on AMD's chips with AVX-512 runs at less than half of oneDNN's rate.
The choice goes by the chip and not by a timing, so that a resumed run rounds as the first did.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# torch and oneDNN each keep the plans of 1,024 shapes, and packed batches seldom repeat a shape.
# A few dozen are enough for all layers, and all tokens of a decoding batch, to share theirs. Set on
# import, since each cache is sized at its first use; and on any chip, for torch's 16-bit products.
for _cache in ("LRU_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


@functools.cache
def is_faster() -> bool:
    info, has_both = Path("/proc/cpuinfo"), torch.backends.mkl.is_available()
    # In 2.11 a row's rounding depends on how many others there are, so equal models could differ.
    has_both &= torch.backends.mkldnn.is_available() and torch.__version__ >= "2.13"
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and wide and info.exists() and "AuthenticAMD" in info.read_text()


def takes(*matrices: Tensor) -> bool:
    """Whether these go to oneDNN. `torch.backends.mkldnn.enabled = False` turns it off."""
    if not (is_faster() and torch.backends.mkldnn.enabled):
        return False
    plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu for x in matrices)
    return plain and all(x.dtype == torch.float32 and x.dim() == 2 and x.numel() for x in matrices)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, with no gradient. `b` may be `packed`."""
    if not (b.is_mkldnn or b.is_contiguous() or b.T.is_contiguous()):
        b = b.contiguous()  # other strides take a path that is a hundred times slower
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


def packed(weight: Tensor, rows: int) -> Tensor:
    """A copy in the order in which a product with about this many rows reads it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)


class Product(torch.autograd.Function):
    """x @ weight.T, with gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = product(grad, weight.T) if needs_x else None
        return grad_x, product(grad.T, x.T) if needs_weight else None
