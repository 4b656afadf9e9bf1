"""The output head fused with log-probability and entropy, in Triton.

`chunked_softmax.py` has the formulas and names the shapes. Both kernels start as a tiled matrix
product, and use each tile of logits while it is still in registers:

- forward reduces it to three numbers per token, so no logit ever reaches memory;
- backward turns it into dloss/dz, of which one chunk of the vocabulary is stored at a time.
  The two products that remain are plain ones, and are left to the vendor's library.

Every output has one writer and there are no atomics, so results repeat bit for bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernels.chunked_softmax import Softmax, check_inputs, chunk_width, head_gradients, merge_chunks

_SPAN = 512  # vocabulary entries per forward program: even a few tokens make enough to fill a GPU
_CHUNK = 2**25  # entries of dloss/dz that backward holds at a time
_GROUP = 16  # blocks of tokens that run side by side, sharing the L2 cache


class Tile(NamedTuple):
    """One program's share of the logits, and the warps and pipeline stages that it runs with."""

    tokens: int
    entries: int  # of the vocabulary; divides _SPAN
    warps: int
    stages: int


# The first is the default, and fits every chip. `python -m bench.gpu` times them all.
TILES = (
    Tile(128, 128, 8, 3),
    Tile(128, 128, 4, 4),
    Tile(128, 256, 8, 3),
    Tile(256, 128, 8, 3),
    Tile(64, 256, 4, 3),
)


@triton.jit
def _token_block(BLOCK_N: tl.constexpr) -> tl.tensor:
    """This program's tokens. Indices are int64, since times a stride they can pass 2**31."""
    block = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    return block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _dot_rows(
    a: tl.tensor,  # [BLOCK_N] pointers to rows of hidden
    b: tl.tensor,  # [BLOCK_V] pointers to rows of weight
    a_step: int,  # strides along a row
    b_step: int,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Every row of a times every row of b: float32 [BLOCK_N, BLOCK_V]."""
    out = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    for start in range(0, D, BLOCK_D):
        k = start + tl.arange(0, BLOCK_D).to(tl.int64)
        a_tile = tl.load(a[:, None] + k[None, :] * a_step, mask=k[None, :] < D, other=0.0)
        b_tile = tl.load(b[None, :] + k[:, None] * b_step, mask=k[:, None] < D, other=0.0)
        out = tl.dot(a_tile, b_tile, out, input_precision="ieee")  # or float32 would mean TF32
    return out


@triton.jit(do_not_specialize=["n"])
def _forward_kernel(
    hidden: tl.tensor,  # [n, D]
    weight: tl.tensor,  # [V, D]
    targets: tl.tensor,  # [n]
    tops: tl.tensor,  # out [C, n], as are the next two
    totals: tl.tensor,
    moments: tl.tensor,
    target_logits: tl.tensor,  # out [n]
    scale: float,
    n: int,
    V: int,
    hidden_stride: int,
    hidden_step: int,
    weight_stride: int,
    weight_step: int,
    D: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """An online softmax for BLOCK_N tokens over SPAN entries of the vocabulary."""
    rows, span = _token_block(BLOCK_N), tl.program_id(1).to(tl.int64)
    target = tl.load(targets + rows, mask=rows < n, other=-1)
    # Indices past the end wrap round, so that the inner loop needs no mask for them.
    hidden_rows = hidden + rows % n * hidden_stride
    top = tl.full((BLOCK_N,), -1e30, tl.float32)  # not -inf, as -inf * 0 is NaN
    total = tl.zeros((BLOCK_N,), tl.float32)
    moment = tl.zeros((BLOCK_N,), tl.float32)
    target_logit = tl.zeros((BLOCK_N,), tl.float32)
    for offset in range(0, SPAN, BLOCK_V):
        cols = span * SPAN + offset + tl.arange(0, BLOCK_V)
        weight_rows = weight + cols % V * weight_stride
        z = scale * _dot_rows(hidden_rows, weight_rows, hidden_step, weight_step, D, BLOCK_D)
        z = tl.where(cols[None, :] < V, z, -1e30)
        target_logit += tl.sum(tl.where(cols[None, :] == target[:, None], z, 0.0), axis=1)

        new_top = tl.maximum(top, tl.max(z, axis=1))
        drop, x = top - new_top, z - new_top[:, None]
        shrink, e = tl.exp(drop), tl.exp(x)
        moment = shrink * (moment + drop * total) + tl.sum(e * x, axis=1)
        total = shrink * total + tl.sum(e, axis=1)
        top = new_top

    tl.store(tops + span * n + rows, top, mask=rows < n)
    tl.store(totals + span * n + rows, total, mask=rows < n)
    tl.store(moments + span * n + rows, moment, mask=rows < n)
    here = (target >= span * SPAN) & (target < tl.minimum((span + 1) * SPAN, V))
    tl.store(target_logits + rows, target_logit, mask=here)


@triton.jit(do_not_specialize=["n", "first"])
def _backward_kernel(
    hidden: tl.tensor,  # [n, D]
    chunk: tl.tensor,  # [c, D] the weight's rows from `first` on
    targets: tl.tensor,  # [n], as are the next four
    tops: tl.tensor,
    hits: tl.tensor,
    bases: tl.tensor,
    slopes: tl.tensor,
    grad_logits: tl.tensor,  # out [n, c]
    scale: float,
    n: int,
    first: int,
    c: int,
    hidden_stride: int,
    hidden_step: int,
    chunk_stride: int,
    chunk_step: int,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One tile of dloss/dz = hit onehot + exp(x) (base + slope x)."""
    rows = _token_block(BLOCK_N)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)
    token = rows % n
    hidden_rows, chunk_rows = hidden + token * hidden_stride, chunk + cols % c * chunk_stride
    z = scale * _dot_rows(hidden_rows, chunk_rows, hidden_step, chunk_step, D, BLOCK_D)

    x = z - tl.load(tops + token)[:, None]
    grad = tl.exp(x) * (tl.load(bases + token)[:, None] + tl.load(slopes + token)[:, None] * x)
    onehot = first + cols[None, :] == tl.load(targets + token)[:, None]
    grad += tl.where(onehot, tl.load(hits + token)[:, None], 0.0)
    inside = (rows[:, None] < n) & (cols[None, :] < c)
    tl.store(grad_logits + rows[:, None] * c + cols[None, :], grad, mask=inside)


def _tiling(dtype: torch.dtype, amd: bool, tile: Tile = TILES[0]) -> dict[str, int]:
    """A stage holds 128 bytes of each row. AMD has 64 KiB of shared memory, NVIDIA 99 or more."""
    sizes = {"BLOCK_N": tile.tokens, "BLOCK_V": tile.entries, "BLOCK_D": 128 // dtype.itemsize}
    launch = {"num_warps": tile.warps, "num_stages": 2 if amd else tile.stages}
    # Fused into one instruction, scale * dot - top would not be exactly 0 at the top.
    return {**sizes, **launch, "enable_fp_fusion": False}


def _grid(n: int, columns: int, block_n: int, per_program: int) -> tuple[int, int, int]:
    """Programs start first axis first: a group of token blocks sweeps the columns together."""
    blocks = triton.cdiv(n, block_n)
    groups = triton.cdiv(blocks, _GROUP)
    return triton.cdiv(blocks, max(groups, 1)), triton.cdiv(columns, per_program), groups


class _TritonLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, tile: Tile
    ) -> tuple[Tensor, Tensor]:
        (n, d), vocab = hidden.shape, len(weight)
        tiling = _tiling(hidden.dtype, torch.version.hip is not None, tile)
        grid = _grid(n, vocab, tiling["BLOCK_N"], _SPAN)
        parts = hidden.new_empty(3, grid[1], n, dtype=torch.float32)
        target_logit = hidden.new_full((n,), torch.nan, dtype=torch.float32)
        tensors = hidden, weight, targets, *parts, target_logit
        strides = *hidden.stride(), *weight.stride()
        _forward_kernel[grid](*tensors, scale, n, vocab, *strides, D=d, SPAN=_SPAN, **tiling)
        softmax = merge_chunks(*parts)
        ctx.save_for_backward(hidden, weight, targets, *softmax)
        ctx.scale, ctx.tiling = scale, tiling
        return softmax.logp(target_logit), softmax.entropy()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> Any:
        hidden, weight, targets, top, total, moment = ctx.saved_tensors
        hit, base, slope = Softmax(top, total, moment).gradient(grad_logp, grad_entropy)
        (n, d), scale, tiling = hidden.shape, ctx.scale, ctx.tiling

        def grad_logits(first: int, chunk: Tensor) -> Tensor:
            c = len(chunk)
            grad = hidden.new_empty(n, c)
            grid = _grid(n, c, tiling["BLOCK_N"], tiling["BLOCK_V"])
            tensors = hidden, chunk, targets, top, hit, base, slope, grad
            strides = *hidden.stride(), *chunk.stride()
            _backward_kernel[grid](*tensors, scale, n, first, c, *strides, D=d, **tiling)
            return grad

        width, needs = chunk_width(n, _CHUNK), ctx.needs_input_grad[:2]
        grads = head_gradients(hidden, weight, scale, width, grad_logits, *needs)
        return *grads, None, None, None


def triton_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0, tile: Tile = TILES[0]
) -> tuple[Tensor, Tensor]:
    """As `torch_logprobs`: [n, d], [V, d], [n] -> logp [n] and entropy [n], in float32."""
    check_inputs(hidden, weight, targets, temperature)
    with torch.cuda.device_of(hidden):  # Triton launches on the current device
        return _TritonLogprobs.apply(hidden, weight, targets.contiguous(), 1 / temperature, tile)
