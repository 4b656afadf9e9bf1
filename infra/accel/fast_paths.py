"""Plug the fast paths into a model, each only after it has matched the baseline on this machine.

The checks run on a probe: a small model with the real one's attention heads, which are what the
kernels are compiled for.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import generate
from data import Sample, pack
from generate import KVPool, Sampling, Segment
from infra.accel.compiled import compile_blocks
from infra.accel.graph_decode import GraphPool, cuda_graph
from infra.errors import UsageError, notify_once
from kernels.chips import before_ampere
from kernels.cpu_linear import use_onednn
from kernels.select import (
    Choice,
    KernelUnavailable,
    NextTokens,
    compare,
    select_next_tokens,
    select_pool_attention,
)
from model import Config, Transformer

_Heads = tuple[int, int, int]  # H, K, D
_Plug = Callable[[Transformer], None]
_Results = Callable[[Transformer], dict[str, Tensor]]
_FLEX_TILES = None, 32, 16  # torch's own choice, and then ever smaller ones


@dataclass(frozen=True)
class FastPaths:
    kernels: Choice
    compile: bool
    device: torch.device
    dtype: torch.dtype
    _checked: dict[Hashable, Any] = field(default_factory=dict)

    def apply(self, model: Transformer) -> None:
        heads = model.config.num_heads, model.config.num_kv_heads, model.config.head_dim
        if self.device.type == "cuda":  # cuDNN makes and keeps a plan per shape; ours never repeat
            torch.backends.cuda.enable_cudnn_sdp(False)
        for plug in self._once(self._for_training, heads):
            plug(model)
        if model.lm_head is not None and (self._gpu_paths or self.kernels == "triton"):
            model.new_pool = functools.partial(self._new_pool)
            model.fused_next_tokens = functools.partial(self._next_tokens)

    def _new_pool(self, model: Transformer, tokens: int, rows: int) -> KVPool:
        """Checked when a model first generates, which most never do. --tp leaves it fewer heads."""
        heads = model.config.num_heads, model.config.num_kv_heads, model.config.head_dim
        return self._once(self._for_decoding, heads)(model, tokens, rows)

    def _next_tokens(
        self, logits: Tensor, uniform: Tensor, seen: Any, may_stop: bool | Tensor, s: Sampling
    ) -> tuple[Tensor, Tensor, Tensor]:
        key = replace(s, stop=(), stop_ids=tuple(s.stop_ids))
        return self._once(self._for_sampling, key, logits.size(1))(
            logits, uniform, seen, may_stop, s
        )

    def _for_sampling(self, s: Sampling, vocab_size: int) -> NextTokens:
        """Checked against the `next_tokens` of today's generate.py, so that an edit there holds."""
        twin = generate.next_tokens
        return select_next_tokens(self.kernels, self.device, twin, s, vocab_size, notify_once)

    def _once(self, find: Callable[..., Any], *shapes: Hashable) -> Any:
        key = find.__name__, *shapes
        if key not in self._checked:
            try:
                self._checked[key] = find(*shapes)
            except KernelUnavailable as error:
                raise UsageError(f"--kernels {self.kernels}: {error}") from error
        return self._checked[key]

    @property
    def _gpu_paths(self) -> bool:
        return self.device.type == "cuda" and self.kernels != "torch"

    def _for_training(self, heads: _Heads) -> list[_Plug]:
        plugs: list[_Plug] = [use_onednn] if self.device.type == "cpu" and not self.compile else []
        if self._gpu_paths and not before_ampere(self.device):  # FlexAttention is built by Triton
            flexes = [functools.partial(_plug_flex, tile) for tile in _FLEX_TILES]
            plugs += self._first_right("FlexAttention", flexes, _train, heads)
        if self.compile:
            fix = "give --no-compile"
            plugs += self._first_right("torch.compile", [compile_blocks], _train, heads, fix)
        return plugs

    def _for_decoding(self, heads: _Heads) -> Callable[..., KVPool]:
        kernel = select_pool_attention(self.kernels, self.device, self.dtype, heads, notify_once)
        if kernel is None:
            return GraphPool
        eager = functools.partial(GraphPool, attention=kernel[0], tile=kernel[1])
        graphed = functools.partial(eager, capture=cuda_graph)
        pools: dict[_Plug, Callable[..., KVPool]] = {
            functools.partial(_plug_pool, graphed): graphed
        }
        if self.compile and compile_blocks in self._once(self._for_training, heads):
            fused = functools.partial(graphed, fused=True)
            pools = {functools.partial(_plug_pool, fused, fused=True): fused, **pools}
        right = self._gpu_paths and self._first_right("the CUDA graph", [*pools], _decode, heads)
        return pools[right[0]] if right else eager

    def _first_right(
        self,
        name: str,
        plugs: Sequence[_Plug],
        results: _Results,
        heads: _Heads,
        fix: str = "use --kernels torch",
    ) -> list[_Plug]:
        """The first of `plugs` that gives the baseline's results; or none, with a note."""
        with torch.random.fork_rng(devices=[]):  # the run's own random numbers are left alone
            torch.default_generator.manual_seed(0)
            probe = Transformer(Config(256, 64, 128, 2, *heads, window=200), scalar_head=True)
        probe.to(self.device).compute_dtype = self.dtype

        def run(change: _Plug) -> dict[str, Tensor]:
            model = copy.deepcopy(probe)
            change(model)
            return results(model)

        causes = []
        for plug in plugs:
            try:
                compare(name, run, plug, lambda model: None, self.dtype, fix)
                return [plug]
            except KernelUnavailable as error:
                causes.append(str(error))
        notify_once(f"falling back to the slower baseline: {causes[0]}")
        return []


def _plug_flex(tile: int | None, model: Transformer) -> None:
    from infra.accel.flex import (
        flex_tree_attention,  # imports torch's compiler, which takes seconds
    )

    smaller = functools.partial(flex_tree_attention, tile=tile)
    model.tree_attention = smaller if tile else flex_tree_attention


def _plug_pool(new_pool: Callable[..., KVPool], model: Transformer, fused: bool = False) -> None:
    model.new_pool = new_pool
    if fused:
        compile_blocks(model)


def _ids(length: int) -> list[int]:
    return [(length + i * i + i // 7) % 256 for i in range(length)]


@torch.enable_grad()
def _train(model: Transformer) -> dict[str, Tensor]:
    """A group and a lone sample, with empty, partial and full blocks and a window that bites."""
    lengths = (140, 150), (140, 9), (3, 20)
    batch = pack([Sample(_ids(prompt), _ids(n)) for prompt, n in lengths], model.device)
    logp = model(batch).logp
    names, weights = zip(*model.layers.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logp.sum(), weights)
    return {"logp": logp} | {f"gradient of {n}": g for n, g in zip(names, gradients, strict=True)}


@torch.no_grad()
def _decode(model: Transformer) -> dict[str, Tensor]:
    """Feed fixed tokens to a group whose size changes, so that graphs of two sizes take turns."""
    pool, prompt, states = model.new_pool(model, 400, 8), Segment(None, _ids(195)), []
    group = [Segment(prompt, []) for _ in range(8)]
    with model.autocast():
        pool.forward(torch.tensor(prompt.tokens, device=model.device), *pool.plan([(prompt, 195)]))
        for count in (8, 1, 5, 2):
            tokens = torch.arange(count, device=model.device)
            for t, reads in enumerate(pool.plan([(own, 1) for own in group[:count]], 3)):
                states.append(pool.forward(tokens + t, reads).clone())
    return {"hidden state": torch.cat(states)}
