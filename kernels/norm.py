"""RMSNorm with a short backward pass on a CPU, where torch's is a dozen passes over the input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last dimension."""
    plain = x.is_cpu and type(x) is Tensor and not torch.compiler.is_compiling()
    if plain and x.requires_grad:
        return _Norm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm's kernel at a mean of 0, plus the term that it takes off for the mean."""
        x, weight = ctx.saved_tensors
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2
        scale = (squares / len(weight) + ctx.eps).rsqrt()
        needs = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, needs
        )
        with torch.autocast("cpu", enabled=False):
            mean = (grad @ weight)[..., None] / len(weight)
        return grad_x.add_(scale * mean), grad_weight, None
