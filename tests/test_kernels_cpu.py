"""The thin matrix product that CPU decoding uses."""

import random

import pytest
import torch
import torch.nn.functional as F

from infra.compute import Compute
from infra.weights import load_lm
from kernels import cpu_linear
from kernels.cpu_linear import thin_linear, thin_linears
from model import Sampling, generate


@pytest.mark.parametrize("threads", [1, 2, 6])
def test_a_thin_product_equals_the_plain_one_however_threads_divide_it(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng, generator = random.Random(threads), torch.Generator().manual_seed(threads)
    for _ in range(50):
        rows, inputs, outputs = rng.choice([1, 2, 7, 64, 65]), rng.randint(1, 9), rng.randint(1, 24)
        x = torch.randn(inputs, rows, generator=generator).T
        weight = torch.randn(outputs, inputs, generator=generator)
        bias = rng.choice([None, torch.randn(outputs, generator=generator)])
        torch.testing.assert_close(thin_linear(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only MKL needs the detour")
def test_generation_is_the_same_with_it_and_the_model_is_put_back(tiny_lm, monkeypatch):
    model, calls = load_lm(str(tiny_lm), Compute("cpu"), trainable=True), []
    monkeypatch.setattr(
        cpu_linear, "thin_linear", lambda x, **k: calls.append(len(x)) or thin_linear(x, **k)
    )

    def sample():
        torch.manual_seed(0)
        return generate(model, [[1, 2, 3], [4]], Sampling(max_new_tokens=9), group_size=3)

    with thin_linears(model):
        thin = sample()
    used, plain = len(calls), sample()
    assert used == len(calls) > 0
    for a, b in zip(thin, plain, strict=True):
        assert a.response == b.response
        torch.testing.assert_close(a.output.logp, b.output.logp)
