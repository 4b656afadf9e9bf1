"""Llama, Mistral and Qwen from scratch: the network, two heads, and generation with a KV cache.

Shapes: T tokens in a packed batch, n targets, P prompts, G responses per prompt, B responses,
H query heads, K key/value heads, D head size, V vocabulary.
Modules carry Hugging Face's names, so that checkpoints load as they are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Le
from torch import Tensor, nn

from data import Batch, Sample, micro_batches, pack
from kernels.decode import Layout, torch_decode
from kernels.draw import draw
from kernels.kv_store import KVStore
from kernels.logits import float32_head
from kernels.logprobs import FusedLogprobs, torch_logprobs
from kernels.rope import Rope, stretch
from kernels.sdpa import grouped_attention, score_mask
from kernels.transcript import Transcript


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int = 2048
    norm_eps: float = 1e-6
    rope: Rope = Rope()  # the base `theta`, and how a long-context model stretches it
    window: int | None = None  # a token sees this many positions, its own included
    attention_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False  # the output head is the embedding
    qkv_bias: bool = False  # Qwen2: biases on queries, keys and values only
    qk_norm: bool = False  # Qwen3: each head's query and key is normalised


# Positions and attention


def rope_frequencies(rope: Rope, dim: int, device: torch.device) -> Tensor:
    """Radians per position for each pair of dimensions: [D/2] (Su et al. 2021)."""
    pair = torch.arange(dim // 2, device=device, dtype=torch.float32)
    return stretch(1 / rope.theta ** (2 * pair / dim), rope)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (a, b) = (i, i + D/2) of x [T, heads, D] to (a cos - b sin, b cos + a sin)."""
    swapped = x.roll(x.size(-1) // 2, dims=-1)  # (b, a); the first half of `sin` comes negated
    return torch.addcmul(x * cos, swapped, sin).to(x.dtype)


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Whether a query at one position may see a key at another. The two broadcast."""
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


# (layer, q [T, H, D], k [T, K, D], v [T, K, D]) -> [T, H, D]. This function is all that differs
# between training and decoding.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def tree_attention(batch: Batch, window: int | None) -> Attend:
    """Attention over a packed batch: each segment sees its parent, then itself causally."""

    def with_parents(x: Tensor, dim: int) -> list[Tensor]:
        parts = x.split(batch.sizes, dim)
        return [
            own if parent is None else torch.cat([parts[parent], own], dim)
            for own, parent in zip(parts, batch.parents, strict=True)
        ]

    def mask_for(size: int, keys: Tensor, dtype: torch.dtype) -> Tensor | None:
        """None for plain causal attention, which has the fastest kernels."""
        causal = len(keys) == size and (not window or size <= window)
        return None if causal else score_mask(visible(keys[-size:, None], keys, window), dtype)

    @functools.cache  # for all layers
    def masks(dtype: torch.dtype) -> list[Tensor | None]:
        segments = zip(batch.sizes, with_parents(batch.positions, 0), strict=True)
        return [mask_for(size, keys, dtype) for size, keys in segments]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # [heads, T, D]
        segments = q.split(batch.sizes, 1), with_parents(k, 1), with_parents(v, 1), masks(q.dtype)
        return torch.cat(list(map(grouped_attention, *segments)), dim=1).transpose(0, 1)

    return attend


# The network


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:  # Zhang and Sennrich 2019
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps)


class Attention(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.head_dim, bias = c.head_dim, c.attention_bias or c.qkv_bias
        self.q_proj = nn.Linear(c.hidden_size, c.num_heads * c.head_dim, bias)
        self.k_proj = nn.Linear(c.hidden_size, c.num_kv_heads * c.head_dim, bias)
        self.v_proj = nn.Linear(c.hidden_size, c.num_kv_heads * c.head_dim, bias)
        self.o_proj = nn.Linear(c.num_heads * c.head_dim, c.hidden_size, c.attention_bias)
        self.q_norm = RMSNorm(c.head_dim, c.norm_eps) if c.qk_norm else None
        self.k_norm = RMSNorm(c.head_dim, c.norm_eps) if c.qk_norm else None

    def qkv(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q).to(q.dtype), self.k_norm(k).to(k.dtype)
        return rotate(q, cos, sin), rotate(k, cos, sin), v


class MLP(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(c.hidden_size, c.intermediate_size, c.mlp_bias)
        self.up_proj = nn.Linear(c.hidden_size, c.intermediate_size, c.mlp_bias)
        self.down_proj = nn.Linear(c.intermediate_size, c.hidden_size, c.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:  # SwiGLU (Shazeer 2020)
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, c: Config, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.input_layernorm = RMSNorm(c.hidden_size, c.norm_eps)
        self.self_attn = Attention(c)
        self.post_attention_layernorm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mlp = MLP(c)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """[T, hidden_size] in and out. In two halves, so that each can be compiled."""
        q, k, v = self.before_attention(x, cos, sin)
        return self.after_attention(x, attend(self.layer, q, k, v).flatten(1))

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return self.self_attn.qkv(self.input_layernorm(x), cos, sin)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))


class Output(NamedTuple):
    """One float32 number per target: [n] each, and zeros where the model lacks the head."""

    logp: Tensor
    entropy: Tensor
    value: Tensor

    @staticmethod
    def cat(outputs: Sequence["Output"]) -> "Output":
        return Output(*(torch.cat(parts) for parts in zip(*outputs, strict=True)))


class Transformer(nn.Module):
    """A policy has the language head; a critic or reward model, the scalar head; or both."""

    def __init__(self, config: Config, lm_head: bool = True, scalar_head: bool = False) -> None:
        super().__init__()
        c = self.config = config
        self.embed_tokens = nn.Embedding(c.vocab_size, c.hidden_size)
        self.layers = nn.ModuleList(Block(c, layer) for layer in range(c.num_layers))
        self.norm = RMSNorm(c.hidden_size, c.norm_eps)
        self.lm_head = nn.Linear(c.hidden_size, c.vocab_size, bias=False) if lm_head else None
        if self.lm_head is not None and c.tied:
            self.lm_head.weight = self.embed_tokens.weight
        self.score: nn.Linear | None = None
        if scalar_head:
            self.add_scalar_head()
        self.compute_dtype = torch.float32  # of matrix products; the rest stays float32
        # The baselines. On a GPU, `infra/compute.py` swaps in faster equivalents.
        self.fused_logprobs: FusedLogprobs = torch_logprobs
        self.tree_attention = tree_attention
        self.new_cache: Callable[[Batch, int, int | None], KVCache] = KVCache

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def add_scalar_head(self) -> nn.Linear:
        self.score = nn.Linear(self.config.hidden_size, 1, bias=False, device=self.device)
        nn.init.zeros_(self.score.weight)
        return self.score

    def autocast(self) -> torch.autocast:
        mixed = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, self.compute_dtype if mixed else None, mixed)

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[T] -> [T, hidden_size]"""
        rope = self.config.rope
        frequencies = rope_frequencies(rope, self.config.head_dim, tokens.device)
        angles = positions[:, None, None] * frequencies  # float32: bf16 rounds 257 to 256
        angles = torch.cat([-angles, angles], dim=-1)  # [T, 1, D], with the signs of `rotate`
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        with self.autocast():
            # Rounded like every other matrix, so that a frozen bf16 copy agrees to the bit.
            x = self.embed_tokens(tokens).to(self.compute_dtype).float()
            for layer in self.layers:
                x = layer(x, cos, sin, attend)
            return self.norm(x)

    def values(self, hidden: Tensor) -> Tensor:
        """The scalar head: [n, hidden_size] -> [n]. Not a matrix product, so it stays float32."""
        if self.score is None:
            return hidden.new_zeros(len(hidden))
        return (hidden * self.score.weight).sum(dim=-1)

    def forward(self, batch: Batch, temperature: float = 1.0) -> Output:
        attend = self.tree_attention(batch, self.config.window)
        hidden = self.hidden_states(batch.tokens, batch.positions, attend)
        hidden = hidden.index_select(0, batch.sources)  # the heads run on these states only
        logp = entropy = hidden.new_zeros(len(hidden))
        if self.lm_head is not None:  # fused: the [n, V] logits need not be held
            weight = self.lm_head.weight.to(self.compute_dtype)
            temperature = temperature or 1.0  # 0 means greedy decoding, which is scored at 1
            logp, entropy = self.fused_logprobs(
                hidden.to(weight.dtype), weight, batch.targets, temperature
            )
        return Output(logp, entropy, self.values(hidden))


@torch.no_grad()
def infer(
    model: Transformer,
    samples: Sequence[Sample],
    max_tokens: int,
    temperature: float = 1.0,
    shift: bool = True,
) -> Output:
    """The model's output for all samples, without gradient, a micro-batch at a time."""
    batches = micro_batches(samples, max_tokens, model.device, shift=shift)
    return Output.cat([model(batch, temperature) for batch in batches])


# Generation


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
