"""The int8 product in Triton, for decoding. `int8.py` has the twin.

A product of a few rows is bound by reading the weights. Here they are expanded in registers, so
a weight costs one byte of traffic, where the twin's costs five.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.int8 import torch_int8

_FEW = 256  # rows; more share the twin's one expansion


@triton.jit(do_not_specialize=["rows"])
def _product_kernel(
    x: tl.tensor,  # [rows, IN]
    integers: tl.tensor,  # [outs, IN]
    scales: tl.tensor,  # [outs]
    y: tl.tensor,  # [rows, outs]
    rows: tl.tensor,
    outs: tl.tensor,
    IN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    out = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    scale = tl.load(scales + out, out < outs, 0.0)
    total = tl.zeros((BLOCK_OUT, BLOCK_ROWS), tl.float32)
    for start in range(0, IN, BLOCK_IN):
        i = start + tl.arange(0, BLOCK_IN)
        inside = (out[:, None] < outs) & (i[None, :] < IN)
        w = tl.load(integers + out[:, None].to(tl.int64) * IN + i[None, :], inside, 0)
        w = (w.to(tl.float32) * scale[:, None].to(tl.float32)).to(scale.dtype)  # as the twin rounds
        inside = (i[:, None] < IN) & (row[None, :] < rows)
        part = tl.load(x + i[:, None] + row[None, :] * IN, inside, 0.0)
        total = tl.dot(w, part, total, input_precision="ieee")
    inside = (out[:, None] < outs) & (row[None, :] < rows)
    tl.store(y + out[:, None] + row[None, :] * outs, total.to(scale.dtype), inside)


def _tiling(rows: int, dtype: torch.dtype) -> dict[str, int]:
    """Narrow in `out`, so that even one block of rows makes enough programs to fill a GPU."""
    tile = {"BLOCK_ROWS": 16 if rows <= 16 else 64, "BLOCK_OUT": 32}
    launch = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
    return tile | {"BLOCK_IN": 256 // dtype.itemsize} | launch


def triton_int8(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or x.ndim != 2 or not 0 < len(x) <= _FEW:
        return torch_int8(x, weight, scale)
    (outs, ins), rows, tiling = weight.shape, len(x), _tiling(len(x), x.dtype)
    y = x.new_empty(rows, outs)
    grid = triton.cdiv(rows, tiling["BLOCK_ROWS"]), triton.cdiv(outs, tiling["BLOCK_OUT"])
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        operands = x.contiguous(), weight.contiguous(), scale.contiguous()
        _product_kernel[grid](*operands, y, rows, outs, ins, **tiling)
    return y
