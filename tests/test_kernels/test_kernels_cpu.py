"""The matrix products that a CPU uses: thin ones for decoding, and oneDNN's."""

import copy
import os
import random
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from scripts import ROOT

from data import Sample, pack
from generate import Sampling, generate
from infra.accel.compute import Compute
from infra.hf.weights import load_lm
from kernels import cpu_linear, onednn
from kernels.cpu_linear import thin_linear, thin_linears
from kernels.norm import rms_norm
from model import Config, Transformer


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
    monkeypatch.setattr(onednn, "is_faster", lambda: False)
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


@pytest.fixture
def products(monkeypatch):
    """Take oneDNN on any chip, and count its products."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        pytest.skip("torch has no choice of libraries here")
    calls, product = [], onednn.product
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    monkeypatch.setattr(onednn, "product", lambda a, b: calls.append(1) or product(a, b))
    return calls


def test_onednn_gives_the_values_and_gradients_of_float64_for_any_strides(products):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)

    def matrix(rows, columns):
        x = torch.randn(rows, 2 * columns, generator=generator)[:, ::2]
        return rng.choice([x, x.contiguous(), x.T.contiguous().T, x[:1].expand(rows, -1)])

    for _ in range(100):
        m, k, n = (rng.choice([1, 2, 17, 70]) for _ in "mkn")
        x, weight, grad = matrix(m, k).requires_grad_(), matrix(n, k).requires_grad_(), matrix(m, n)
        outputs = onednn.Product.apply(x, weight), (x.double() @ weight.double().T).float()
        got, want = ((y, *torch.autograd.grad(y, (x, weight), grad)) for y in outputs)
        torch.testing.assert_close(got, want, atol=3e-5, rtol=1e-5)


def test_a_model_trains_and_samples_alike_with_onednn_as_its_weights_change(products, monkeypatch):
    torch.manual_seed(0)
    plain = Transformer(Config(60, 32, 48, 2, 4, 2, 8, attention_bias=True))
    fast = copy.deepcopy(Compute("cpu").apply(copy.deepcopy(plain)))

    def two_steps(model):
        for _ in range(2):
            torch.manual_seed(1)
            with thin_linears(model):
                responses = generate(model, [[1, 2, 3], [4]], Sampling(5), group_size=3)
            model(pack(responses)).logp.mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [r.output for r in responses], list(model.parameters())

    got = two_steps(fast)
    assert len(products) == 2 * (5 * 15 + 3 * 15)  # five tokens and an update, of 15 matrices
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(got, two_steps(plain), atol=1e-4, rtol=0)
    assert len(products) == 240


VARIED_SHAPES = """
import pathlib, resource, sys, torch
from kernels import onednn
for rows in range(100, 140):
    for layer in range(2):
        for width in range(64, 384, 16):
            onednn.product(torch.ones(rows, 128), torch.ones(width, 128))
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    print(pages * resource.getpagesize(), file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_onednn_forgets_old_shapes_but_a_batch_plans_each_only_once(products):
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    env["ONEDNN_VERBOSE"], command = "profile_create", [sys.executable, "-c", VARIED_SHAPES]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    resident = list(map(int, done.stderr.split()[-40:]))
    assert resident[-1] - resident[9] < 2**23
    assert done.stdout.count("cache_miss") <= 40 * 20


def test_a_dropped_model_is_freed_at_once(products):
    model = Compute("cpu").apply(Transformer(Config(60, 32, 48, 1, 4, 2, 8)))
    model(pack([Sample([1, 2], [3])]))
    weight = weakref.ref(model.layers[0].mlp.up_proj.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("shape", [(1, 1), (7, 64), (5, 3, 24)])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_norms_short_backward_equals_autograd_in_float64(shape, frozen):
    generator = torch.Generator().manual_seed(0)
    x, upstream = torch.randn(2, *shape, generator=generator) + 2
    weight = torch.randn(shape[-1], generator=generator).requires_grad_(not frozen)
    inputs = [x.requires_grad_()] + [weight] * (not frozen)
    exact = x.double() * (x.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.autograd.grad(rms_norm(x, weight, 0.1), inputs, upstream)
    torch.testing.assert_close(found, torch.autograd.grad(exact, inputs, upstream.double()))
