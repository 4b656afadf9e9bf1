"""A model's projections on a CPU: through oneDNN where that is faster, and thin ones for decoding.

A product of a few rows is bound by reading the weights. oneDNN reads them fastest from a packed
copy. MKL runs `x @ weight.T` with a thin x far below memory speed, but not `weight @ x.T` with a
slice of the weight's rows for each thread, which needs no second copy.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kernels import onednn

_FEW = 64  # rows; above this the plain product is as fast


def use_onednn(model: nn.Module) -> None:
    """Have the model's projections use oneDNN wherever it is faster."""
    for linear in _linears(model) if onednn.is_faster() else ():
        # Not a method: that would be a cycle, and keep a dropped model in memory.
        vars(linear)["forward"] = functools.partial(_linear, linear._parameters)


def on_rows(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A product for x [B, in], on any leading dimensions: transformers' blocks have two."""
    return product(x) if x.ndim <= 2 else product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _linear(parameters: dict[str, Any], x: Tensor) -> Tensor:
    if x.ndim > 2:
        return on_rows(functools.partial(_linear, parameters), x)
    weight, bias = parameters["weight"], parameters["bias"]
    if not onednn.takes(x, weight) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    out = onednn.Product.apply(x, weight)
    return out if bias is None else out + bias


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [B, in]."""
    if len(x) > _FEW or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    slices = math.gcd(len(weight), torch.get_num_threads())
    out = torch.bmm(weight.view(slices, -1, weight.size(1)), x.T.expand(slices, -1, -1))
    out = out.flatten(0, 1).T.contiguous()
    return out if bias is None else out + bias


def _for_decoding(linear: nn.Linear) -> Callable[[Tensor], Tensor]:
    weight, bias = linear.weight, linear.bias
    if not onednn.takes(weight):
        return functools.partial(thin_linear, weight=weight, bias=bias)
    packed = functools.cache(lambda: onednn.packed(weight, 16))

    def forward(x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, bias)
        out = onednn.product(x, packed())
        return out if bias is None else out + bias

    return forward


@contextmanager
def thin_linears(model: nn.Module) -> Iterator[None]:
    """Tune the model's projections on the CPU for decoding, while its weights stay as they are."""
    linears = _linears(model) if torch.backends.mkl.is_available() else []
    before = [vars(linear).get("forward") for linear in linears]
    for linear in linears:
        vars(linear)["forward"] = functools.partial(on_rows, _for_decoding(linear))
    try:
        yield
    finally:
        for linear, forward in zip(linears, before, strict=True):
            del vars(linear)["forward"]
            if forward:
                vars(linear)["forward"] = forward


def _linears(model: nn.Module) -> list[nn.Linear]:
    on_cpu = all(x.is_cpu or x.is_meta for x in model.parameters())  # not just offloaded to it
    return [m for m in model.modules() if type(m) is nn.Linear and on_cpu]
