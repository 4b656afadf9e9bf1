"""Decode attention against float64 attention on each response's own copy of its prompt.

Triton reads TRITON_INTERPRET once, on import. So without a GPU its cases run in a child process.
"""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from test_kernels_logprobs import DEVICE, HAS_TRITON, INTERPRETED, TRITON_RUNS_HERE

from data import Sample, pack
from generate import Sampling, generate
from infra.accel.compute import Compute
from kernels.decode import Layout, torch_decode
from kernels.draw import draw
from model import Config, Transformer


@pytest.fixture(params=["twin"] + ["triton"] * TRITON_RUNS_HERE)
def attend(request, monkeypatch):
    if request.param == "twin":
        return torch_decode
    from kernels import decode_triton

    monkeypatch.setattr(decode_triton, "_SPAN", 96)  # so that short prompts take several
    return decode_triton.triton_decode


def plain(q, shared, own, layout):
    rows = []
    for row, (slot, start) in enumerate(zip(layout.slots, layout.starts, strict=True)):
        prompt = shared[:, slot // layout.group_size, :, :start]
        kv = torch.cat([prompt, own[:, row, :, : layout.positions[row] + 1 - start]], dim=2)
        kv = kv[:, :, -(layout.window or 0) :].double()
        k, v = kv.repeat_interleave(q.size(1) // kv.size(1), dim=1)
        scores = q[row, :, None].double() @ k.mT / q.size(2) ** 0.5
        rows.append((scores.softmax(-1) @ v)[:, 0])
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
def test_attention_matches_for_random_groups_heads_windows_and_retired_rows(attend, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = [torch.float32, torch.float16, torch.float32 if INTERPRETED else torch.bfloat16][
        seed % 3
    ]
    G, K, R, D = (rng.choice(x) for x in ([1, 3, 24], [1, 2], [1, 3, 4], [2, 24, 64]))
    sizes, length = [rng.randint(1, 9), rng.randint(90, 220)], rng.choice([1, 7, 64, 70])
    window = [None, 1, length + 1, length + 60][seed % 4]
    slots = list({*rng.sample(range(2 * G), min(2 * G, 3)), 2 * G - 1})
    rng.shuffle(slots)
    B = len(slots)
    shapes = (B, K * R, D), (2, 2, K, sizes[1], D), (2, B + 1, K, length + rng.randint(0, 9), D)
    q, shared, own = (torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes)
    slots, starts = torch.tensor([slots, [sizes[slot // G] for slot in slots]], device=DEVICE)
    inputs = q, shared, own[:, :B], Layout(slots, starts, starts + length - 1, G, window)

    out = attend(*inputs)
    assert out.dtype == dtype
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(out.double(), plain(*inputs), atol=tolerance, rtol=0)


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
def test_kernels_triton_plugs_in_both_kernels_and_samples_the_same_tokens():
    from kernels.decode_triton import triton_decode
    from kernels.logprobs_triton import triton_logprobs

    compute, runs = Compute(DEVICE, "float32", "triton"), []
    for each in (replace(compute, kernels="torch"), compute):
        torch.manual_seed(0)
        model = each.apply(Transformer(Config(20, 32, 32, 1, 2, 1, 16, window=6)).to(DEVICE))
        responses = generate(model, [[1, 2, 3], [4]], Sampling(20, stop_ids=(0, 1)), 2)
        runs.append([r.response for r in responses])
    assert runs[0] == runs[1]
    assert model.fused_logprobs is triton_logprobs
    assert model.new_cache(pack([Sample([1], [0])], DEVICE), 2, 6)._attention is triton_decode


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
