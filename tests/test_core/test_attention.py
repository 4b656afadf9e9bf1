"""The baseline attention holds no scores."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from data import Sample, pack
from model import Config, Transformer, tree_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The one that every CUDA card has, and the CPU's. Neither holds the scores.
BACKEND = SDPBackend.EFFICIENT_ATTENTION if DEVICE == "cuda" else SDPBackend.FLASH_ATTENTION


def by_definition(batch, window, q, k, v):
    segment = torch.arange(len(batch.sizes)).repeat_interleave(torch.tensor(batch.sizes)).to(DEVICE)
    parent = torch.tensor([-1 if p is None else p for p in batch.parents], device=DEVICE)[segment]
    age = batch.positions[:, None] - batch.positions
    sees = ((segment[:, None] == segment) | (parent[:, None] == segment)) & (age >= 0)
    k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) / q.size(2) ** 0.5
    weights = scores.masked_fill(~sees | (age >= (window or 2**30)), -torch.inf).softmax(dim=-1)
    return torch.einsum("hij,jhd->ihd", weights, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_grouped_heads_need_no_math_back_end_and_layers_share_their_masks(seed, dtype):
    rng, (H, K), window = random.Random(seed), [(6, 2), (4, 1), (2, 2), (8, 2)][seed], seed % 2 * 9
    groups = [([i] * rng.randint(2, 40), count) for i, count in enumerate([3, 1, 2])]
    samples = [Sample(p, [0] * rng.randint(2, 40)) for p, count in groups for _ in range(count)]
    batch, generator = pack(samples, DEVICE), torch.Generator().manual_seed(seed)
    *qkv, upstream = (
        torch.randn(len(batch.tokens), heads, 16, generator=generator).to(DEVICE, dtype)
        for heads in (H, K, K, H)
    )
    attend, saved, qkv = tree_attention(batch, window), [], [x.requires_grad_() for x in qkv]

    def keep(x):
        saved.append(x)
        return x

    with sdpa_kernel(BACKEND), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        out, _ = (attend(layer, *qkv) for layer in range(2))
    masks = [x.data_ptr() for x in saved if x.dtype == dtype and x.isneginf().any()]
    assert len(masks) == 2 * len(set(masks)) > 0

    expected = by_definition(batch, window, *qkv).to(dtype)
    got, want = ((x, *torch.autograd.grad(x, qkv, upstream)) for x in (out, expected))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.03)


def test_no_call_asks_for_grouped_heads_which_on_cuda_would_leave_only_math(monkeypatch):
    real, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(q, k, v, *args, **kwargs):
        calls.append(q.shape[:2] == k.shape[:2] == v.shape[:2] and not kwargs.get("enable_gqa"))
        return real(q, k, v, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    tiny()(pack([Sample([1, 2], [3, 4]), Sample([1, 2], [5, 6])]))
    assert calls == [True] * 2


def tiny():
    torch.manual_seed(0)
    return Transformer(Config(60, 32, 48, 2, 4, 2, 8))
