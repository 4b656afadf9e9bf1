"""The memory behind `model.KVCache`: how it grows, and how it lets go of finished responses.

Shapes are those of `decode.py`, which reads it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


class KVStore:
    """Keys and values: once per prompt, and once per unfinished response for its own tokens."""

    GROWTH = 32  # tokens of room added at a time

    def __init__(self, sizes: list[int], group_size: int, device: torch.device) -> None:
        self.sizes, self.group_size = sizes, group_size
        self.shared: list[Tensor] = []  # per layer: [2, P, K, S, D]
        self.own: list[Tensor] = []  # per layer: [2, B, K, L, D]
        self.length = 0  # tokens held per response
        self.limit: int | None = None  # the most that a response will hold, if that is known
        self.slots = torch.arange(len(sizes) * group_size, device=device)  # [B] in P x G
        self._lengths = torch.tensor(sizes, device=device)
        self.starts = self._lengths.repeat_interleave(group_size)  # [B]
        self.expect(torch.arange(len(sizes), device=device), self._lengths.cumsum(0) - 1)

    def expect(self, prompts: Tensor, ends: Tensor) -> None:
        """Begin a pass over these prompts, whose last tokens stand at `ends` in its batch."""
        # Past a prompt's end, where nothing looks, its last token repeats.
        columns = torch.arange(max(self.sizes), device=ends.device)
        to_end = (self._lengths[prompts, None] - 1 - columns).clamp(min=0)
        self._prompts, self._padded, self._layer = prompts, ends[:, None] - to_end, 0

    def add_layer(self, k: Tensor, v: Tensor) -> None:
        """Store the next layer's keys and values [T, K, D] of the packed prompts."""
        _, heads, size = k.shape
        if self._layer == len(self.shared):
            self.shared.append(k.new_empty(2, len(self.sizes), heads, max(self.sizes), size))
            self.own.append(k.new_zeros(2, len(self.slots), heads, 0, size))
        padded = torch.stack([k, v])[:, self._padded].transpose(2, 3)
        self.shared[self._layer].index_copy_(1, self._prompts, padded)
        self._layer += 1

    def grow(self, tokens: int) -> None:
        """Make room for this many more tokens of each response, but not past `limit`."""
        tokens = min(tokens, self.limit - self.length) if self.limit else tokens
        for layer, kv in enumerate(self.own):
            self.own[layer] = F.pad(kv, (0, 0, 0, tokens))

    def add_token(self) -> Tensor:
        """Make room for one more token of each response. Returns its position [B]."""
        if self.length % self.GROWTH == 0:
            self.grow(self.GROWTH)
        positions = self.starts + self.length
        self.length += 1
        return positions

    def keep(self, live: Tensor) -> Tensor:
        """Retire the rows where `live` [B] is false. Returns the old index of each new row."""
        count = int(live.sum())
        holes, movers = (~live[:count]).nonzero()[:, 0], count + live[count:].nonzero()[:, 0]
        for layer, kv in enumerate(self.own):  # the last rows fill the holes; the rest stay put
            kv[:, holes] = kv[:, movers]
            self.own[layer] = kv[:, :count]
        order = torch.arange(count, device=live.device).index_copy(0, holes, movers)
        self.slots, self.starts = self.slots[order], self.starts[order]

        prompts, renumbered = (self.slots // self.group_size).unique(return_inverse=True)
        if 2 * len(prompts) <= self.shared[0].size(1):  # worth a copy to drop finished prompts
            self.shared = [kv[:, prompts] for kv in self.shared]
            self.slots = renumbered * self.group_size + self.slots % self.group_size
        return order
