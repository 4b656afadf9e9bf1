"""Sampling from a model: the KV cache, the distribution of the next token, and the decoding loop.

The cache is a tree, as a batch is in data.py: what prompts open with, then each prompt, then each
response. Every response has its own length and random numbers. So it can begin as soon as another
ends, or pause and take in a tool's tokens, and what it samples does not depend on the others.

Shapes: P prompts, G responses per prompt, B running responses, T tokens in one pass, K key/value
heads, D head size, V vocabulary.
"""

import importlib
import math
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Le
from torch import Tensor

from data import Sample, pack
from kernels.draw import draw, likeliest
from kernels.logits import float32_head
from kernels.pool_attention import PoolAttention, Reads, plan_reads, torch_pool_attention
from model import Output, Transformer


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
    finished: bool = field(default=True, kw_only=True)  # False if `generate` had `enough` before


# The cache


@dataclass(eq=False)
class Segment:
    """Tokens that continue those of `parent`: a part of one or more prompts, or a response."""

    parent: "Segment | None"
    tokens: list[int]
    cached: int = 0  # of its tokens, those whose keys and values are in the pool
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # where they are
    state: Tensor | None = None  # the hidden state of its last token, once that is cached
    users: int = 0  # unfinished responses that need it

    def __post_init__(self) -> None:
        parent = self.parent
        self.start: int = parent.start + len(parent.tokens) if parent else 0  # its first position
        self.ancestors: list[Segment] = [*parent.ancestors, parent] if parent else []


class KVPool:
    """One pool of keys and values, with a slot for each token. Any slots can make a segment."""

    ROUND = 1  # tokens between looks at which responses have ended; a look stalls a GPU

    def __init__(self, model: Transformer, tokens: int, rows: int) -> None:
        """For at most that many tokens at a time, of which `rows` responses are being written."""
        self.model, self.windows = model, [model.config.window] * model.config.num_layers
        self.attention: PoolAttention = torch_pool_attention
        self.tile: int | None = None  # the queries that `attention` wants at a time
        self.capacity = tokens + rows * (self.ROUND - 1)  # a GPU's pool may have room for fewer
        self.layers: list[Tensor] = []  # [size, 2, K, D] each
        self.size, self.used, self.free = 1, 0, list[int]()  # slot 0 is for padding

    def grow(self, size: int) -> None:
        self.free[:0] = reversed(range(self.size, size))
        for layer, kv in enumerate(self.layers):
            self.layers[layer] = F.pad(kv, (0, 0, 0, 0, 0, 0, 0, size - self.size))
        self.size = size

    def reserve(self, segment: Segment, length: int) -> None:
        """See that a segment has slots for this many tokens."""
        if (more := length - len(segment.slots)) > 0:
            if more > len(self.free):
                needed, full = 1 + self.used + more, 1 + self.capacity
                self.grow(min(needed * 5 // 4, full) if needed <= full else needed * 17 // 16)
            segment.slots = np.append(segment.slots, self.free[: -more - 1 : -1])
            del self.free[-more:]
            self.used += more

    def release(self, segment: Segment) -> None:
        self.free += segment.slots[::-1].tolist()
        self.used -= len(segment.slots)
        segment.slots, segment.cached, segment.state = segment.slots[:0], 0, None

    def plan(self, fed: Sequence[tuple[Segment, int]], passes: int = 1) -> list[Reads]:
        """Make room for that many more tokens of each segment, in each of `passes` passes."""
        for segment, count in fed:
            self.reserve(segment, segment.cached + count * passes)
        reads = plan_reads(fed, passes, self.model.device, self.tile)
        for segment, count in fed:
            segment.cached += count * passes
        return reads

    def forward(self, tokens: Tensor, reads: Reads) -> Tensor:
        """One pass, [T] -> [T, hidden_size]. Prompts and sampled tokens can be in the same."""
        self.reads = reads
        return self.model.hidden_states(tokens, reads.positions, self.attend)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer == len(self.layers):
            self.layers.append(k.new_zeros(self.size, 2, *k.shape[1:]))
        pool = self.layers[layer].index_copy_(0, self.reads.slots, torch.stack([k, v], dim=1))
        return self.attention(q, pool, self.reads, self.windows[layer])


Transformer.new_pool = KVPool  # the baseline; on a GPU, infra/accel gives a model a faster one
Transformer.new_cache = staticmethod(lambda *args: _retired().KVCache(*args))  # for older programs


# Sampling


def sampling_probs(
    logits: Tensor, seen: Tensor | None, may_stop: bool | Tensor, s: Sampling
) -> Tensor:
    """The distribution [B, V] to draw from. `seen` [B, V] marks the tokens to penalise."""
    if seen is not None:  # the repetition penalty (Keskar et al. 2019)
        penalty = s.repetition_penalty  # a negative logit is multiplied, as in transformers
        logits = torch.where(seen, logits * torch.where(logits > 0, 1 / penalty, penalty), logits)
    if may_stop is not True:  # for all rows, or [B]
        logits, ban = logits.clone(), torch.where(torch.as_tensor(may_stop), 0.0, -math.inf)
        for token in s.stop_ids:  # indexing with a list would stall a GPU
            logits[:, token] += ban
    if s.temperature == 0:
        return torch.zeros_like(logits).scatter(1, logits.argmax(dim=-1, keepdim=True), 1.0)
    logits = logits / s.temperature
    if 0 < s.top_k < logits.size(-1):
        logits = logits.masked_fill(logits < logits.topk(s.top_k).values[:, -1:], -math.inf)
    if s.top_p < 1:  # nucleus sampling (Holtzman et al. 2020)
        probs, order = likeliest(logits.softmax(dim=-1), s.top_p)
        beyond = probs.cumsum(dim=-1) - probs >= s.top_p  # likelier tokens already hold the mass
        cut = torch.ones_like(logits, dtype=torch.bool).scatter(1, order, beyond)
        logits = logits.masked_fill(cut, -math.inf)
    return logits.softmax(dim=-1)


def next_tokens(
    logits: Tensor, uniform: Tensor, seen: Tensor | None, may_stop: bool | Tensor, s: Sampling
) -> tuple[Tensor, Tensor, Tensor]:
    """A token for each row of `logits` [B, V], its log-probability, and the entropy: [B] each."""
    logp = (logits if s.temperature in (0, 1) else logits / s.temperature).log_softmax(dim=-1)
    probs = logp.exp()
    cut = s.temperature == 0 or s.top_k or s.top_p < 1
    filtered = cut or seen is not None or may_stop is not True
    tokens = draw(sampling_probs(logits, seen, may_stop, s) if filtered else probs, uniform)
    entropy = -probs.mul_(logp).sum(dim=-1)  # overwrites `probs`, to save a [B, V] tensor
    return tokens, logp.gather(1, tokens[:, None])[:, 0], entropy


# The loop


def completes(ids: list[int], texts: Sequence[str], decode: Callable[[list[int]], str]) -> bool:
    """Whether the last token completes one of `texts`, which may span tokens or end inside one."""
    longest = max(len(text.encode()) for text in texts)  # in bytes, so it spans no more tokens
    tail = ids[-(longest + 2) :]  # with 2 to spare: the first tokens can decode differently alone
    before, after = decode(tail[:-1]), decode(tail)
    return any(after.count(text) > before.count(text) for text in texts)


@dataclass(eq=False)
class Row:
    """A response while it is being written."""

    index: int  # among the P x G
    prompt: list[int]
    own: Segment
    rank: int  # of its prompt, depth first through the tree
    trained: list[bool] = field(default_factory=list)  # per token: sampled, and not inserted
    outputs: list[list[float]] = field(default_factory=list)  # per sampled token, as in `Output`
    turn: int = 0  # where the tokens that it has sampled since its last pause begin
    stopped: bool = False
    finished: bool = False

    @property
    def path(self) -> list[Segment]:
        return [*self.own.ancestors, self.own]


class Engine:
    """Writes `group_size` responses to each prompt, a `step` at a time, while weights stay fixed.

    A row waits until there is room, runs, and pauses when it stops or reaches the limit. Then the
    caller can `finish` it, or `resume` it after more tokens. Use it under `model.autocast()`.
    """

    HEADROOM = 64  # tokens that all rows must be able to add before another is let in

    def __init__(
        self,
        model: Transformer,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        group_size: int = 1,
        decode: Callable[[list[int]], str] | None = None,  # needed for `sampling.stop`
        max_tokens: int | None = None,  # in one pass
        places: int | None = None,  # for rows that run or are paused
        uniform: Tensor | None = None,  # [P x G, max_new_tokens], if they are already drawn
    ) -> None:
        assert model.lm_head is not None and (decode or not sampling.stop)
        self.model, self.sampling, self.decode = model, sampling, decode
        self.head = float32_head(model.lm_head, model.compute_dtype, model.fused_logprobs)

        # One placeholder target per prompt makes `sources` the prompts' last tokens.
        tree = pack([Sample(prompt, [0]) for prompt in prompts])
        segments: list[Segment] = []
        for tokens, parent in zip(tree.tokens.split(tree.sizes), tree.parents, strict=True):
            segments.append(Segment(None if parent is None else segments[parent], tokens.tolist()))
        ending_at = dict(zip(accumulate(tree.sizes), segments, strict=True))
        self.rows: list[Row] = []  # prompt by prompt
        for prompt, last in zip(prompts, tree.sources.tolist(), strict=True):
            for _ in range(group_size):
                self.rows.append(
                    Row(len(self.rows), prompt, Segment(ending_at[last + 1], []), last)
                )
        for segment, users in Counter(s for row in self.rows for s in row.path).items():
            segment.users = users

        self.places = min(places or len(self.rows), len(self.rows))
        self.max_tokens = max(max_tokens or len(tree.tokens), self.places)
        self.pool: KVPool = model.new_pool(model, self._most_tokens(segments), self.places)
        self.waiting = deque(sorted(self.rows, key=lambda row: row.rank))
        self.running: list[Row] = []
        self.paused: set[Row] = set()
        self._seen: dict[Row, Tensor] = {}  # the tokens to penalise, of the last round's rows
        # Drawn up front, so that a response does not depend on when the others run.
        shape = len(self.rows), sampling.max_new_tokens
        self.uniform = torch.rand(shape, dtype=torch.float64) if uniform is None else uniform

    def _most_tokens(self, segments: list[Segment]) -> int:
        longest = sorted(len(row.prompt) for row in self.rows)[-self.places :]
        prompts = min(sum(longest), sum(len(segment.tokens) for segment in segments))
        return prompts + self.places * (self.sampling.max_new_tokens - 1)  # the last is not fed

    @property
    def ready(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self.running or (self.waiting and len(self.paused) < self.places))

    @torch.no_grad()
    def step(self) -> list[Row]:
        """Sample a round of tokens for the rows that have room. Returns those that pause."""
        self._make_room()
        rows = sorted(self.running, key=lambda row: (row.rank, row.index))
        drawn = self._sample(rows, self._catch_up(rows))
        ended = [row for row, news in zip(rows, drawn, strict=True) if self._append(row, news)]
        self.paused.update(ended)
        self.running = [row for row in self.running if row not in self.paused]
        return ended

    def resume(self, row: Row, tokens: list[int]) -> None:
        """Go on with a paused row after these tokens, which it reads but is not trained on."""
        row.own.tokens += tokens
        row.trained += [False] * len(tokens)
        row.turn, row.stopped = len(row.trained), False
        assert row.turn < self.sampling.max_new_tokens, "there is no room to sample a token"
        self._seen.pop(row, None)
        self.paused.remove(row)
        self.running.append(row)

    def finish(self, row: Row) -> None:
        """Free a paused row's place, and the keys and values that no other row needs."""
        self.paused.discard(row)
        row.finished = True
        for segment in row.path:
            segment.users -= 1
            if not segment.users:
                self.pool.release(segment)

    def take_up(self, begun: Sequence[Response]) -> None:
        """Before any `step`: the first rows go on from these, and keep their tokens' outputs."""
        for row, old in zip(self.rows, begun, strict=False):
            assert row.prompt == old.prompt, "`begun` must answer the first prompts, in order"
            row.own.tokens, row.stopped = list(old.response), old.stopped
            row.trained = list(old.trained or [True] * old.length)
            row.outputs = torch.stack(old.output, dim=1).tolist()
            if old.finished or self._left(row) <= 0:
                self.finish(row)
        oldest_first = sorted(self.waiting, key=lambda row: min(row.index, len(begun)))
        self.waiting = deque(row for row in oldest_first if not row.finished)

    def responses(self) -> list[Response]:
        """All rows, as far as they have come."""
        numbers = torch.tensor([output for row in self.rows for output in row.outputs])
        outputs = numbers.view(-1, len(Output._fields)).T.to(self.model.device)
        parts = outputs.split([len(row.outputs) for row in self.rows], dim=1)
        responses = []
        for row, part in zip(self.rows, parts, strict=True):
            sample = row.prompt, row.own.tokens, None if all(row.trained) else row.trained
            ends: dict[str, Any] = {"stopped": row.stopped, "finished": row.finished}
            responses.append(Response(*sample, output=Output(*part), **ends))
        return responses

    def _make_room(self) -> None:
        """If the pool is full, the newest rows wait again, to be read anew. Else more come in."""
        running, waiting = self.running, self.waiting
        while len(running) > 1 and self._too_many(running, 1):
            waiting.appendleft(running.pop())
            for segment in set(waiting[0].path) - set(_paths([*running, *self.paused])):
                self.pool.release(segment)
        comers = list(islice(waiting, self.places - len(running) - len(self.paused)))
        counts = range(1, len(comers) + 1)
        fit = bisect(
            counts, False, key=lambda n: self._too_many(running + comers[:n], self.HEADROOM)
        )
        running += [waiting.popleft() for _ in range(fit if running else max(fit, 1))]

    def _too_many(self, rows: list[Row], ahead: int) -> bool:
        """Whether the pool would overflow if these rows began rounds for that many more tokens."""
        sizes = {segment: len(segment.tokens) for segment in _paths(rows)}
        for row in rows:
            sizes[row.own] += min(ahead, self._left(row)) - 1 + self.pool.ROUND - 1
        lacking = sum(max(0, size - len(segment.slots)) for segment, size in sizes.items())
        return self.pool.used + lacking > self.pool.capacity

    def _left(self, row: Row) -> int:
        return self.sampling.max_new_tokens - len(row.own.tokens)

    def _catch_up(self, rows: list[Row]) -> Tensor:
        """Read what the cache lacks: new prompts, and each row's newest tokens. [B, hidden_size]"""
        behind = _paths(rows)
        while behind := [segment for segment in behind if segment.cached < len(segment.tokens)]:
            fed, tokens = list[tuple[Segment, int]](), list[int]()
            for segment in behind:
                if new := segment.tokens[segment.cached :][: self.max_tokens - len(tokens)]:
                    fed.append((segment, len(new)))
                    tokens += new
            lasts = [end - 1 for end in accumulate(count for _, count in fed)]
            (reads,) = self.pool.plan(fed)
            hidden = self.pool.forward(torch.tensor(tokens, device=self.model.device), reads)
            for (segment, _), state in zip(fed, hidden[lasts], strict=True):
                segment.state = state
        states: list[Any] = [row.path[-1 if row.own.tokens else -2].state for row in rows]
        return torch.stack(states)

    def _sample(self, rows: list[Row], hidden: Tensor) -> list[list[list[float]]]:
        """A round of (token, *output) for each row. Within it, the host waits for nothing."""
        s, device = self.sampling, self.model.device
        count = min(self.pool.ROUND, max(map(self._left, rows)))
        passes = self.pool.plan([(row.own, 1) for row in rows], count - 1) if count > 1 else []
        nth = torch.tensor([len(row.outputs) for row in rows]) + torch.arange(count)[:, None]
        nth = nth.clamp(max=s.max_new_tokens - 1)  # what a row draws past its end is dropped
        uniform = self.uniform[[row.index for row in rows], nth].to(device)  # [count, B]
        old_enough = nth >= s.min_new_tokens
        may_stop = [True] * count if old_enough.all() else old_enough.to(device)
        seen = None
        if s.repetition_penalty != 1:
            seen = hidden.new_zeros(len(rows), self.model.config.vocab_size, dtype=torch.bool)
            for marks, row in zip(seen, rows, strict=True):
                if row in self._seen:
                    marks.copy_(self._seen[row])
                else:
                    marks[row.prompt + row.own.tokens] = True
            self._seen = dict(zip(rows, seen, strict=True))

        drawn, sample = [], self.model.fused_next_tokens or next_tokens
        for t in range(count):
            tokens, logp, entropy = sample(self.head(hidden), uniform[t], seen, may_stop[t], s)
            drawn.append(torch.stack([tokens, logp, entropy, self.model.values(hidden)], dim=1))
            if seen is not None:
                seen.scatter_(1, tokens[:, None], True)
            if t + 1 < count:
                hidden = self.pool.forward(tokens, passes[t])
        return torch.stack(drawn, dim=1).tolist()  # float32 holds any id below 2**24 exactly

    def _append(self, row: Row, news: list[list[float]]) -> bool:
        """Give a row its round's tokens, as far as one that stops it. Does it pause?"""
        s, own = self.sampling, row.own
        for token, *output in news:
            own.tokens.append(int(token))
            row.trained.append(True)
            row.outputs.append(output)
            row.stopped = own.tokens[-1] in s.stop_ids
            if s.stop and self.decode and len(row.outputs) > s.min_new_tokens:
                row.stopped |= completes(own.tokens[row.turn :], s.stop, self.decode)
            if row.stopped or not self._left(row):
                break
        own.cached = len(own.tokens) - 1  # what was fed after a stop is forgotten
        return row.stopped or not self._left(row)


def _retired() -> Any:
    return importlib.import_module("infra.retired.lockstep")


def _paths(rows: Iterable[Row]) -> list[Segment]:
    """The segments that these rows see, each once and after its ancestors."""
    return list(dict.fromkeys(segment for row in rows for segment in row.path))


@torch.no_grad()
def generate(
    model: Transformer,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    group_size: int = 1,
    decode: Callable[[list[int]], str] | None = None,  # needed for `sampling.stop`
    max_tokens: int | None = None,  # in one pass
    places: int | None = None,  # responses that are written at once
    enough: int | None = None,  # stop once this many groups are finished, and return all
    begun: Sequence[Response] = (),  # what such a call returned for the first prompts
) -> list[Response]:
    """Sample `group_size` responses to each prompt: P x G of them, prompt by prompt.

    Their log-probabilities and entropies are those of softmax(logits / temperature), as in
    training: penalties and filters change what is drawn, not how it is scored.
    """
    if "new_cache" in vars(model):  # an older program has plugged in a cache of its own
        assert enough is None and not begun, "that cache cannot stop early"
        return _retired().generate_in_lockstep(model, prompts, sampling, group_size, decode)
    with model.autocast():  # around the whole loop, so that weights are cast only once
        engine = Engine(model, prompts, sampling, group_size, decode, max_tokens, places)
        engine.take_up(begun)
        groups = [engine.rows[i : i + group_size] for i in range(0, len(engine.rows), group_size)]
        while engine.ready:
            if enough is not None and sum(all(r.finished for r in g) for g in groups) >= enough:
                break
            for row in engine.step():
                engine.finish(row)
    return engine.responses()
