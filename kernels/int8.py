"""x [B, in] times an int8 weight [out, in] that has a scale [out, 1] per row, in x's type."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.chips import before_ampere
from kernels.select import Choice, _load_triton, _select, compare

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


@functools.cache
def select_int8(
    choice: Choice, device: torch.device, dtype: torch.dtype, warn: Callable[[str], None]
) -> Int8Product:
    """As `select_logprobs`, for this product."""
    if choice == "auto" and before_ampere(device):
        return torch_int8

    def checked() -> Int8Product:
        _load_triton(device, dtype)
        from kernels.int8_triton import triton_int8

        generator = torch.Generator().manual_seed(0)
        x = torch.randn(70, 272, generator=generator).to(device, dtype)
        weight = torch.randint(-127, 128, (80, 272), generator=generator).to(device, torch.int8)
        scale = torch.rand(80, 1, generator=generator).to(device, dtype)

        def results(product: Int8Product) -> dict[str, Tensor]:
            return {f"int8 product of {n} rows": product(x[:n], weight, scale) for n in (3, 70)}

        compare("Triton", results, triton_int8, torch_int8)
        return triton_int8

    return _select(choice, device, checked, warn) or torch_int8
