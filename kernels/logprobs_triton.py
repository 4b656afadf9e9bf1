"""The output head fused with log-probability and entropy, in Triton.

`chunked_softmax.py` has the formulas and names the shapes. Both kernels start as a tiled matrix
product, and use each tile of logits while it is still in registers:

- forward reduces it to three numbers per token;
- backward turns it into dloss/dz, of which one chunk of the vocabulary is stored at a time.
  The two products that remain are plain ones, and are left to the vendor's library.

Backward needs room for the weight's gradient anyway. So forward keeps as many tiles there as fit,
which is all of them up to d tokens, and backward repeats the product only for the others.

Every output has one writer and there are no atomics, so results repeat bit for bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernels.chunked_softmax import Softmax, check_inputs, chunk_width, head_gradients, merge_chunks

_CHUNK = 2**25  # entries of dloss/dz that backward holds at a time
_WIDEST = 8192  # entries of the vocabulary in such a chunk: the last, partial one is never kept
_ELEMENTWISE = {"BLOCK_N": 16, "num_warps": 4}  # backward's launch for a kept chunk
_GROUP = 16  # blocks of tokens that run side by side, sharing the L2 cache


class Tile(NamedTuple):
    """One program's share of the logits, and the warps and pipeline stages that it runs with."""

    tokens: int
    entries: int  # of the vocabulary; divides 256, and so every chunk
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


# Every kernel's numbers are annotated `tl.tensor`, which Triton ignores. `int` would force 32 bits
# and hide that a stride is 1, without which loads are two bytes wide and not pipelined.
@triton.jit
def _token_block(BLOCK_N: tl.constexpr) -> tl.tensor:
    """This program's tokens. Indices are int64, since times a stride they can pass 2**31."""
    block = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    return block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _dot_rows(
    a: tl.tensor,  # [BLOCK_N] pointers to rows of hidden
    b: tl.tensor,  # [BLOCK_V] pointers to rows of weight
    a_step: tl.tensor,  # strides along a row
    b_step: tl.tensor,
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


@triton.jit(do_not_specialize=["n", "kept_entries"])
def _forward_kernel(
    hidden: tl.tensor,  # [n, D]
    weight: tl.tensor,  # [V, D]
    targets: tl.tensor,  # [n]
    tops: tl.tensor,  # out [tiles, n], as are the next two
    totals: tl.tensor,
    moments: tl.tensor,
    target_logits: tl.tensor,  # out [n]
    kept: tl.tensor,  # out [kept tiles, n, BLOCK_V]: x, measured from each tile's own top
    scale: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    kept_entries: tl.tensor,  # entries below this are kept
    hidden_stride: tl.tensor,
    hidden_step: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The softmax of BLOCK_N tokens over one tile of the vocabulary."""
    rows, tile = _token_block(BLOCK_N), tl.program_id(1)
    within = tl.arange(0, BLOCK_V)
    cols = tile * BLOCK_V + within
    # Indices past the end wrap round, so that the inner loop needs no mask for them.
    hidden_rows = hidden + rows % n * hidden_stride
    weight_rows = weight + (cols % V).to(tl.int64) * weight_stride
    z = scale * _dot_rows(hidden_rows, weight_rows, hidden_step, weight_step, D, BLOCK_D)
    z = tl.where(cols[None, :] < V, z, -1e30)  # not -inf, as -inf * 0 is NaN

    target = tl.load(targets + rows, mask=rows < n, other=-1)
    here = (target >= tile * BLOCK_V) & (target < tl.minimum((tile + 1) * BLOCK_V, V))
    picked = tl.where(cols[None, :] == target.to(tl.int32)[:, None], z, 0.0)
    tl.store(target_logits + rows, tl.sum(picked, axis=1), mask=here)

    top, place = tl.max(z, axis=1), tile.to(tl.int64) * n + rows
    x = tl.maximum(z - top[:, None], -6e4, tl.PropagateNan.ALL)  # within float16's range
    e = tl.exp(x)
    tl.store(tops + place, top, mask=rows < n)
    tl.store(totals + place, tl.sum(e, axis=1), mask=rows < n)
    tl.store(moments + place, tl.sum(e * x, axis=1), mask=rows < n)
    if tile * BLOCK_V < kept_entries:
        tl.store(kept + place[:, None] * BLOCK_V + within[None, :], x, mask=rows[:, None] < n)


@triton.jit(do_not_specialize=["n", "first"])
def _backward_kernel(
    hidden: tl.tensor,  # [n, D]
    chunk: tl.tensor,  # [c, D] the weight's rows from `first` on
    kept: tl.tensor,  # from forward, as is the next
    tile_tops: tl.tensor,
    targets: tl.tensor,  # [n], as are the next four
    tops: tl.tensor,
    hits: tl.tensor,
    bases: tl.tensor,
    slopes: tl.tensor,
    grad_logits: tl.tensor,  # out [n, c]
    scale: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    c: tl.tensor,
    hidden_stride: tl.tensor,
    hidden_step: tl.tensor,
    chunk_stride: tl.tensor,
    chunk_step: tl.tensor,
    KEPT: tl.constexpr,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One tile of dloss/dz = hit onehot + exp(x) (base + slope x)."""
    rows, within = _token_block(BLOCK_N), tl.arange(0, BLOCK_V)
    token, cols = rows % n, tl.program_id(1) * BLOCK_V + within
    top = tl.load(tops + token)
    if KEPT:
        place = (first // BLOCK_V + tl.program_id(1)).to(tl.int64) * n + token
        x = tl.load(kept + place[:, None] * BLOCK_V + within[None, :]).to(tl.float32)
        x += (tl.load(tile_tops + place) - top)[:, None]
    else:
        hidden_rows = hidden + token * hidden_stride
        chunk_rows = chunk + (cols % c).to(tl.int64) * chunk_stride
        z = scale * _dot_rows(hidden_rows, chunk_rows, hidden_step, chunk_step, D, BLOCK_D)
        x = z - top[:, None]

    grad = tl.exp(x) * (tl.load(bases + token)[:, None] + tl.load(slopes + token)[:, None] * x)
    onehot = first + cols[None, :] == tl.load(targets + token).to(tl.int32)[:, None]
    grad += tl.where(onehot, tl.load(hits + token)[:, None], 0.0)
    inside = (rows[:, None] < n) & (cols[None, :] < c)
    tl.store(grad_logits + rows[:, None] * c + cols[None, :], grad, mask=inside)


def _tiling(dtype: torch.dtype, amd: bool, tile: Tile = TILES[0]) -> dict[str, int]:
    """A stage holds 128 bytes of each row. AMD has only 64 KiB of shared memory for them."""
    sizes = {"BLOCK_N": tile.tokens, "BLOCK_V": tile.entries, "BLOCK_D": 128 // dtype.itemsize}
    launch = {"num_warps": tile.warps, "num_stages": 2 if amd else tile.stages}
    # Fused into one instruction, scale * dot - top would not be exactly 0 at the top.
    return {**sizes, **launch, "enable_fp_fusion": False}


def _grid(n: int, columns: int, block_n: int, per_program: int) -> tuple[int, int, int]:
    """Programs start first axis first: a group of token blocks sweeps the columns together."""
    blocks = triton.cdiv(n, block_n)
    groups = triton.cdiv(blocks, _GROUP)
    return triton.cdiv(blocks, max(groups, 1)), triton.cdiv(columns, per_program), groups


def _room_for_logits(grad_weight: Tensor, n: int, width: int) -> tuple[Tensor, int]:
    """The end of the gradient's memory, and the entries whose logits fit there: whole chunks.

    Backward goes from the first chunk to the last, so it never writes over one that it still needs.
    """
    entries = min(len(grad_weight), grad_weight.numel() // max(n, 1)) // width * width
    memory = grad_weight.flatten()[(grad_weight.numel() - entries * n) // 16 * 16 :]
    # Near the top, where it matters, float16 rounds x less than bfloat16 rounds its gradient.
    return memory.view(torch.float16) if memory.dtype == torch.bfloat16 else memory, entries


class _TritonLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: float,
        tile: Tile,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        (n, d), vocab = hidden.shape, len(weight)
        tiling = _tiling(hidden.dtype, torch.version.hip is not None, tile)
        grid = _grid(n, vocab, tile.tokens, tile.entries)
        ctx.width = min(chunk_width(n, _CHUNK), _WIDEST)
        ctx.grad_weight = weight.new_empty(vocab if keep else 1, d)
        kept, entries = _room_for_logits(ctx.grad_weight, n, ctx.width)

        parts = [hidden.new_empty(grid[1], n, dtype=torch.float32) for _ in range(3)]
        target_logit = hidden.new_full((n,), torch.nan, dtype=torch.float32)
        tensors = hidden, weight, targets, *parts, target_logit, kept
        strides = *hidden.stride(), *weight.stride()
        _forward_kernel[grid](*tensors, scale, n, vocab, entries, *strides, D=d, **tiling)
        softmax = merge_chunks(*parts)
        ctx.save_for_backward(hidden, weight, targets, parts[0], *softmax)
        ctx.scale, ctx.tiling = scale, tiling
        return softmax.logp(target_logit), softmax.entropy()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> Any:
        hidden, weight, targets, tile_tops, top, total, moment = ctx.saved_tensors
        hit, base, slope = Softmax(top, total, moment).gradient(grad_logp, grad_entropy)
        (n, d), scale, tiling = hidden.shape, ctx.scale, ctx.tiling
        # Taken from `ctx`, so that a second backward pass finds nothing kept.
        grad_weight, ctx.grad_weight = ctx.grad_weight, weight.new_empty(1, d)
        kept, entries = _room_for_logits(grad_weight, n, ctx.width)

        def grad_logits(first: int, chunk: Tensor) -> Tensor:
            c, is_kept = len(chunk), first < entries
            grad, launch = hidden.new_empty(n, c), tiling | (_ELEMENTWISE if is_kept else {})
            grid = _grid(n, c, launch["BLOCK_N"], launch["BLOCK_V"])
            tensors = hidden, chunk, kept, tile_tops, targets, top, hit, base, slope, grad
            strides = *hidden.stride(), *chunk.stride()
            _backward_kernel[grid](*tensors, scale, n, first, c, *strides, is_kept, D=d, **launch)
            return grad

        needs_hidden, needs_weight = ctx.needs_input_grad[:2]
        out = grad_weight if entries else None
        grads = head_gradients(
            hidden, weight, scale, ctx.width, grad_logits, needs_hidden, needs_weight, out
        )
        return *grads, None, None, None, None


def triton_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0, tile: Tile = TILES[0]
) -> tuple[Tensor, Tensor]:
    """As `torch_logprobs`: [n, d], [V, d], [n] -> logp [n] and entropy [n], in float32."""
    check_inputs(hidden, weight, targets, temperature)
    keep, targets = torch.is_grad_enabled() and weight.requires_grad, targets.contiguous()
    with torch.cuda.device_of(hidden):  # Triton launches on the current device
        return _TritonLogprobs.apply(hidden, weight, targets, 1 / temperature, tile, keep)
