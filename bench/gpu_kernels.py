"""For `bench.gpu`: the fused head against its peers, and each fast path against its baseline."""

import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Sample, pack
from generate import Sampling, Segment, generate
from infra.accel.compute import Compute
from infra.accel.flex import flex_tree_attention
from infra.accel.graph_decode import GraphPool
from infra.accel.quantize import quantize
from kernels.adamw import BLOCK, Moments, Step, torch_adamw
from kernels.int8 import torch_int8
from kernels.logprobs import FusedLogprobs, torch_logprobs
from kernels.pool_attention import plan_reads, torch_pool_attention
from model import Config, Transformer, tree_attention

_PEERS = {"Liger": "liger_kernel", "Cut Cross-Entropy": "cut_cross_entropy"}
_MAY_NOT_FIT = ("plain logits", "Triton with ")  # no run depends on these
_Cases = Iterator[tuple[str, str, Callable[[], object]]]  # work, implementation, one run
_QWEN_1_5B = Config(151_936, 1536, 8960, 28, 12, 2, 128, tied=True, qkv_bias=True)
_LLAMA_8B = Config(128_256, 4096, 14_336, 32, 32, 8, 128)


@dataclass(frozen=True)
class _Sizes:
    small: Config = _QWEN_1_5B  # for whole models
    large: Config = _LLAMA_8B  # for single kernels
    tokens: int = 2048  # in a pass
    prompts: int = 8
    group_size: int = 8
    prompt_len: int = 1024
    response_len: int = 128
    repeats: int = 5
    compute: Compute = Compute()

    @property
    def on_gpu(self) -> bool:
        return self.compute.torch_device.type == "cuda"

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.compute.torch_device, dtype=self.compute.torch_dtype)


_TINY = Config(64, 32, 32, 1, 2, 1, 16)
_TOY = _Sizes(_TINY, _TINY, 8, 2, 2, 5, 3, 1)


def head(toy: bool) -> bool:
    s = _TOY if toy else _Sizes()
    shapes = [(s.small, s.tokens), (s.large, s.tokens), (s.large, 4 * s.tokens)]
    return _print_table([_head(s, *shape) for shape in shapes[: 1 if toy else None]], s)


def fast_paths(toy: bool) -> bool:
    s = _TOY if toy else _Sizes()
    works = _generation, _decode_attention, _attention, _adamw, _int8, _update
    return _print_table([work(s) for work in works], s)


def _plain(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    logp = ((hidden @ weight.T).float() / temperature).log_softmax(dim=-1)
    return logp.gather(1, targets[:, None])[:, 0], -(logp.exp() * logp).sum(dim=-1).detach()


def _head(s: _Sizes, c: Config, tokens: int) -> _Cases:
    """The loss is the mean log-probability, which the peers offer too; they give no entropy."""
    work = f"Forward and backward, {tokens:,} x {c.hidden_size:,} x {c.vocab_size:,}"
    hidden, weight = s.normal(tokens, c.hidden_size), s.normal(c.vocab_size, c.hidden_size) * 0.02
    targets = torch.randint(c.vocab_size, (tokens,), device=hidden.device)
    inputs = hidden.requires_grad_(), weight.requires_grad_()

    def run(fused: FusedLogprobs) -> object:
        return torch.autograd.grad(fused(hidden, weight, targets, 1.0)[0].mean(), inputs)

    def liger() -> object:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        loss = LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets)
        return torch.autograd.grad(loss, inputs)

    def cut() -> object:  # by default it skips small gradients, which is another computation
        from cut_cross_entropy import linear_cross_entropy

        loss = linear_cross_entropy(hidden, weight, targets, filter_eps=None)
        return torch.autograd.grad(loss, inputs)

    yield work, "plain logits", functools.partial(run, _plain)
    yield work, "torch twin", functools.partial(run, torch_logprobs)
    if s.on_gpu:
        from kernels.logprobs_triton import TILES, triton_logprobs

        yield work, "Triton", functools.partial(run, triton_logprobs)
        for tile in TILES:
            kernel = functools.partial(triton_logprobs, tile=tile)
            yield work, f"Triton with {tile}", functools.partial(run, kernel)
        yield work, "torch.compile", functools.partial(run, torch.compile(_plain, dynamic=False))
        yield work, "Liger", liger
        yield work, "Cut Cross-Entropy", cut


def _model(s: _Sizes, compute: Compute) -> Transformer:
    """As a script has it: float32 weights, and the paths that have passed their checks."""
    torch.manual_seed(0)
    with compute.torch_device:
        model = Transformer(s.small)
    torch.nn.init.normal_(model.embed_tokens.weight, std=0.02)
    return compute.apply(model)


def _groups(s: _Sizes, prompts: int, response_len: int) -> list[Sample]:
    def ids(length: int) -> list[int]:
        return torch.randint(s.small.vocab_size, (length,)).tolist()

    texts = [ids(s.prompt_len) for _ in range(prompts)]
    return [Sample(prompt, ids(response_len)) for prompt in texts for _ in range(s.group_size)]


def _generation(s: _Sizes) -> _Cases:
    """About one token in 64 ends a response."""
    work = f"Generate {s.prompts} x {s.group_size} responses of up to {s.response_len}, 1.5B"
    prompts = [sample.prompt for sample in _groups(s, s.prompts, 1)[:: s.group_size]]
    sampling = Sampling(s.response_len, stop_ids=tuple(range(0, s.small.vocab_size, 64)))

    def run(model: Transformer) -> object:
        torch.manual_seed(0)
        return generate(model, prompts, sampling, s.group_size, max_tokens=s.tokens)

    plain = _model(s, replace(s.compute, kernels="torch"))
    yield work, "`--kernels torch`", functools.partial(run, plain)
    fast = _model(s, s.compute)
    yield work, "all fast paths", functools.partial(run, fast)
    if s.on_gpu:
        pool = fast.new_pool(fast, 1, 1)
        fast.new_pool = functools.partial(GraphPool, attention=pool.attention, tile=pool.tile)
        yield work, "all but the CUDA graph", functools.partial(run, fast)


def _decode_attention(s: _Sizes) -> _Cases:
    c, rows, layers = s.large, s.prompts * s.group_size, range(s.large.num_layers)
    q = s.normal(rows, c.num_heads, c.head_dim)
    pool = s.normal(s.prompts * s.prompt_len + rows * s.response_len, 2, c.num_kv_heads, c.head_dim)
    slots, fed = iter(range(len(pool))), list[tuple[Segment, int]]()

    def segment(parent: Segment | None, size: int, cached: int) -> Segment:
        return Segment(parent, [0] * size, cached, np.fromiter(slots, int, size))

    for _ in range(s.prompts):
        prompt = segment(None, s.prompt_len, s.prompt_len)
        fed += [
            (segment(prompt, s.response_len, s.response_len - 1), 1) for _ in range(s.group_size)
        ]

    def case(attend: Callable[..., Tensor], tile: int | None) -> Callable[[], object]:
        (reads,) = plan_reads(fed, 1, q.device, tile)
        return lambda: [attend(q, pool, reads, None) for _ in layers]

    work = f"Decode attention of {c.num_layers} layers, {rows} rows, 8B"
    yield work, "torch twin", case(torch_pool_attention, None)
    if s.on_gpu:
        from kernels.pool_attention_triton import most_queries, triton_pool_attention

        tile = most_queries(c.num_heads // c.num_kv_heads, q.dtype, q.device)
        yield work, "Triton", case(triton_pool_attention, tile)


def _attention(s: _Sizes) -> _Cases:
    c, batch = s.large, pack(_groups(s, 1, s.prompt_len), s.compute.torch_device)
    heads, tokens = (c.num_heads, c.num_kv_heads, c.num_kv_heads), len(batch.tokens)
    qkv = [s.normal(tokens, count, c.head_dim).requires_grad_() for count in heads]

    def run(attend: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(attend(0, *qkv).sum(), qkv)

    work = f"A layer's attention, forward and backward, {tokens:,} tokens, 8B"
    yield work, "baseline", functools.partial(run, tree_attention(batch, None))
    if s.on_gpu:  # on a CPU, FlexAttention has no backward
        yield work, "FlexAttention", functools.partial(run, flex_tree_attention(batch, None))


def _adamw(s: _Sizes) -> _Cases:
    weight, grad = s.normal(2, s.large.intermediate_size, s.large.hidden_size).bfloat16()
    levels = [torch.zeros_like(weight, dtype=torch.uint8) for _ in range(2)]
    scales = [torch.zeros_like(weight[:, ::BLOCK], dtype=torch.float32) for _ in range(2)]
    step = Step(1.0, 0.1, 0.001, 1.0, 1e-6, 1.0, 1e-8, 0, weight.size(1))
    inputs = weight, grad, Moments(*levels, *scales), step
    work = "AdamW with 8-bit moments, one MLP matrix, 8B"
    yield work, "torch twin", functools.partial(torch_adamw, *inputs)
    if s.on_gpu:
        from kernels.adamw_triton import triton_adamw

        yield work, "Triton", functools.partial(triton_adamw, *inputs)


def _int8(s: _Sizes) -> _Cases:
    c, work = s.large, f"16 rows times {s.large.num_layers} MLP matrices, 8B"
    x, weights = (
        s.normal(16, c.hidden_size),
        s.normal(c.num_layers, c.intermediate_size, c.hidden_size),
    )
    rounded = [quantize(weight, x.dtype) for weight in weights]
    yield work, "not quantised", lambda: [F.linear(x, weight) for weight in weights]
    yield work, "int8, torch twin", lambda: [torch_int8(x, *pair) for pair in rounded]
    if s.on_gpu:
        from kernels.int8_triton import triton_int8

        yield work, "int8, Triton", lambda: [triton_int8(x, *pair) for pair in rounded]


def _update(s: _Sizes) -> _Cases:
    batch = pack(_groups(s, 1, s.response_len), s.compute.torch_device)
    work = f"Forward and backward, {len(batch.tokens):,} tokens, 1.5B"

    def run(model: Transformer) -> None:
        model(batch).logp.mean().backward()

    computes = {
        "`--kernels torch`": replace(s.compute, kernels="torch"),
        "all fast paths": s.compute,
    }
    if s.on_gpu:
        computes["all, and `--compile`"] = replace(s.compute, compile=True)
    for name, compute in computes.items():
        yield work, name, functools.partial(run, _model(s, compute))


def _measure(run: Callable[[], object], s: _Sizes) -> str:
    """The table's cells for time, and for memory beyond what was already held."""
    times: list[float] = []
    run()  # compiles
    if s.on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() if s.on_gpu else 0
    while len(times) < s.repeats and (len(times) < 2 or sum(times) < 3000):
        start = time.perf_counter()
        run()
        if s.on_gpu:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    peak = f"{(torch.cuda.max_memory_allocated() - held) / 2**20:,.0f}" if s.on_gpu else ""
    return f"{statistics.median(times):,.2f} | {min(times):,.2f} to {max(times):,.2f} | {peak}"


def _print_table(works: list[_Cases], s: _Sizes) -> bool:
    """Whether every row that a run depends on has run."""
    print("| Work | Implementation | ms | Range | Peak, MiB |\n|---|---|---|---|---|")
    torch.manual_seed(0)
    passed = True
    for work, name, run in (case for cases in works for case in cases):
        if name in _PEERS and not importlib.util.find_spec(_PEERS[name]):
            cells = "not installed | |"
        else:
            try:
                cells = _measure(run, s)
            except Exception as error:  # one row's failure should not cost the others
                print(f"{name}: {error}", file=sys.stderr)
                cells = f"failed: {type(error).__name__} | |"
                too_big = type(error).__name__ in ("OutOfResources", "OutOfMemoryError")
                passed &= name in _PEERS or (too_big and name.startswith(_MAY_NOT_FIT))
        print(f"| {work} | {name} | {cells} |")
    return passed
