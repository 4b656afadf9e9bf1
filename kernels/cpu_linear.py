"""Matrix products of a few rows on a CPU, which is what decoding consists of.

Such a product is bound by reading the weights. MKL runs `x @ weight.T` with a thin x far below
memory speed, but not `weight @ x.T` with a slice of the weight's rows for each thread. That is
about as fast as repacking the weights would be, and needs no second copy of them.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW = 64  # rows; above this the plain product is as fast


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [B, in]."""
    if len(x) > _FEW or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    slices = math.gcd(len(weight), torch.get_num_threads())
    out = torch.bmm(weight.view(slices, -1, weight.size(1)), x.T.expand(slices, -1, -1))
    out = out.flatten(0, 1).T.contiguous()
    return out if bias is None else out + bias


@contextmanager
def thin_linears(model: nn.Module) -> Iterator[None]:
    """Have the model's projections on the CPU use `thin_linear` for a while."""
    linears = [m for m in model.modules() if type(m) is nn.Linear and m.weight.is_cpu]
    linears = linears if torch.backends.mkl.is_available() else []
    for linear in linears:
        vars(linear)["forward"] = functools.partial(
            thin_linear, weight=linear.weight, bias=linear.bias
        )
    try:
        yield
    finally:
        for linear in linears:
            del vars(linear)["forward"]
