"""FlexAttention over a packed batch: one kernel for all segments, which skips the empty blocks.

The keys that a query sees are two runs of the batch: the end of its parent, and its own segment up
to itself. So three numbers per query give the mask, and nothing of size [T, T] is ever built.
"""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from data import Batch
from infra.accel.compiled import compile_for_any_length, vary
from model import Attend

_BLOCK = 128


def _small_tiles(side: int) -> Any:
    """Options for a card whose shared memory cannot hold the tiles that torch picks."""
    sides = "fwd_BLOCK_M fwd_BLOCK_N bwd_BLOCK_M1 bwd_BLOCK_N1 bwd_BLOCK_M2 bwd_BLOCK_N2".split()
    return dict.fromkeys(sides, side) | {"num_stages": 1, "num_warps": 4}


def flex_tree_attention(batch: Batch, window: int | None, tile: int | None = None) -> Attend:
    """As `model.tree_attention`. torch picks the kernel's tiles, unless `tile` gives their side."""
    tokens = len(batch.tokens)
    # Whole blocks and at least two, or some lengths would be compiled as special cases.
    padded = max(2, -(-tokens // _BLOCK)) * _BLOCK
    runs = [vary(x, 0) for x in _runs(batch, window, padded)]
    tables = _block_tables(*runs)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, T, D]
        q, k, v = (vary(F.pad(x, (0, 0, 0, padded - tokens)).contiguous(), 2) for x in (q, k, v))
        return _compiled()(q, k, v, runs, tables, tile)[0, :, :tokens].transpose(0, 1)

    return attend


def _runs(batch: Batch, window: int | None, padded: int) -> list[Tensor]:
    """Query i sees keys [parent_first, parent_end) and [own_first, i]. Padding sees itself."""
    tokens, device = len(batch.tokens), batch.tokens.device
    starts = [0, *accumulate(batch.sizes)]
    segments = [
        (size, start, 0, 0) if parent is None else (size, start, *starts[parent : parent + 2])
        for size, start, parent in zip(batch.sizes, starts, batch.parents, strict=False)
    ]
    table = torch.tensor(segments, device=device).T
    own_first, parent_first, parent_end = table[1:].repeat_interleave(
        table[0], 1, output_size=tokens
    )
    index = torch.arange(padded, device=device)
    if window:  # by position: a parent's count from 0, and a segment's go up by one
        own_first = own_first.maximum(index[:tokens] + 1 - window)
        parent_first = parent_first + (batch.positions + 1 - window).clamp(min=0)
    return [torch.cat([x, index[tokens:]]).int() for x in (parent_first, parent_end, own_first)]


def _block_tables(parent_first: Tensor, parent_end: Tensor, own_first: Tensor) -> list[Tensor]:
    """BlockMask's counts and indices: partial and full blocks by query, then the same by key."""
    index = torch.arange(len(own_first), device=own_first.device)
    edges = index[::_BLOCK]

    def overlap(first: Tensor, end: Tensor) -> Tensor:  # [T, blocks]
        return (end[:, None].minimum(edges + _BLOCK) - first[:, None].maximum(edges)).clamp(min=0)

    seen = overlap(parent_first, parent_end) + overlap(own_first, index + 1)
    pairs = seen.unflatten(0, (-1, _BLOCK)).sum(dim=1)  # [blocks, blocks]
    full = pairs == _BLOCK**2
    partial = (pairs > 0) & ~full
    tables = []
    for blocks in (partial, full, partial.T, full.T):
        blocks = blocks.contiguous().int()[None, None]
        order = blocks.argsort(dim=-1, descending=True, stable=True)
        tables += [vary(blocks.sum(dim=-1).int(), 2), vary(order.int(), 2, 3)]
    return tables


def _flex(
    q: Tensor, k: Tensor, v: Tensor, runs: list[Tensor], tables: list[Tensor], tile: int | None
) -> Tensor:
    parent_first, parent_end, own_first = runs

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((parent_first[i] <= j) & (j < parent_end[i])) | ((own_first[i] <= j) & (j <= i))

    # Made in here, where its lengths are symbols and not constants.
    arguments: list[Any] = [(q.size(2), q.size(2)), *tables, (_BLOCK, _BLOCK), sees]
    mask, options = BlockMask(*arguments), _small_tiles(tile) if tile else None
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return compile_for_any_length(_flex)
