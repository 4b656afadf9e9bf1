"""The AdamW step of `adamw.py` in Triton: one pass over memory, and no temporaries."""

import triton
import triton.language as tl
from torch import Tensor

from kernels.adamw import BLOCK, Moments, Step

_BLOCKS = 32  # per program


@triton.jit
def _write(pointers: tl.tensor, x: tl.tensor, dice: tl.tensor, inside: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = (x.to(tl.int32, bitcast=True) + (dice & 0xFFFF)) >> 16
        tl.store(pointers, bits.to(tl.int16).to(tl.bfloat16, bitcast=True), mask=inside)
    else:
        tl.store(pointers, x, mask=inside)


@triton.jit(do_not_specialize=["key", "gap"])
def _adamw_kernel(
    weights: tl.tensor,
    grads: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    first_scales: tl.tensor,  # unused unless the moments are uint8, as is the next
    second_scales: tl.tensor,
    grad_scale: tl.tensor,
    weight1: tl.tensor,
    weight2: tl.tensor,
    keep: tl.tensor,
    size: tl.tensor,
    unbias: tl.tensor,
    eps: tl.tensor,
    key: tl.tensor,
    gap: tl.tensor,  # entries of the whole tensor between this shard's rows
    columns: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    at = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, used = at < count, blocks * BLOCK < count

    g = tl.load(grads + at, mask=inside, other=0).to(tl.float32) * grad_scale
    m = tl.load(firsts + at, mask=inside, other=0).to(tl.float32)
    v = tl.load(seconds + at, mask=inside, other=0).to(tl.float32)
    if firsts.dtype.element_ty == tl.uint8:
        m_scale = tl.load(first_scales + blocks, mask=used, other=0)
        v_scale = tl.load(second_scales + blocks, mask=used, other=0)
        m = (m - 128.0) * tl.abs(m - 128.0) * (m_scale[:, None] / 16129.0)
        v = (v / 255.0) * (v / 255.0)
        v = v * v * v_scale[:, None]
    m, v = m + weight1 * (g - m), v + weight2 * (g * g - v)
    w = tl.load(weights + at, mask=inside, other=0).to(tl.float32)
    w = w * keep - size * m / (tl.sqrt(v) * unbias + eps)

    dice = at.to(tl.int32) + key
    if gap != 0:
        dice += (at // columns).to(tl.int32) * gap
    dice = (dice ^ ((dice >> 16) & 0xFFFF)) * 0x21F0AAAD
    dice = (dice ^ ((dice >> 15) & 0x1FFFF)) * 0x735A2D97
    dice = dice ^ ((dice >> 15) & 0x1FFFF)
    m_dice, v_dice = (dice >> 16) & 0xFFFF, ((dice * 0x2C1B3C6D) >> 16) & 0xFFFF

    _write(weights + at, w, dice, inside)
    if firsts.dtype.element_ty == tl.uint8:
        m_scale, v_scale = tl.max(tl.abs(m), axis=1), tl.max(v, axis=1)
        tl.debug_barrier()  # every thread has read the old scales
        tl.store(first_scales + blocks, m_scale, mask=used)
        tl.store(second_scales + blocks, v_scale, mask=used)

        exact = tl.abs(m) / tl.maximum(m_scale, 1e-37)[:, None] * 16129.0
        low = tl.minimum(tl.floor(tl.sqrt(exact)), 126.0)
        up = low * low + m_dice.to(tl.float32) / 65536.0 * (2.0 * low + 1.0) < exact
        level = low + up.to(tl.float32)
        level = 128.0 + tl.where(m < 0, -level, level)
        tl.store(firsts + at, level.to(tl.int32).to(tl.uint8), mask=inside)

        exact = v / tl.maximum(v_scale, 1e-37)[:, None] * 4228250625.0
        low = tl.minimum(tl.maximum(tl.floor(tl.sqrt(tl.sqrt(exact))), 1.0), 254.0)
        below, above = low * low, (low + 1.0) * (low + 1.0)
        below, above = below * below, above * above
        up = below + v_dice.to(tl.float32) / 65536.0 * (above - below) < exact
        tl.store(seconds + at, (low + up.to(tl.float32)).to(tl.int32).to(tl.uint8), mask=inside)
    else:
        _write(firsts + at, m, m_dice, inside)
        _write(seconds + at, v, v_dice, inside)


def triton_adamw(weight: Tensor, grad: Tensor, moments: Moments, step: Step) -> None:
    """As `torch_adamw`, for a contiguous weight and contiguous moments."""
    tensors = [weight, grad.contiguous(), *(weight if x is None else x for x in moments)]
    assert all(x.is_contiguous() for x in tensors)
    count, columns = weight.numel(), weight.size(1)
    key = (step.key + 2**31) % 2**32 - 2**31  # as an int32
    numbers = *map(float, step[:7]), key, step.stride - columns, columns, count
    grid = (triton.cdiv(count, _BLOCKS * BLOCK),)
    # Triton 3.9 warns unless fusion is chosen, since its default is about to change.
    _adamw_kernel[grid](*tensors, *numbers, _BLOCKS, BLOCK, enable_fp_fusion=True)
