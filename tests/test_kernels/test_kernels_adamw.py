"""The low-precision AdamW step against torch's float32 one.

Triton reads TRITON_INTERPRET once, on import. So without a GPU its cases run in a child process.
"""

import os
import subprocess
import sys

import pytest
import torch
from pytest import approx
from test_kernels_logprobs import DEVICE, HAS_TRITON, TRITON_RUNS_HERE
from torch import nn

from infra.accel import adam
from infra.optim import OptimArgs, Optimizer
from kernels import adamw
from kernels.adamw import BLOCK, Moments, Step, read_moments, torch_adamw

BF16, F32, U8 = torch.bfloat16, torch.float32, torch.uint8
DTYPES = [(BF16, F32), (BF16, BF16), (BF16, U8), (F32, BF16), (F32, U8)]


def matrix(value):
    module = nn.Linear(1, 1, bias=False)
    module.weight = nn.Parameter(value.to(DEVICE, copy=True))
    return module


def moments_of(optimizer):
    state = optimizer.tensors()
    return read_moments(Moments(*(state.get(f"adamw.policy.weight.{k}") for k in Moments._fields)))


def test_steps_far_below_a_bfloat16_weights_last_bit_add_up():
    module = matrix(torch.full((16, 64), 0.02, dtype=BF16))
    start, optimizer = module.weight.float().mean().item(), Optimizer(module, OptimArgs(1e-6), 1)
    for _ in range(300):
        module.weight.grad = torch.full_like(module.weight, -1e-3)
        optimizer.step()
    assert (torch.tensor(start, dtype=BF16) + 1e-6).item() == start  # as plain rounding has it
    assert module.weight.float().mean().item() - start == approx(3e-4, rel=0.07)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_second_moment_decays_though_each_step_is_below_its_last_bit(dtype):
    module = matrix(torch.zeros(16, 64))
    optimizer = Optimizer(module, OptimArgs(max_grad_norm=0, optim_dtype=dtype), 1)
    loud = torch.arange(64, device=DEVICE).expand(16, -1) % BLOCK == 0  # these hold the scales
    for t in range(301):
        module.weight.grad = torch.where(loud, 1.0, 10.0 * (t == 0))
        optimizer.step()
    assert moments_of(optimizer)[1][~loud].mean().item() == approx(0.1 * 0.999**300, rel=0.03)


@pytest.mark.parametrize(
    ("weights", "moments", "error"),
    [(BF16, "float32", 0.04), (F32, "bfloat16", 0.01), (F32, "int8", 0.04), (BF16, "int8", 0.06)],
)
def test_the_path_follows_torchs_adamw_on_gradients_of_many_sizes(weights, moments, error):
    generator = torch.Generator().manual_seed(0)
    start = (0.02 * torch.randn(24, 128, generator=generator)).to(weights)
    sizes = 1e-3 * torch.randn(start.shape, generator=generator).exp()
    ours, theirs = matrix(start), matrix(start.float())
    args = OptimArgs(1e-3, weight_decay=2, max_grad_norm=0.1, adam_eps=1e-4, optim_dtype=moments)
    optimizer = Optimizer(ours, args, 1)
    oracle = torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=2, eps=1e-4)
    for t in range(40):
        grad = (sizes * (0.3 + (t % 3) * torch.randn(start.shape, generator=generator))).to(weights)
        ours.weight.grad, theirs.weight.grad = grad.to(DEVICE), grad.to(DEVICE, F32, copy=True)
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).item()
        assert optimizer.step()["grad_norm"] == approx(norm)
        oracle.step()
    gap, moved = ours.weight - theirs.weight, theirs.weight - start.to(DEVICE)
    assert 0 < gap.norm() < error * moved.norm()


def test_a_tiny_8_bit_second_moment_never_becomes_zero_and_so_gives_no_huge_step():
    module = matrix(torch.zeros(64, 64))
    optimizer = Optimizer(module, OptimArgs(1, adam_eps=1e-30, optim_dtype="int8"), 1)
    for t in range(5):
        module.weight.grad = torch.logspace(-9, -2, 32, device=DEVICE).repeat(64, 2) * (t == 0)
        optimizer.step()
    assert module.weight.abs().max() < 20


def stepped(kernel, dtypes, rows=slice(None), columns=slice(None), width=192):
    """Weights and moments after three steps on a part of a matrix."""
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(4, 21, width, generator=generator).to(DEVICE, dtypes[0])
    whole[1:, 5] = 0
    weight, *grads = whole[:, rows, columns].contiguous()
    state = [torch.zeros_like(weight, dtype=dtypes[1]) for _ in range(2)]
    state += [torch.zeros_like(weight[:, ::BLOCK], dtype=F32) for _ in range(2 * (dtypes[1] == U8))]
    corner = (rows.start or 0) * width + (columns.start or 0)
    for t, grad in enumerate(grads):
        key = [5, 2**31 - 900, 2**32 - 900][t] + corner
        step = Step(0.5, 0.1, 0.01, 0.99, 0.003, 3.0, 1e-8, key, width)
        kernel(weight, grad, Moments(*state), step)
    return weight.float(), *read_moments(Moments(*state))


@pytest.mark.parametrize("dtypes", DTYPES)
def test_a_shard_is_rounded_as_it_is_in_the_whole_tensor(dtypes, monkeypatch):
    whole, place = stepped(torch_adamw, dtypes), (slice(4, 13), slice(64, 128))
    monkeypatch.setattr(adamw, "_CPU_CHUNK", 128)
    for x, part in zip(whole, stepped(torch_adamw, dtypes, *place), strict=True):
        assert torch.equal(x[place], part)


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="needs a GPU or Triton's interpreter")
@pytest.mark.parametrize("dtypes", DTYPES)
def test_triton_rounds_as_its_twin_does(dtypes):
    kernel = adam._select("triton", torch.device(DEVICE), *dtypes)
    parts = [{}, {"rows": slice(4, 13), "columns": slice(64, 128)}]
    for part in parts + [{"width": 7}] * (dtypes[1] != U8):
        results = (stepped(each, dtypes, **part) for each in (kernel, torch_adamw))
        for got, want in zip(*results, strict=True):  # the last float32 bit can tip a rounding
            assert torch.isclose(got, want, rtol=1e-4, atol=1e-8).float().mean() > 0.99


@pytest.mark.skipif(TRITON_RUNS_HERE or not HAS_TRITON, reason="is for machines without a GPU")
def test_the_interpreter_passes_the_kernels_cases():
    argv = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "triton_rounds"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    child = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=300)
    assert f"{len(DTYPES)} passed" in child.stdout, child.stdout
