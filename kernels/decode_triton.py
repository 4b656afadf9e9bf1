"""Decode attention in Triton. `decode.py` has the twin and names the shapes.

- The first kernel stacks the queries of a whole group into one matrix, and runs it against a span
  of the group's prompt: each key and value is read once for up to 64 queries, on tensor cores.
- The second runs each response against its own tokens, and merges in the N spans by their
  log-sum-exp.

Lengths are read from tensors, so a CUDA graph of one step also serves the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.chips import before_ampere
from kernels.decode import Layout

_SPAN = 512  # prompt tokens per program: even a few long prompts make enough to fill a GPU
_NO_WINDOW = 2**30


@triton.jit
def _attend(
    q: tl.tensor,  # [M, BLOCK_D]
    keys: tl.tensor,  # a pointer to [tokens, D], as is the next
    values: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    D: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attention over tokens [first, end) and its log-sum-exp; 0 and -1e30 if there are none."""
    dims = tl.arange(0, q.shape[1])
    top = tl.full((q.shape[0],), -1e30, tl.float32)
    total = tl.zeros((q.shape[0],), tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for start in range(first, end, BLOCK_T):
        tokens = start + tl.arange(0, BLOCK_T)
        offsets = tokens[:, None] * D + dims[None, :]
        inside = (tokens[:, None] < end) & (dims[None, :] < D)
        k = tl.load(keys + offsets, mask=inside, other=0.0)
        v = tl.load(values + offsets, mask=inside, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * D**-0.5
        scores = tl.where(tokens[None, :] < end, scores, -1e30)

        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shrink, e = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        out = tl.dot(e.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
        total = shrink * total + tl.sum(e, axis=1)
        top = new_top
    total = tl.maximum(total, 1.0)  # any token at all makes it 1 or more
    return out / total[:, None], top + tl.log(total)


@triton.jit(do_not_specialize=["spans", "group_size", "window"])
def _prompt_kernel(
    queries: tl.tensor,  # [B, H, D]
    keys: tl.tensor,  # [P, K, S, D], as is the next
    values: tl.tensor,
    starts: tl.tensor,  # [B], as is the next
    positions: tl.tensor,
    members: tl.tensor,  # [P, G]
    parts: tl.tensor,  # out [B, H, N, D]
    part_lses: tl.tensor,  # out [B, H, N]
    spans: tl.tensor,
    group_size: tl.tensor,
    window: tl.tensor,
    head_stride: tl.tensor,
    K: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """BLOCK_M of a group's G x R queries to one key/value head, over one span of its prompt."""
    matrix, span = tl.program_id(0).to(tl.int64), tl.program_id(1)  # `matrix` counts through P x K
    m, dims = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    row = tl.load(members + matrix // K * group_size + m // R, mask=m // R < group_size, other=-1)
    live = row >= 0
    query = (row * K + matrix % K) * R + m % R
    inside = live[:, None] & (dims[None, :] < D)
    q = tl.load(queries + query[:, None] * D + dims[None, :], mask=inside, other=0.0)

    # The same for all live rows. Without any, the size is 0 and no key is read.
    size = tl.max(tl.load(starts + row, mask=live, other=0)).to(tl.int32)
    position = tl.max(tl.load(positions + row, mask=live, other=0)).to(tl.int32)
    first, end = tl.maximum(span * SPAN, position + 1 - window), tl.minimum((span + 1) * SPAN, size)
    offset = matrix * head_stride
    out, lse = _attend(q, keys + offset, values + offset, first, end, D, BLOCK_T)
    part = query * spans + span
    tl.store(parts + part[:, None] * D + dims[None, :], out, mask=inside)
    tl.store(part_lses + part, lse, mask=live)


@triton.jit(do_not_specialize=["spans", "window"])
def _response_kernel(
    queries: tl.tensor,  # [B, H, D]
    keys: tl.tensor,  # [B, K, L, D], as is the next
    values: tl.tensor,
    starts: tl.tensor,  # [B], as is the next
    positions: tl.tensor,
    parts: tl.tensor,  # [B, H, N, D]
    part_lses: tl.tensor,  # [B, H, N]
    outputs: tl.tensor,  # out [B, H, D]
    spans: tl.tensor,
    window: tl.tensor,
    head_stride: tl.tensor,
    K: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A response's R queries to one key/value head, over its own tokens and then its prompt."""
    matrix = tl.program_id(0).to(tl.int64)  # counts through B x K
    m, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    query = matrix * R + m
    inside = (m[:, None] < R) & (dims[None, :] < D)
    q = tl.load(queries + query[:, None] * D + dims[None, :], mask=inside, other=0.0)

    end = (tl.load(positions + matrix // K) + 1 - tl.load(starts + matrix // K)).to(tl.int32)
    first, offset = tl.maximum(end - window, 0), matrix * head_stride
    out, lse = _attend(q, keys + offset, values + offset, first, end, D, BLOCK_T)
    for span in range(spans):
        part = query * spans + span
        other = tl.load(parts + part[:, None] * D + dims[None, :], mask=inside, other=0.0)
        other_lse = tl.load(part_lses + part, mask=m < R, other=-1e30)
        top = tl.maximum(lse, other_lse)
        a, b = tl.exp(lse - top), tl.exp(other_lse - top)
        out = (a[:, None] * out + b[:, None] * other) / (a + b)[:, None]
        lse = top + tl.log(a + b)
    tl.store(outputs + query[:, None] * D + dims[None, :], out, mask=inside)


def _tiling(queries: int, head_dim: int, dtype: torch.dtype, scalar: bool) -> dict[str, int]:
    """`tl.dot` wants 16 or more a side. A tile of keys or values holds at most 16 KiB."""
    block_m, block_d = (max(16, triton.next_power_of_2(size)) for size in (queries, head_dim))
    block_t = min(32 if scalar else 64, max(16, 2**14 // (block_d * dtype.itemsize)))
    sizes = {"BLOCK_M": block_m, "BLOCK_T": block_t, "BLOCK_D": block_d}
    return {**sizes, "num_warps": 8 if scalar else 4, "num_stages": 2, "enable_fp_fusion": True}


def triton_decode(q: Tensor, shared: Tensor, own: Tensor, layout: Layout) -> Tensor:
    """As `torch_decode`: [B, H, D], [2, P, K, S, D], [2, B, K, L, D] -> [B, H, D]."""
    (B, H, D), (_, P, K, S, _), G = q.shape, shared.shape, layout.group_size
    R, spans, window = H // K, triton.cdiv(S, _SPAN), layout.window or _NO_WINDOW
    if layout.members is None:
        rows = torch.arange(B, device=q.device)
        layout.members = rows.new_full((P * G,), -1).index_copy_(0, layout.slots, rows)
    # The cache's tensors already are contiguous, so these copy nothing.
    q, shared_k, shared_v, own_k, own_v = (x.contiguous() for x in (q, *shared, *own))
    where = layout.starts.contiguous(), layout.positions.contiguous()
    parts = [q.new_empty(B, H, spans, width, dtype=torch.float32) for width in (D, 1)]
    out = torch.empty_like(q)
    # Without tensor cores a product needs far more registers, so each thread gets less of it.
    scalar = q.dtype == torch.float32 or before_ampere(q.device)

    with torch.cuda.device_of(q):  # Triton launches on the current device
        tiling = _tiling(min(G * R, 32 if scalar else 64), D, q.dtype, scalar)
        grid = P * K, spans, triton.cdiv(G * R, tiling["BLOCK_M"])
        tensors = q, shared_k, shared_v, *where, layout.members, *parts
        _prompt_kernel[grid](*tensors, spans, G, window, S * D, K, R, D, _SPAN, **tiling)
        tensors, tiling = (q, own_k, own_v, *where, *parts, out), _tiling(R, D, q.dtype, scalar)
        _response_kernel[(B * K,)](*tensors, spans, window, own.size(3) * D, K, R, D, **tiling)
    return out
