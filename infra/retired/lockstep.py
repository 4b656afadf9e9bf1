"""The cache in which all responses began together and had one length, and its loop."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch, Sample, pack
from generate import Response, Sampling, completes, next_tokens
from infra.accel.graph_decode import Capture, Step
from infra.errors import require
from infra.retired.decode import DecodeAttention, Layout, torch_decode
from kernels.logits import float32_head
from model import Attend, Output, Transformer, tree_attention


class KVStore:
    """Keys and values: once per prompt, and once per unfinished response for its own tokens."""

    GROWTH = 32  # tokens of room added at a time

    def __init__(self, sizes: list[int], group_size: int, device: torch.device) -> None:
        self.sizes, self.group_size = sizes, group_size
        self.shared: list[Tensor] = []  # per layer: [2, P, K, S, D]
        self.own: list[Tensor] = []  # per layer: [2, B, K, L, D]
        self.length = 0  # tokens held per response
        self.slots = torch.arange(len(sizes) * group_size, device=device)  # [B] in P x G
        lengths = torch.tensor(sizes, device=device)
        self.starts = lengths.repeat_interleave(group_size)  # [B]
        # Past a prompt's end, where nothing looks, its last token repeats.
        to_end = (lengths[:, None] - 1 - torch.arange(max(sizes), device=device)).clamp(min=0)
        self._padded = lengths.cumsum(0)[:, None] - 1 - to_end

    def add_layer(self, k: Tensor, v: Tensor) -> None:
        """Store the next layer's keys and values [T, K, D] of the packed prompts."""
        self.shared.append(torch.stack([k, v])[:, self._padded].transpose(2, 3).contiguous())
        self.own.append(k.new_zeros(2, len(self.slots), k.size(1), 0, k.size(2)))

    def grow(self, tokens: int) -> None:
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


class KVCache(KVStore):
    READ_EVERY = 1  # tokens between looks at which responses have ended; a look stalls a GPU

    def __init__(self, prompts: Batch, group_size: int, window: int | None) -> None:
        super().__init__(prompts.sizes, group_size, prompts.tokens.device)
        self.window, self.prompts = window, prompts
        self.tree_attention: Callable[[Batch, int | None], Attend] = tree_attention

    @functools.cached_property
    def prompt_attention(self) -> Attend:
        return self.tree_attention(self.prompts, self.window)

    def prefill(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.add_layer(k, v)  # once for a prompt's whole group
        return self.prompt_attention(layer, q, k, v)

    def step(self, model: Transformer, tokens: Tensor) -> Tensor:
        """Feed each response one more token: [B] -> [B, hidden_size]."""
        positions = self.add_token()
        self.layout = Layout(self.slots, self.starts, positions, self.group_size, self.window)
        return model.hidden_states(tokens, positions, self.decode)

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = self.own[layer][:, :, :, : self.length]  # [2, B, K, tokens so far, D]
        own[:, :, :, -1] = torch.stack([k, v])
        return torch_decode(q, self.shared[layer], own, self.layout)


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


class Transcript:
    """Up to `limit` tokens for each of `responses`, with `width` numbers beside each token.

    It is written on the device; only reading waits.
    """

    def __init__(self, responses: int, limit: int, width: int, device: torch.device) -> None:
        self.ids: list[list[int]] = [[] for _ in range(responses)]  # as far as they have been read
        self.stopped = [False] * responses
        self._tokens = torch.zeros(responses, limit, dtype=torch.long, device=device)
        self._numbers = torch.zeros(width, responses, limit, device=device)
        self._written = self._read = 0

    def write(self, rows: Tensor, tokens: Tensor, numbers: list[Tensor]) -> None:
        """Add a token [B] and its numbers, [B] each, to the responses `rows` [B]."""
        self._tokens[rows, self._written] = tokens
        self._numbers[:, rows, self._written] = torch.stack(numbers)
        self._written += 1

    def read(self, rows: Tensor, ends: Callable[[list[int]], bool]) -> list[bool]:
        """Bring `ids` up to date, each as far as the token that `ends` it. Which rows go on?"""
        unread = self._tokens[rows, self._read : self._written].tolist()
        self._read, live = self._written, []
        for row, tokens in zip(rows.tolist(), unread, strict=True):
            while tokens and not self.stopped[row]:
                self.ids[row].append(tokens.pop(0))
                self.stopped[row] = ends(self.ids[row])
            live.append(not self.stopped[row])
        return live

    def numbers(self, row: int) -> Tensor:
        """Those of one response: [width, its length]."""
        return self._numbers[:, row, : len(self.ids[row])]


@torch.no_grad()
def generate_in_lockstep(
    model: Transformer,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    group_size: int = 1,
    decode: Callable[[list[int]], str] | None = None,  # needed for `sampling.stop`
) -> list[Response]:
    """`generate`, for a model that was given a `new_cache`."""
    assert model.lm_head is not None and (decode or not sampling.stop)
    require(
        not hasattr(model.config, "windows"),  # per layer, which that cache would ignore
        "a model's `new_cache` serves only Llama, Mistral and Qwen; plug in a `new_pool` instead",
    )
    device, limit = model.device, sampling.max_new_tokens
    prompt_of = [prompt for prompt in prompts for _ in range(group_size)]
    rows = torch.arange(len(prompt_of), device=device)  # [B] the responses still in the cache
    transcript = Transcript(len(rows), limit, len(Output._fields), device)
    # Drawn up front, so that a response does not depend on when the others finish.
    uniform = torch.rand(len(rows), limit, dtype=torch.float64).to(device)
    seen = None
    if sampling.repetition_penalty != 1:
        seen = torch.zeros(len(rows), model.config.vocab_size, dtype=torch.bool, device=device)
        for row, prompt in enumerate(prompt_of):
            seen[row, prompt] = True

    stop_ids = set(sampling.stop_ids)

    def ends(ids: list[int]) -> bool:
        if ids[-1] in stop_ids:
            return True
        may_stop = len(ids) > sampling.min_new_tokens
        return bool(may_stop and decode and sampling.stop and completes(ids, sampling.stop, decode))

    # One placeholder target per prompt makes `sources` the prompts' last states.
    samples = [Sample(prompt, [0]) for prompt in prompts]
    new_cache = vars(model).get("new_cache", KVCache)
    cache = new_cache(pack(samples, device, share=False), group_size, model.config.window)
    head = float32_head(model.lm_head, model.compute_dtype, model.fused_logprobs)
    with model.autocast():  # around the whole loop, so that weights are cast only once
        batch = cache.prompts
        hidden = model.hidden_states(batch.tokens, batch.positions, cache.prefill)[batch.sources]
        hidden = hidden.repeat_interleave(group_size, dim=0)
        for t in range(limit):
            logits = head(hidden)  # [B, V]
            may_stop, last = t >= sampling.min_new_tokens, t + 1 == limit
            tokens, logp, entropy = next_tokens(logits, uniform[rows, t], seen, may_stop, sampling)
            transcript.write(rows, tokens, [logp, entropy, model.values(hidden)])
            if seen is not None:
                seen.scatter_(1, tokens[:, None], True)

            if last or (t + 1) % cache.READ_EVERY == 0:
                live = transcript.read(rows, ends)
                if last or not any(live):
                    break
                if not all(live):  # finished responses cost no more time
                    order = cache.keep(torch.tensor(live, device=device))
                    rows, tokens = rows[order], tokens[order]
                    seen = None if seen is None else seen[order]
            hidden = cache.step(model, tokens)

    ids, stopped = transcript.ids, transcript.stopped
    return [
        Response(prompt, ids[row], output=Output(*transcript.numbers(row)), stopped=stopped[row])
        for row, prompt in enumerate(prompt_of)
    ]
