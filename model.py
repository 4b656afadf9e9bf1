"""Llama, Mistral and Qwen from scratch: the network and its two heads.

Shapes: T tokens in a packed batch, n targets, H query heads, K key/value heads, D head size.
Modules carry Hugging Face's names, so that checkpoints load as they are.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Batch, Sample, micro_batches
from kernels.logprobs import FusedLogprobs, torch_logprobs
from kernels.norm import rms_norm
from kernels.sdpa import causal_pays, query_runs, run_attention, score_mask


@dataclass(frozen=True)
class Rope:
    """Rotary positions, and how a checkpoint stretches them past its original context."""

    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    theta: float = 10000.0
    factor: float = 1.0  # how much the context was stretched
    original_len: int = 0  # the context before that
    # llama3 and yarn: pairs that turn fewer times than `slow_turns` within the original context
    # are slowed by `factor`, those above `fast_turns` are kept, and those between are blended.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True  # yarn: round the blend's ends outward
    scale: float = 1.0  # yarn: multiplies cos and sin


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


def stretch(frequency: Tensor, rope: Rope) -> Tensor:
    """Slow some or all frequencies [D/2] by `rope.factor`."""
    if rope.kind == "llama3":  # blend by the number of turns
        turns = rope.original_len * frequency / (2 * math.pi)
        slowed = (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.kind == "yarn":  # blend by the pair's index (Peng et al. 2023)
        pairs = len(frequency)
        first, last = (
            pairs * math.log(rope.original_len / (2 * math.pi * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        pair = torch.arange(pairs, device=frequency.device, dtype=torch.float32)
        slowed = (pair - first) / ((last - first) or 1e-3)
    else:
        return frequency / rope.factor
    return torch.lerp(frequency, frequency / rope.factor, slowed.clamp(0, 1))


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
    """Attention over a packed batch: each token sees its ancestors, and its own segment's past."""
    until = batch.seen_until()
    runs = query_runs(batch.sizes, until)  # neighbouring tokens, and the keys that any of them sees
    all_keys = torch.cat([keys for _, keys in runs]).to(batch.tokens.device)
    sizes, key_counts = [size for size, _ in runs], [len(keys) for _, keys in runs]

    def mask_for(size: int, keys: Tensor, dtype: torch.dtype) -> Tensor | None:
        """None for plain causal attention, which has the fastest kernels."""
        one_sequence = bool((until[keys] > keys[-1]).all())
        if one_sequence and len(keys) <= (window or len(keys)) and causal_pays(size, len(keys)):
            return None
        j, ends = keys.to(all_keys.device), until[keys].to(all_keys.device)
        i, at = j[-size:, None], batch.positions
        return score_mask((j <= i) & (i < ends) & visible(at[i], at[j], window), dtype)

    @functools.cache  # for all layers
    def masks(dtype: torch.dtype) -> list[Tensor | None]:
        return [mask_for(size, keys, dtype) for size, keys in runs]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (x.index_select(0, all_keys).split(key_counts) for x in (k, v))
        return torch.cat(list(map(run_attention, q.split(sizes), keys, values, masks(q.dtype))))

    return attend


# The network


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:  # Zhang and Sennrich 2019
        return rms_norm(x.float(), self.weight.float(), self.eps)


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
        """[T, hidden_size] in and out."""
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


class OutputWithLogits(NamedTuple):
    logp: Tensor
    entropy: Tensor
    value: Tensor
    logits: Tensor  # [n, V] in float32, already divided by the temperature


class Transformer(nn.Module):
    """A policy has the language head; a critic or reward model, the scalar head; or both."""

    new_pool: Callable[..., Any]  # its KV cache; generate.py sets it
    new_cache: Callable[..., Any]  # what older programs call in its place
    fused_next_tokens: Callable[..., Any] | None = None  # on a GPU, for `generate.next_tokens`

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
        # The baselines. On a GPU, `infra/accel/compute.py` swaps in faster equivalents.
        self.fused_logprobs: FusedLogprobs = torch_logprobs
        self.tree_attention = tree_attention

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

    def forward(
        self, batch: Batch, temperature: float = 1.0, *, with_logits: bool = False
    ) -> Output | OutputWithLogits:
        attend = self.tree_attention(batch, self.config.window)
        hidden = self.hidden_states(batch.tokens, batch.positions, attend)
        hidden = hidden.index_select(0, batch.sources)  # the heads run on these states only
        value = self.values(hidden)
        if self.lm_head is None:
            assert not with_logits, "a model without a language head has no logits"
            return Output(torch.zeros_like(value), torch.zeros_like(value), value)
        hidden, weight = hidden.to(self.compute_dtype), self.lm_head.weight.to(self.compute_dtype)
        temperature = temperature or 1.0  # 0 means greedy decoding, which is scored at 1
        # Fused, so that the [n, V] logits are held only for a loss that asks for them.
        logp, entropy = self.fused_logprobs(hidden, weight, batch.targets, temperature)
        if not with_logits:
            return Output(logp, entropy, value)
        logits = F.linear(hidden.float(), weight.float()) / temperature
        return OutputWithLogits(logp, entropy, value, logits)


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


def __getattr__(name: str) -> Any:
    """For programs from when generation was in this file."""
    return importlib.import_module("infra.moved").find_name(__name__, name)
