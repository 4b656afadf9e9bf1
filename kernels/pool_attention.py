"""Attention while generating: new tokens over a pool of keys and values, in which they form a tree.

Neighbouring queries make a tile, and a tile reads each key that any of them sees just once. So a
group reads its prompt once, and a prompt that is being taken in is a few tiles like any others.
This is the CPU's real path and the twin of `pool_attention_triton.py`.

Shapes: T new tokens in N tiles, which read S keys in all; H query heads, K key/value heads, D head
size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from kernels.sdpa import run_attention, score_mask

_MOST_QUERIES = 128  # in one of the twin's tiles
# What it costs to fetch a key, and to begin a tile, counted in scores of one query and one key.
_FETCH, _BEGIN = 8, 2400


class _Segment(Protocol):
    @property
    def ancestors(self) -> Sequence["_Segment"]: ...

    start: int  # the position of its first token
    tokens: list[int]
    cached: int  # tokens that are in the pool
    slots: np.ndarray


@dataclass
class Reads:
    """Where one pass writes its keys and values, and which ones it reads."""

    positions: Tensor  # [T]
    slots: Tensor  # [T]
    tiles: Tensor  # [N, 4] the first and the end of its queries, and of its columns of `keys`
    # [4, S] a key's slot, its position, and the first and the end of the queries in its subtree.
    # Those see it unless it comes after them, or is outside their window.
    keys: Tensor
    on_host: list[list[int]]  # `tiles`
    masks: dict[Any, list[Tensor]] = field(default_factory=dict)  # the twin's, for all layers


# (q [T, H, D], pool [slots, 2, K, D], reads, window) -> [T, H, D]. The 2 is keys and values, and
# the pool already holds the new tokens'.
PoolAttention = Callable[[Tensor, Tensor, Reads, int | None], Tensor]


def plan_reads(
    fed: Sequence[tuple[_Segment, int]], passes: int, device: torch.device, tile: int | None
) -> list[Reads]:
    """For passes that each feed these segments, given depth first, that many more tokens.

    Tiles are filled up to `tile` queries. For the twin on a CPU, they go by what costs least.
    """
    tiles, spans = _tiles(fed, passes, tile or _MOST_QUERIES, bool(tile) or device.type != "cpu")
    segments, sizes, firsts, ends = zip(*spans, strict=True)
    offsets = np.array([s.start for s in segments]) - np.cumsum([0, *sizes[:-1]])
    keys = np.repeat([offsets, offsets, firsts, ends], sizes, axis=1)
    keys[0] = np.concatenate([s.slots[:size] for s, size in zip(segments, sizes, strict=True)])
    keys[1] += np.arange(keys.shape[1])

    new = [(s, s.cached + np.arange(passes * count).reshape(passes, -1)) for s, count in fed]
    positions = np.concatenate([s.start + places for s, places in new], axis=1)
    slots = np.concatenate([s.slots[places] for s, places in new], axis=1)
    writes = torch.from_numpy(np.stack([positions, slots], axis=1)).to(device)
    tables = torch.tensor(tiles, dtype=torch.int32), torch.from_numpy(keys.astype(np.int32))
    on_tiles, on_keys = (table.to(device) for table in tables)
    return [Reads(at, to, on_tiles, on_keys, tiles) for at, to in writes]


def _tiles(
    fed: Sequence[tuple[_Segment, int]], passes: int, most: int, fill: bool
) -> tuple[list[list[int]], list[tuple[_Segment, int, int, int]]]:
    """`Reads.tiles`, and for each tile in turn its (segment, keys, first query, end of queries)."""
    tiles: list[list[int]] = []
    seen_by_tile: list[dict[_Segment, list[int]]] = []
    query = 0
    for segment, count in fed:
        for done in range(0, count, most):
            queries = min(most, count - done)
            own = segment.cached + done + queries + (passes - 1) * count
            needs = {s: len(s.tokens) for s in segment.ancestors} | {segment: own}
            fits = tiles and query + queries - tiles[-1][0] <= most
            if not (fits and (fill or _cheaper_in(tiles[-1], seen_by_tile[-1], needs, queries))):
                column = tiles[-1][3] if tiles else 0
                tiles.append([query, query, column, column])
                seen_by_tile.append({})
            tile, seen = tiles[-1], seen_by_tile[-1]
            for s, size in needs.items():
                had, first, _ = seen.get(s, (0, query, query))
                seen[s] = [size, first, query + queries]
                tile[3] += size - had
            tile[1] = query = query + queries
    return tiles, [(s, a, b, c) for seen in seen_by_tile for s, (a, b, c) in seen.items()]


def _cheaper_in(
    tile: list[int], seen: dict[_Segment, list[int]], needs: dict[_Segment, int], queries: int
) -> bool:
    """Whether these queries cost less in this tile than in a new one."""
    rows, columns = tile[1] - tile[0], tile[3] - tile[2]
    new = sum(size - (seen[s][0] if s in seen else 0) for s, size in needs.items())
    together = new * (_FETCH + rows + queries) + columns * queries
    return together < _BEGIN + sum(needs.values()) * (_FETCH + queries)


def torch_pool_attention(q: Tensor, pool: Tensor, reads: Reads, window: int | None) -> Tensor:
    if window not in reads.masks:
        reads.masks[window] = [_mask(reads, tile, window, q.dtype) for tile in reads.on_host]
    out, slots = torch.empty_like(q), reads.keys[0]
    for (first, end, left, right), mask in zip(reads.on_host, reads.masks[window], strict=True):
        k, v = pool.index_select(0, slots[left:right]).unbind(1)
        out[first:end] = run_attention(q[first:end], k, v, mask)
    return out


def _mask(reads: Reads, tile: list[int], window: int | None, dtype: torch.dtype) -> Tensor:
    _, positions, firsts, ends = reads.keys[:, tile[2] : tile[3]]
    query = torch.arange(tile[0], tile[1], device=positions.device)[:, None]
    age = reads.positions[tile[0] : tile[1], None] - positions
    sees = (firsts <= query) & (query < ends) & (age >= 0)
    return score_mask(sees & (age < window) if window else sees, dtype)
