"""Plug the fast paths into a model, each only after it has matched the baseline on this machine.

The checks run on a probe: a small model with the real one's attention heads, which are what the
kernels are compiled for.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from data import Batch, Sample, pack
from generate import KVCache
from infra.accel.compiled import compile_blocks
from infra.accel.graph_decode import StaticCache, cuda_graph
from infra.errors import UsageError, notify_once
from kernels.chips import before_ampere
from kernels.cpu_linear import use_onednn
from kernels.decode import torch_decode
from kernels.select import Choice, KernelUnavailable, compare, select_decode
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
            model.new_cache = functools.partial(self._new_cache, heads, model.tree_attention)

    def _new_cache(
        self, heads: _Heads, attention: Any, prompts: Batch, group_size: int, window: int | None
    ) -> KVCache:
        """The decode kernel is built for a group size, so each is checked when it first comes."""
        if new_cache := self._once(self._for_decoding, heads, group_size):
            return new_cache(prompts, group_size, window, tree_attention=attention)
        return KVCache(prompts, group_size, window)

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
            fix = "leave out --compile"
            plugs += self._first_right("torch.compile", [compile_blocks], _train, heads, fix)
        return plugs

    def _for_decoding(self, heads: _Heads, group_size: int) -> Callable[..., StaticCache] | None:
        kernel = select_decode(
            self.kernels, self.device, self.dtype, heads, notify_once, group_size
        )
        eager = functools.partial(StaticCache, attention=kernel)
        graphed = functools.partial(eager, capture=cuda_graph)
        plug, results = (
            functools.partial(_plug_cache, graphed),
            functools.partial(_decode, group_size),
        )
        if self._gpu_paths and self._first_right("the CUDA graph", [plug], results, heads):
            return graphed
        return None if kernel is torch_decode else eager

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
            probe = Transformer(Config(256, 64, 128, 1, *heads, window=200), scalar_head=True)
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


def _plug_cache(new_cache: Callable[..., StaticCache], model: Transformer) -> None:
    model.new_cache = new_cache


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
def _decode(group_size: int, model: Transformer) -> dict[str, Tensor]:
    """Feed fixed tokens for long enough that the cache grows, and retire a group on the way."""
    batch = pack([Sample(_ids(n), [0]) for n in (3, 170)], model.device, share=False)
    cache, states = model.new_cache(batch, group_size, model.config.window), []
    tokens = torch.arange(2 * group_size, device=model.device)
    with model.autocast():
        model.hidden_states(batch.tokens, batch.positions, cache.prefill)
        for t in range(StaticCache.GROWTH + 3):
            if t == 5:
                tokens = tokens[cache.keep(tokens >= group_size)]
            states.append(cache.step(model, (tokens + t) % 256).clone())
    return {"hidden state": torch.cat(states)}
