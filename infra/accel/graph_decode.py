"""A GPU's KV pool: sized from free memory, and with passes that replay as CUDA graphs.

A pass is padded to one of three sizes, and each is captured once. A graph never outlives its pool,
which is that of one rollout. So it cannot hold weights from before an update, nor autocast's
bfloat16 copies of them after they are freed: the first pass makes those, and they last as long.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from generate import KVPool
from infra.moved import find_name
from kernels.pool_attention import PoolAttention, Reads, torch_pool_attention
from model import Transformer

__getattr__ = functools.partial(find_name, __name__)
_SHARE = 0.7  # of free memory that the pool may take; the rest is for activations and logits

Step = Callable[[], Tensor]
Capture = Callable[[Step, torch.device], Step]

# Per device. A graph takes over the memory pool of the one before, which must still exist then.
_last_graph: dict[int, torch.cuda.CUDAGraph] = {}


def cuda_graph(step: Step, device: torch.device) -> Step:
    """Record `step`, which must be safe to repeat. A device's graphs share their memory, so each
    replay overwrites the output of all that came before."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    last = _last_graph.get(device.index)
    with torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # also restores the stream if the capture fails
            step()  # compiling kernels and setting up cuBLAS cannot be recorded
            # Not `torch.cuda.graph`, which would first hand all cached memory back to the driver.
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                out = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
    _last_graph[device.index] = graph

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _slots_that_fit(model: Transformer) -> float:
    if model.device.type != "cuda":
        return math.inf
    cuda, c, dtype = torch.cuda, model.config, model.compute_dtype
    unused = cuda.memory_reserved(model.device) - cuda.memory_allocated(model.device)
    casts = sum(x.numel() for x in model.parameters() if x.dtype != dtype) * dtype.itemsize
    free = max(0, cuda.mem_get_info(model.device)[0] + unused - casts)
    return _SHARE * free // (c.num_layers * 2 * c.num_kv_heads * c.head_dim * dtype.itemsize)


class GraphPool(KVPool):
    """Without `capture`, it runs its passes eagerly. With it, `attention` reads only tensors."""

    ROUND = 16

    def __init__(
        self,
        model: Transformer,
        tokens: int,
        rows: int,
        attention: PoolAttention = torch_pool_attention,
        tile: int = 128,
        capture: Capture | None = None,
    ) -> None:
        super().__init__(model, tokens, rows)
        self.attention, self.tile, self._capture = attention, tile, capture
        self.capacity = int(min(self.capacity, _slots_that_fit(model)))
        self._sizes = sorted({math.ceil(rows / 4**i) for i in range(3)})
        self._replays: dict[int, Step] = {}
        # The graphs' inputs: tokens, positions and slots; and the tables of `Reads`.
        self._new = torch.zeros(3, rows, dtype=torch.long, device=model.device)
        self._tiles = self._new.new_zeros(self._most_tiles(rows), 4, dtype=torch.int32)
        self._keys = self._tiles.new_zeros(4, 2 * self.capacity)
        self._loaded: Tensor | None = None  # the `keys` that they hold
        self.grow(1 + self.capacity)

    def grow(self, size: int) -> None:
        self._replays.clear()
        super().grow(size)

    def _most_tiles(self, tokens: int) -> int:
        """Any two neighbours hold more queries than one could."""
        return 2 * (tokens // ((self.tile or 1) + 1)) + 1

    def forward(self, tokens: Tensor, reads: Reads) -> Tensor:
        size = next((size for size in self._sizes if size >= len(tokens)), None)
        if not (self._capture and size and self.layers):
            return super().forward(tokens, reads)
        if reads.keys is not self._loaded:  # once in a round
            self._load(reads)
        self._new[:, : len(tokens)] = torch.stack([tokens, reads.positions, reads.slots])
        if size not in self._replays:
            padded, positions, slots = self._new[:, :size]
            fixed = Reads(positions, slots, self._tiles[: self._most_tiles(size)], self._keys, [])
            run = functools.partial(super().forward, padded, fixed)
            self._replays[size] = self._capture(run, tokens.device)
        return self._replays[size]()[: len(tokens)]

    def _load(self, reads: Reads) -> None:
        """Padding is in no tile, and writes to slot 0."""
        columns, self._loaded = reads.keys.size(1), reads.keys
        if columns > self._keys.size(1):
            self._keys = self._keys.new_zeros(4, 4 * columns)
            self._replays.clear()
        self._new.zero_()
        self._tiles.zero_()[: len(reads.tiles)] = reads.tiles
        self._keys[:, :columns] = reads.keys
