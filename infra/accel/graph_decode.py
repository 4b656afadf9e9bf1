"""A KV cache whose step keeps its shapes and addresses, so that it can replay as a CUDA graph.

A graph lasts until the cache grows by half or loses half of its rows, and never outlives one call
of `generate`. So it cannot hold weights from before an update, nor autocast's bfloat16 copies of
them after they are freed: prefill makes those, and `generate` keeps them to its end.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from data import Batch
from generate import KVCache
from kernels.decode import DecodeAttention, Layout
from model import Attend, Transformer

Step = Callable[[], Tensor]
Capture = Callable[[Step, torch.device], Step]

# Per device. A graph takes over the memory pool of the one before, which must still exist then.
_last_graph: dict[int, torch.cuda.CUDAGraph] = {}


def cuda_graph(step: Step, device: torch.device) -> Step:
    """Record `step`, which must be safe to repeat. Only a device's newest graph may be replayed,
    and each replay overwrites the last one's output."""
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


class StaticCache(KVCache):
    """Without `capture`, it runs the same step eagerly."""

    GROWTH = 64
    READ_EVERY = 16

    def __init__(
        self,
        prompts: Batch,
        group_size: int,
        window: int | None,
        attention: DecodeAttention,
        capture: Capture | None = None,
        tree_attention: Callable[[Batch, int | None], Attend] | None = None,  # for the prompts
    ) -> None:
        super().__init__(prompts, group_size, window)
        if tree_attention:
            self.tree_attention = tree_attention
        self._attention, self._capture = attention, capture
        self._replay: Step | None = None
        # The step's inputs: a token per row, and the column of `own` that it goes in.
        self._tokens, self._column = torch.zeros_like(self.slots), self.slots.new_zeros(1)

    def step(self, model: Transformer, tokens: Tensor) -> Tensor:
        if self.length == self.own[0].size(3):
            self._replay = None
            self.grow(max(self.GROWTH, self.length // 2))
        tokens = self._tokens[: len(tokens)].copy_(tokens)
        self._column.fill_(self.length)
        self.length += 1

        def run() -> Tensor:
            positions = self.starts + self._column
            self.layout = Layout(self.slots, self.starts, positions, self.group_size, self.window)
            return model.hidden_states(tokens, positions, self.decode)

        if self._capture and not self._replay:
            self._replay = self._capture(run, tokens.device)
        return (self._replay or run)()

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = self.own[layer].index_copy_(3, self._column, torch.stack([k, v])[:, :, :, None])
        return self._attention(q, self.shared[layer], own, self.layout)

    def keep(self, live: Tensor) -> Tensor:
        """Finished rows ride along until they are half of all: that is worth a new graph."""
        if 2 * int(live.sum()) > len(live):
            return torch.arange(len(live), device=live.device)
        self._replay = None
        return super().keep(live)
