"""Attention over the pool against float64 attention on each query's own copy of its context.

Triton reads TRITON_INTERPRET once, on import. So without a GPU its cases run in a child process.
"""

import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from test_kernels_logprobs import DEVICE, HAS_TRITON, INTERPRETED, TRITON_RUNS_HERE

from generate import Sampling, Segment, generate, next_tokens, sampling_probs
from infra.accel.compute import Compute
from kernels.draw import draw, likeliest
from kernels.pool_attention import plan_reads, torch_pool_attention
from kernels.select import KernelUnavailable, select_next_tokens
from model import Config, Transformer


def random_tree(rng, passes):
    """What a pass feeds, depth first: prompts that are cached or being read, and responses."""
    fed, slots = [], iter(rng.sample(range(1, 3000), 2999))

    def grow(parent, depth):
        leaf = depth == 2 or rng.random() < 0.3
        unread = bool(parent) and parent.cached < len(parent.tokens)
        size = rng.choice([1, 5, 70])
        cached = 0 if unread else rng.choice([size, size, rng.randrange(size)])
        if leaf or passes > 1:
            cached = 0 if unread else size - leaf
        segment = Segment(parent, [0] * size, cached)
        segment.slots = np.array([next(slots) for _ in range(size + passes - 1)])
        fed.extend([(segment, size - cached)] * (cached < size))
        for _ in range(0 if leaf else rng.randint(1, 3)):
            grow(segment, depth + 1)

    for _ in range(2):
        grow(None, 0)
    return fed


def plain(q, pool, fed, later, window):
    contexts = [
        [slot for a in s.ancestors for slot in a.slots[: len(a.tokens)]]
        + list(s.slots[: s.cached + later + t + 1])
        for s, count in fed
        for t in range(count)
    ]
    rows = []
    for query, context in zip(q.double(), contexts, strict=True):
        kv = pool[torch.tensor(context[-(window or 0) :])].double()
        k, v = kv.repeat_interleave(q.size(1) // kv.size(2), dim=2).permute(1, 2, 0, 3)
        rows.append(((query[:, None] @ k.mT / q.size(2) ** 0.5).softmax(-1) @ v)[:, 0])
    return torch.stack(rows)


@pytest.mark.skipif(TRITON_RUNS_HERE or not HAS_TRITON, reason="no child process is needed")
def test_all_of_this_holds_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    child = subprocess.run(
        [*command, "-k", "triton"], env=env, capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kernel", ["twin"] + ["triton"] * TRITON_RUNS_HERE)
def test_attention_matches_for_random_trees_heads_windows_and_rounds(monkeypatch, kernel, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    half = torch.float32 if INTERPRETED else torch.bfloat16
    dtype, device = [torch.float32, torch.float16, half][seed % 3], torch.device(DEVICE)
    K, R, D, passes = (rng.choice(x) for x in ([1, 2], [1, 3, 4], [2, 24, 64], [1, 3]))
    attend, tile, window = torch_pool_attention, None, [None, 1, 6, 80][seed % 4]
    if kernel == "triton":
        from kernels import pool_attention_triton as triton

        monkeypatch.setattr(triton, "_SHARES", 3)
        monkeypatch.setattr(triton, "_ENOUGH", 40)
        attend, tile = triton.triton_pool_attention, triton.most_queries(R, dtype, device)
    fed = random_tree(rng, passes)
    shapes = (sum(count for _, count in fed), K * R, D), (3000, 2, K, D)
    q, pool = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    pool[0] = torch.nan  # where a padded pass writes whatever its spare rows hold
    for later, reads in enumerate(plan_reads(fed, passes, device, tile)):
        out, expected = attend(q, pool, reads, window), plain(q, pool, fed, later, window)
        assert out.dtype == dtype
        tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
@pytest.mark.parametrize("seed", range(24))
def test_triton_draws_what_the_twin_draws_with_any_filters_and_ties(monkeypatch, seed):
    from kernels import draw_triton

    monkeypatch.setattr(draw_triton, "_BLOCK", 64)
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    vocab, penalty = rng.choice([5, 64, 300]), rng.choice([1.0, 1.3])
    temperature, top_k = rng.choice([0, 0.6, 1.0, 1.0, 1e4]), rng.choice([0, 0, 1, 9, 100])
    sampling = Sampling(
        9, 1, temperature, top_k, rng.choice([1.0, 0.33, 0.91]), penalty, (), (0, 3)
    )
    logits = torch.randn(6, vocab, generator=generator) * 3
    logits[0], logits[1], logits[2, :2] = 0, logits[1].round(), 20  # ties, and a likely stop
    uniform = torch.rand(6, generator=generator, dtype=torch.float64)
    uniform[3] = 0
    seen = (torch.rand(6, vocab, generator=generator) < 0.4).to(DEVICE) if penalty != 1 else None
    may_stop = rng.choice([True, False, torch.arange(6, device=DEVICE) % 2 == 1])
    inputs = logits.to(DEVICE), uniform.to(DEVICE), seen, may_stop, sampling
    torch.testing.assert_close(draw_triton.triton_next_tokens(*inputs), next_tokens(*inputs))
    tokens, logp, _ = draw_triton.triton_next_tokens(inputs[0] * torch.nan, *inputs[1:])
    assert tokens.max() < vocab and logp.isnan().all()


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
def test_triton_gives_way_to_an_edited_sampler(monkeypatch, capsys):
    def min_p(*args, original=sampling_probs):
        probs = original(*args)
        return probs * (probs > 0.2 * probs.amax(dim=1, keepdim=True))

    sampling, device, notes = Sampling(top_p=0.95), torch.device(DEVICE), []
    monkeypatch.setattr("generate.sampling_probs", min_p)
    with pytest.raises(KernelUnavailable, match="sampling kernel's token is off"):
        select_next_tokens("triton", device, next_tokens, sampling, 500, notes.append)


@pytest.mark.parametrize("seed", range(10))
def test_the_likeliest_tokens_begin_as_a_full_sort_does(seed):
    generator, mass = torch.Generator().manual_seed(seed), [0.1, 0.9, 0.999][seed % 3]
    probs = (torch.randn(4, 999, generator=generator) * seed).round().softmax(dim=1)
    values, order = likeliest(probs, mass)
    all_values, all_order = probs.sort(descending=True, stable=True)
    needed = (all_values.cumsum(dim=1) - all_values < mass)[:, : order.size(1)]
    assert (values.sum(dim=1) >= mass).all() and (seed < 5 or order.size(1) < 500)
    assert torch.equal(order[needed], all_order[:, : order.size(1)][needed])


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
def test_kernels_triton_plugs_in_all_kernels_and_samples_the_same_tokens():
    from kernels.logprobs_triton import triton_logprobs
    from kernels.pool_attention_triton import triton_pool_attention

    compute, runs = Compute(DEVICE, "float32", "triton"), []
    for each in (replace(compute, kernels="torch"), compute):
        torch.manual_seed(0)
        model = each.apply(Transformer(Config(20, 32, 32, 1, 2, 1, 16, window=6)).to(DEVICE))
        responses = generate(model, [[1, 2, 3], [4]], Sampling(20, stop_ids=(0, 1)), 2)
        runs.append([r.response for r in responses])
    assert runs[0] == runs[1]
    assert model.fused_logprobs is triton_logprobs
    assert model.new_pool(model, 9, 2).attention is triton_pool_attention


@pytest.mark.parametrize("vocab", [1, 255, 256, 1000])
def test_a_draw_inverts_the_cumulative_distribution_and_skips_impossible_tokens(vocab):
    generator = torch.Generator().manual_seed(0)
    probs = torch.rand(200, vocab, generator=generator)
    probs[:, : vocab // 3] = probs[:, 1 + 2 * vocab // 3 :] = 0
    uniform = torch.rand(200, dtype=torch.float64, generator=generator)
    uniform[0], uniform[1] = 0, 1 - 2**-53
    cdf = probs.double().cumsum(1)
    expected = (cdf[:, :-1] <= uniform[:, None] * cdf[:, -1:]).sum(1)
    assert torch.equal(draw(probs, uniform), expected)
    assert draw(probs * torch.nan, uniform).max() < vocab  # the caller reports it, not an index
