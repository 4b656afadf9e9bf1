"""FlexAttention over a packed batch: one kernel for all segments, which skips the empty blocks.

Two numbers per token give the mask: its position, and up to where it is seen. The blocks to skip
follow from their extremes in each block, so nothing of size [T, T] or [T, blocks] is ever built.
"""

import functools
from collections.abc import Callable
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
    marks = [vary(x, 0) for x in _marks(batch, window, padded)]
    tables = _block_tables(*marks)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, T, D]
        q, k, v = (vary(F.pad(x, (0, 0, 0, padded - tokens)).contiguous(), 2) for x in (q, k, v))
        return _compiled()(q, k, v, marks, tables, tile)[0, :, :tokens].transpose(0, 1)

    return attend


def _marks(batch: Batch, window: int | None, padded: int) -> list[Tensor]:
    """Query i sees key j if j <= i < until[j] and oldest[i] <= at[j]. Padding sees itself."""
    spare = torch.arange(len(batch.tokens), padded)
    until = torch.cat([batch.seen_until(), spare + 1]).to(batch.tokens.device, non_blocking=True)
    at = F.pad(batch.positions, (0, len(spare)))
    return [x.int() for x in (until, at, at + 1 - (window or padded))]


def _block_tables(until: Tensor, at: Tensor, oldest: Tensor) -> list[Tensor]:
    """BlockMask's counts and indices: partial and full blocks by query, then the same by key."""
    first = torch.arange(0, len(until), _BLOCK, device=until.device)  # token of each block
    until, at, oldest = (x.view(-1, _BLOCK) for x in (until, at, oldest))
    query = first[:, None]  # against the keys' blocks: [blocks, blocks]
    full = (first < query) & (query + _BLOCK <= until.amin(1))
    full &= oldest.amax(1, keepdim=True) <= at.amin(1)
    partial = (first <= query) & (query < until.amax(1)) & ~full
    partial &= oldest.amin(1, keepdim=True) <= at.amax(1)
    tables = []
    for blocks in (partial, full, partial.T, full.T):
        blocks = blocks.contiguous().int()[None, None]
        order = blocks.argsort(dim=-1, descending=True, stable=True)
        tables += [vary(blocks.sum(dim=-1).int(), 2), vary(order.int(), 2, 3)]
    return tables


def _flex(
    q: Tensor, k: Tensor, v: Tensor, marks: list[Tensor], tables: list[Tensor], tile: int | None
) -> Tensor:
    until, at, oldest = marks

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i < until[j]) & (oldest[i] <= at[j])

    # Made in here, where its lengths are symbols and not constants.
    arguments: list[Any] = [(q.size(2), q.size(2)), *tables, (_BLOCK, _BLOCK), sees]
    mask, options = BlockMask(*arguments), _small_tiles(tile) if tile else None
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return compile_for_any_length(_flex)
