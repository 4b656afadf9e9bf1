"""x [B, in] times an int8 weight [out, in] that has a scale [out, 1] per row, in x's type."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Int8Product = Callable[[Tensor, Tensor, Tensor], Tensor]


def torch_int8(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Expands the weight, which costs little beside a product with many rows."""
    return F.linear(x, weight * scale)


def cpu_int8(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """For sampling only: torch's fused product is fast, but only if x is rounded to bfloat16."""
    if weight.size(1) % 16:  # it reads whole vectors
        return torch_int8(x, weight, scale)
    y = torch._weight_int8pack_mm(x.bfloat16().contiguous(), weight, scale[:, 0].bfloat16())
    return y.to(x.dtype)


def __getattr__(name: str) -> Any:
    """For programs from when `select_int8` was in this file."""
    if name == "select_int8":
        return getattr(importlib.import_module("kernels.select"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
