"""Attention over the pool in Triton. `pool_attention.py` has the twin and names the shapes.

A program takes one tile's queries to one key/value head, R = H / K per token, and a share of the
tile's keys. Where there are several shares, a second kernel merges them by their log-sum-exp.
All sizes are read from tensors, so a CUDA graph of one pass also serves the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.chips import before_ampere
from kernels.pool_attention import Reads

_NO_WINDOW = 2**30
_SHARES = 8  # of a tile's keys, so that a few groups make enough programs to fill a GPU
_ENOUGH = 4096  # tokens times key/value heads that fill it without


@triton.jit(do_not_specialize=["window", "shares", "columns"])
def _tile_kernel(
    queries: tl.tensor,  # [T, H, D]
    pool: tl.tensor,  # [slots, 2, K, D]
    positions: tl.tensor,  # [T]
    tiles: tl.tensor,  # [N, 4]
    keys: tl.tensor,  # [4, columns]
    parts: tl.tensor,  # out [T, H, shares, D]
    part_lses: tl.tensor,  # out [T, H, shares]
    window: tl.tensor,
    shares: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A query that sees none of its share gets 0, and a log-sum-exp of -1e30."""
    tile, head, share = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    m, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    token = tl.load(tile) + m // R
    live = token < tl.load(tile + 1)
    query = (token.to(tl.int64) * K + head) * R + m % R
    inside = live[:, None] & (dims[None, :] < D)
    q = tl.load(queries + query[:, None] * D + dims[None, :], mask=inside, other=0.0)
    position = tl.load(positions + token, mask=live, other=0).to(tl.int32)

    left, right = tl.load(tile + 2), tl.load(tile + 3)
    width = tl.cdiv(tl.cdiv(right - left, shares), BLOCK_T) * BLOCK_T
    left += share * width
    right = tl.minimum(right, left + width)
    top = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(left, right, BLOCK_T):
        column = start + tl.arange(0, BLOCK_T)
        there = column < right
        # Spare columns repeat a real key: padding's slot may hold NaN, and 0 * NaN is NaN.
        slot = tl.load(keys + tl.minimum(column, right - 1)).to(tl.int64)
        age = position[:, None] - tl.load(keys + columns + column, mask=there, other=0)[None, :]
        first = tl.load(keys + 2 * columns + column, mask=there, other=0)
        end = tl.load(keys + 3 * columns + column, mask=there, other=0)
        sees = (first[None, :] <= token[:, None]) & (token[:, None] < end[None, :])
        sees &= (age >= 0) & (age < window)

        key = pool + (slot[:, None] * 2 * K + head) * D + dims[None, :]
        k = tl.load(key, mask=dims[None, :] < D, other=0.0)
        v = tl.load(key + K * D, mask=dims[None, :] < D, other=0.0)
        scores = tl.where(sees, tl.dot(q, tl.trans(k), input_precision="ieee") * D**-0.5, -1e30)
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shrink, e = tl.exp(top - new_top), tl.where(sees, tl.exp(scores - new_top[:, None]), 0.0)
        out = tl.dot(e.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
        total = shrink * total + tl.sum(e, axis=1)
        top = new_top
    total = tl.maximum(total, 1.0)  # any key at all makes it 1 or more
    part = query * shares + share
    tl.store(parts + part[:, None] * D + dims[None, :], out / total[:, None], mask=inside)
    tl.store(part_lses + part, top + tl.log(total), mask=live)


@triton.jit
def _merge_kernel(
    parts: tl.tensor,  # [T, H, SHARES, D]
    part_lses: tl.tensor,  # [T, H, SHARES]
    outputs: tl.tensor,  # out [T, H, D]
    H: tl.constexpr,
    D: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    heads, dims = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)
    query = tl.program_id(0).to(tl.int64) * H + heads
    inside = (heads[:, None] < H) & (dims[None, :] < D)
    top = tl.full((BLOCK_H,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_H,), tl.float32)
    out = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for share in range(SHARES):
        part = query * SHARES + share
        lse = tl.load(part_lses + part, mask=heads < H, other=0.0)
        other = tl.load(parts + part[:, None] * D + dims[None, :], mask=inside, other=0.0)
        new_top = tl.maximum(top, lse)
        shrink, weight = tl.exp(top - new_top), tl.exp(lse - new_top)
        out = out * shrink[:, None] + other * weight[:, None]
        total, top = total * shrink + weight, new_top
    tl.store(outputs + query[:, None] * D + dims[None, :], out / total[:, None], mask=inside)


def _is_scalar(dtype: torch.dtype, device: torch.device) -> bool:
    """Without tensor cores a product needs far more registers, so each thread gets less of it."""
    return dtype == torch.float32 or before_ampere(device)


def most_queries(per_head: int, dtype: torch.dtype, device: torch.device) -> int:
    """The tokens that a tile can hold, with this many query heads per key/value head."""
    return max(1, (32 if _is_scalar(dtype, device) else 64) // per_head)


def triton_pool_attention(q: Tensor, pool: Tensor, reads: Reads, window: int | None) -> Tensor:
    """As `torch_pool_attention`, for tiles of at most `most_queries`."""
    (T, H, D), K, scalar = q.shape, pool.size(2), _is_scalar(q.dtype, q.device)
    rows = most_queries(H // K, q.dtype, q.device) * (H // K)
    # `tl.dot` wants 16 or more a side. A block of keys or values holds at most 8 KiB.
    block_m, block_d = (max(16, triton.next_power_of_2(size)) for size in (rows, D))
    block_t = min(32 if scalar else 64, max(16, 2**13 // (block_d * q.dtype.itemsize)))
    shares = 1 if T * K >= _ENOUGH else _SHARES
    q, out = q.contiguous(), q.new_empty(T, H, D)
    parts = out if shares == 1 else q.new_empty(T, H, shares, D, dtype=torch.float32)
    lses = q.new_empty(T, H, shares, dtype=torch.float32)

    with torch.cuda.device_of(q):  # Triton launches on the current device
        _tile_kernel[len(reads.tiles), K, shares](
            *(q, pool, reads.positions, reads.tiles, reads.keys, parts, lses),
            *(window or _NO_WINDOW, shares, reads.keys.stride(0), K, H // K, D),
            *(block_m, block_t, block_d),
            num_warps=8 if scalar else 4,
            num_stages=2,
        )
        if shares > 1:
            _merge_kernel[(T,)](parts, lses, out, H, D, shares, triton.next_power_of_2(H), block_d)
    return out
