"""Sampling from a model: the KV cache, the distribution of the next token, and the decoding loop.

Shapes: P prompts of at most S tokens, G responses per prompt, B responses with room for L tokens,
T tokens in a packed batch, K key/value heads, D head size, V vocabulary.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Le
from torch import Tensor

from data import Batch, Sample, micro_batches, pack
from kernels.decode import Layout, torch_decode
from kernels.draw import draw
from kernels.logits import float32_head
from model import Attend, Output, Transformer, tree_attention


@dataclass(frozen=True)
class Sampling:
    """How responses are sampled."""

    max_new_tokens: Annotated[int, Ge(1)] = 256  # Longest response, its stop token included.
    min_new_tokens: Annotated[int, Ge(0)] = 0  # Tokens sampled before a response may stop.
    temperature: Annotated[float, Ge(0)] = 1.0  # Divides the logits, in training too; 0 is greedy.
    top_k: Annotated[int, Ge(0)] = 0  # Sample among this many likeliest tokens; 0 for all.
    top_p: Annotated[float, Gt(0), Le(1)] = 1.0  # Sample among the likeliest with this mass.
    repetition_penalty: Annotated[float, Gt(0)] = 1.0  # Above 1, discourages tokens already seen.
    stop: tuple[str, ...] = ()  # A response ends with the token that completes one of these texts.
    stop_ids: tuple[int, ...] = ()  # Tokens that end a response; by default the model's own.


@dataclass(frozen=True)
class Response(Sample):
    """A sample that the model wrote, with its output [length] at each token as it did so."""

    output: Output = field(kw_only=True)
    stopped: bool = field(kw_only=True)  # False if it was cut off at `max_new_tokens`


# The cache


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


class KVCache(KVStore):
    """Attention while generating: `prefill` reads the prompts, and `decode` each new token.

    `KVStore` keeps these, for the B responses that are still running:

        shared  per layer [2, P, K, S, D]  keys and values of the prompts, padded to S tokens
        own     per layer [2, B, K, L, D]  those of the responses, with room for L tokens
        slots   [B]                        a response's place among the P x G; // G is its prompt
        starts  [B]                        the length of its prompt
        length                             the tokens that every response holds so far
    """

    READ_EVERY = 1  # tokens between looks at which responses have ended; a look stalls a GPU

    def __init__(self, prompts: Batch, group_size: int, window: int | None) -> None:
        super().__init__(prompts.sizes, group_size, prompts.tokens.device)
        self.window, self.prompts = window, prompts
        self.tree_attention: Callable[[Batch, int | None], Attend] = tree_attention

    @functools.cached_property
    def prompt_attention(self) -> Attend:
        return self.tree_attention(self.prompts, self.window)

    def read(self, model: Transformer, prompts: Batch) -> Tensor:
        """Take in some of the prompts. Returns their last states."""
        self.expect(prompts.rows, prompts.sources)
        self.prompt_attention = self.tree_attention(prompts, self.window)
        return model.hidden_states(prompts.tokens, prompts.positions, self.prefill)[prompts.sources]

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


Transformer.new_cache = KVCache  # the baseline; on a GPU, infra/accel gives a model a faster one


# Sampling


def sampling_probs(logits: Tensor, seen: Tensor | None, may_stop: bool, s: Sampling) -> Tensor:
    """The distribution [B, V] to draw from. `seen` [B, V] marks the tokens to penalise."""
    if seen is not None:  # the repetition penalty (Keskar et al. 2019)
        penalty = s.repetition_penalty  # a negative logit is multiplied, as in transformers
        logits = torch.where(seen, logits * torch.where(logits > 0, 1 / penalty, penalty), logits)
    if not may_stop:
        logits = logits.clone()
        for token in s.stop_ids:  # indexing with a list would stall a GPU
            logits[:, token] = -math.inf
    if s.temperature == 0:
        return torch.zeros_like(logits).scatter(1, logits.argmax(dim=-1, keepdim=True), 1.0)
    logits = logits / s.temperature
    if 0 < s.top_k < logits.size(-1):
        logits = logits.masked_fill(logits < logits.topk(s.top_k).values[:, -1:], -math.inf)
    if s.top_p < 1:  # nucleus sampling (Holtzman et al. 2020)
        probs, order = logits.softmax(dim=-1).sort(descending=True)
        beyond = probs.cumsum(dim=-1) - probs >= s.top_p  # likelier tokens already hold the mass
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
    return logits.softmax(dim=-1)


def next_tokens(
    logits: Tensor, uniform: Tensor, seen: Tensor | None, may_stop: bool, s: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row of `logits` [B, V], its log-probability, and the entropy: [B] each."""
    logp = (logits if s.temperature in (0, 1) else logits / s.temperature).log_softmax(dim=-1)
    probs = logp.exp()
    filtered = seen is not None or not may_stop or s.temperature == 0 or s.top_k or s.top_p < 1
    tokens = draw(sampling_probs(logits, seen, may_stop, s) if filtered else probs, uniform)
    entropy = -probs.mul_(logp).sum(dim=-1)  # overwrites `probs`, to save a [B, V] tensor
    return tokens, logp.gather(1, tokens[:, None])[:, 0], entropy


# The loop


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


def completes(ids: list[int], texts: Sequence[str], decode: Callable[[list[int]], str]) -> bool:
    """Whether the last token completes one of `texts`, which may span tokens or end inside one."""
    longest = max(len(text.encode()) for text in texts)  # in bytes, so it spans no more tokens
    tail = ids[-(longest + 2) :]  # with 2 to spare: the first tokens can decode differently alone
    before, after = decode(tail[:-1]), decode(tail)
    return any(after.count(text) > before.count(text) for text in texts)


@torch.no_grad()
def generate(
    model: Transformer,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    group_size: int = 1,
    decode: Callable[[list[int]], str] | None = None,  # needed for `sampling.stop`
    max_tokens: int | None = None,  # of prompts in one pass, but at least one prompt
) -> list[Response]:
    """Sample `group_size` responses to each prompt: P x G of them, prompt by prompt.

    Their log-probabilities and entropies are those of softmax(logits / temperature), as in
    training: penalties and filters change what is drawn, not how it is scored.
    """
    assert model.lm_head is not None and (decode or not sampling.stop)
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
    cache = model.new_cache(pack(samples, device, share=False), group_size, model.config.window)
    cache.limit = limit - 1  # the last token is not fed
    head = float32_head(model.lm_head, model.compute_dtype, model.fused_logprobs)
    with model.autocast():  # around the whole loop, so that weights are cast only once
        batches = micro_batches(samples, max_tokens or sum(cache.sizes), device)
        hidden = torch.cat([cache.read(model, batch) for batch in batches])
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
