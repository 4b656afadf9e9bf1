"""Two output heads fused with the divergence between their softmaxes, in Triton.

`divergence.py` has the formulas and names the shapes. Each of its three sweeps is a kernel that
starts as two tiled matrix products, and uses both tiles of logits while they are in registers.
The two forward ones reduce them to a few numbers per token. Backward stores dloss/dz for one chunk
of the vocabulary, and leaves the two plain products that remain to the vendor's library.

Every output has one writer and there are no atomics, so results repeat bit for bit.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.chunked_softmax import chunk_width
from kernels.divergence import Divergences, Gather, Head, Sweeps, swept
from kernels.logprobs_triton import Tile, _dot_rows, _grid, _tiling, _token_block

_CHUNK = 2**25  # entries of dloss/dz that backward holds at a time
_WIDEST = 8192  # entries of the vocabulary in such a chunk
_TILE = Tile(64, 128, 8, 3)  # half of the single head's, since a program holds two


# Numbers are annotated `tl.tensor`, which Triton ignores: see `logprobs_triton.py`.
@triton.jit
def _logits(
    hidden: tl.tensor,  # [n, D], contiguous, as is the next
    weight: tl.tensor,  # [V, D]
    scale: tl.tensor,
    token: tl.tensor,  # [BLOCK_N]
    cols: tl.tensor,  # [BLOCK_V]
    V: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """One model's tile. Past the vocabulary's end it is not -inf, as -inf * 0 is NaN."""
    weight_rows = weight + (cols % V).to(tl.int64) * D
    z = scale * _dot_rows(hidden + token * D, weight_rows, 1, 1, D, BLOCK_D)
    return tl.where(cols[None, :] < V, z, -1e30)


@triton.jit
def _normalised(z: tl.tensor, tops: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Log-probabilities, from pointers [BLOCK_N] to each token's top. Its log(total) is n on."""
    return z - tl.load(tops)[:, None] - tl.load(tops + n)[:, None]


@triton.jit
def _log_ratio(gap: tl.tensor, log_rest: tl.tensor, log_share: tl.tensor) -> tl.tensor:
    """log(s / m) = -log(1 - share + share t / s), from `gap` = log(t / s)."""
    x = gap + log_share
    return -tl.maximum(x, log_rest) - tl.log(1 + tl.exp(-tl.abs(x - log_rest)))


@triton.jit(do_not_specialize=["n"])
def _softmaxes_kernel(
    hidden_s: tl.tensor,
    weight_s: tl.tensor,
    scale_s: tl.tensor,
    hidden_t: tl.tensor,
    weight_t: tl.tensor,
    scale_t: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    parts: tl.tensor,  # out [tiles, 2, 3, n]
    D_S: tl.constexpr,
    D_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Each model's top, total and lead, for BLOCK_N tokens over one tile of the vocabulary."""
    rows, tile = _token_block(BLOCK_N), tl.program_id(1)
    token, cols = rows % n, tile * BLOCK_V + tl.arange(0, BLOCK_V)
    z_s = _logits(hidden_s, weight_s, scale_s, token, cols, V, D_S, BLOCK_D)
    z_t = _logits(hidden_t, weight_t, scale_t, token, cols, V, D_T, BLOCK_D)
    top_s, top_t = tl.max(z_s, axis=1), tl.max(z_t, axis=1)
    x_s, x_t = z_s - top_s[:, None], z_t - top_t[:, None]
    e_s, e_t, gap = tl.exp(x_s), tl.exp(x_t), x_s - x_t

    out, inside = parts + tile.to(tl.int64) * 6 * n + rows, rows < n
    tl.store(out, top_s, mask=inside)
    tl.store(out + n, tl.sum(e_s, axis=1), mask=inside)
    tl.store(out + 2 * n, tl.sum(e_s * gap, axis=1), mask=inside)
    tl.store(out + 3 * n, top_t, mask=inside)
    tl.store(out + 4 * n, tl.sum(e_t, axis=1), mask=inside)
    tl.store(out + 5 * n, -tl.sum(e_t * gap, axis=1), mask=inside)


@triton.jit(do_not_specialize=["n"])
def _mixture_kernel(
    hidden_s: tl.tensor,
    weight_s: tl.tensor,
    scale_s: tl.tensor,
    hidden_t: tl.tensor,
    weight_t: tl.tensor,
    scale_t: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    norms: tl.tensor,  # [2, 2, n]
    log_rest: tl.tensor,  # log(1 - share)
    log_share: tl.tensor,
    parts: tl.tensor,  # out [tiles, 3, n]
    D_S: tl.constexpr,
    D_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One tile's terms of KL(s || m), KL(t || m) and the overlap."""
    rows, tile = _token_block(BLOCK_N), tl.program_id(1)
    token, cols = rows % n, tile * BLOCK_V + tl.arange(0, BLOCK_V)
    z_s = _logits(hidden_s, weight_s, scale_s, token, cols, V, D_S, BLOCK_D)
    z_t = _logits(hidden_t, weight_t, scale_t, token, cols, V, D_T, BLOCK_D)
    log_s, log_t = _normalised(z_s, norms + token, n), _normalised(z_t, norms + 2 * n + token, n)
    gap = log_t - log_s
    ratio = _log_ratio(gap, log_rest, log_share)

    out, inside = parts + tile.to(tl.int64) * 3 * n + rows, rows < n
    tl.store(out, tl.sum(tl.exp(log_s) * ratio, axis=1), mask=inside)
    tl.store(out + n, tl.sum(tl.exp(log_t) * (gap + ratio), axis=1), mask=inside)
    tl.store(out + 2 * n, tl.sum(tl.exp(log_t + ratio), axis=1), mask=inside)


@triton.jit(do_not_specialize=["n"])
def _gradient_kernel(
    hidden_s: tl.tensor,
    weight_s: tl.tensor,  # [V, D_S]: here V is one chunk's entries
    scale_s: tl.tensor,
    hidden_t: tl.tensor,
    weight_t: tl.tensor,
    scale_t: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    norms: tl.tensor,
    log_rest: tl.tensor,
    log_share: tl.tensor,
    factors: tl.tensor,  # [3, n]
    grad_logits: tl.tensor,  # out [n, V]
    D_S: tl.constexpr,
    D_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One tile of dloss/dz = s (a log(s / m) - base) + pull s t / m."""
    rows = _token_block(BLOCK_N)
    token, cols = rows % n, tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    z_s = _logits(hidden_s, weight_s, scale_s, token, cols, V, D_S, BLOCK_D)
    z_t = _logits(hidden_t, weight_t, scale_t, token, cols, V, D_T, BLOCK_D)
    log_s, log_t = _normalised(z_s, norms + token, n), _normalised(z_t, norms + 2 * n + token, n)
    ratio = _log_ratio(log_t - log_s, log_rest, log_share)

    own = factors + token
    a, base, pull = tl.load(own)[:, None], tl.load(own + n)[:, None], tl.load(own + 2 * n)[:, None]
    grad = tl.exp(log_s) * (a * ratio - base) + pull * tl.exp(log_t + ratio)
    inside = (rows[:, None] < n) & (cols[None, :] < V)
    tl.store(grad_logits + rows[:, None] * V + cols[None, :], grad, mask=inside)


def _launch(kernel: Any, student: Head, teacher: Head, *rest: Any) -> None:
    n, vocab = len(student.hidden), len(student.weight)
    heads = (x for h in (student, teacher) for x in (h.hidden, h.weight, 1 / h.temperature))
    widths = {"D_S": student.hidden.size(1), "D_T": teacher.hidden.size(1)}
    tiling = _tiling(student.hidden.dtype, torch.version.hip is not None, _TILE)
    kernel[_grid(n, vocab, _TILE.tokens, _TILE.entries)](
        *heads, n, vocab, *rest, **widths, **tiling
    )


def _per_tile(head: Head, *shape: int) -> Tensor:
    tiles = triton.cdiv(len(head.weight), _TILE.entries)
    return head.hidden.new_empty(tiles, *shape, len(head.hidden), dtype=torch.float32)


def _log_shares(share: float) -> list[float]:
    return [math.log(x) if x else -1e30 for x in (1 - share, share)]


def _softmaxes(student: Head, teacher: Head) -> Tensor:
    _launch(_softmaxes_kernel, student, teacher, parts := _per_tile(student, 2, 3))
    return parts


def _mixture(student: Head, teacher: Head, norms: Tensor, share: float) -> Tensor:
    parts = _per_tile(student, 3)
    _launch(_mixture_kernel, student, teacher, norms, *_log_shares(share), parts)
    return parts.sum(dim=0)


def _gradient(student: Head, teacher: Head, norms: Tensor, share: float, factors: Tensor) -> Tensor:
    grad = student.hidden.new_empty(len(student.hidden), len(student.weight))
    _launch(_gradient_kernel, student, teacher, norms, *_log_shares(share), factors, grad)
    return grad


def triton_divergences(
    student: Head, teacher: Head, share: float, gather: Gather | None = None
) -> Divergences:
    """As `torch_divergences`."""
    student, teacher = (
        Head(head.hidden.contiguous(), head.weight.contiguous(), head.temperature)
        for head in (student, teacher)
    )
    width = min(chunk_width(len(student.hidden), _CHUNK), _WIDEST)
    with torch.cuda.device_of(student.hidden):  # Triton launches on the current device
        return swept(
            Sweeps(_softmaxes, _mixture, _gradient, width), student, teacher, share, gather
        )
