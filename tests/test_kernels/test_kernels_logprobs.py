"""Both fused kernels against float64 autograd on plain logits.

Triton reads TRITON_INTERPRET once, on import. So without a GPU its cases run in a child process.
"""

import contextlib
import functools
import importlib.util
import math
import os
import random
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from kernels import logprobs
from kernels.logprobs import torch_logprobs

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
TRITON_RUNS_HERE = HAS_TRITON and (INTERPRETED or DEVICE == "cuda")


@pytest.fixture(params=["kept", "recomputed"] + ["triton"] * TRITON_RUNS_HERE)
def fused(request, monkeypatch):
    """Each implementation, with the narrowest chunks, so that small inputs take several."""
    if request.param == "triton":
        from kernels import logprobs_triton

        monkeypatch.setattr(logprobs_triton, "_CHUNK", 1)
        monkeypatch.setattr(logprobs_triton, "_GROUP", 2)
        return logprobs_triton.triton_logprobs
    monkeypatch.setattr(logprobs, "_CPU_CHUNK", 1)
    monkeypatch.setattr(logprobs, "_GPU_CHUNK", 1)
    if request.param == "recomputed":
        monkeypatch.setattr(logprobs, "_KEEP", 0)
    return torch_logprobs


def plain(hidden, weight, targets, temperature=1.0):
    logits = hidden.double() @ weight.double().T / temperature
    distribution = torch.distributions.Categorical(logits=logits)
    return distribution.log_prob(targets), distribution.entropy()


def random_inputs(n, d, vocab, dtype=torch.float32, spread=2.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(n, d, generator=generator)
    weight = torch.randn(vocab, d, generator=generator) * spread / math.sqrt(d)
    targets = torch.randint(vocab, (n,), generator=generator)
    hidden, weight = (x.to(DEVICE, dtype).requires_grad_() for x in (hidden, weight))
    return hidden, weight, targets.to(DEVICE)


def per_token_loss(logp, entropy):
    a, b = torch.randn(2, len(logp), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return (a * logp + b * entropy).sum()


def results(function, hidden, weight, targets, temperature=0.7, loss=per_token_loss):
    outputs = function(hidden, weight, targets, temperature)
    inputs = [x for x in (hidden, weight) if x.requires_grad]
    return [*outputs, *torch.autograd.grad(loss(*outputs), inputs)]


def assert_matches_plain(fused, *inputs, **options):
    actual, expected = results(fused, *inputs, **options), results(plain, *inputs, **options)
    assert actual[0].dtype == actual[1].dtype == torch.float32
    for got, want in zip(actual, expected, strict=True):
        tolerance = max(2e-5, 2 * torch.finfo(got.dtype).eps) * max(1, want.abs().max().item())
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance)


@pytest.mark.skipif(TRITON_RUNS_HERE or not HAS_TRITON, reason="no child process is needed")
def test_all_of_this_holds_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    command.append(os.path.join(os.path.dirname(__file__), "test_kernels_divergence.py"))
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    child = subprocess.run(
        [*command, "-k", "triton"], env=env, capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize(
    ("n", "d", "vocab"),
    [(1, 1, 1), (1, 7, 2), (3, 33, 257), (128, 32, 512), (129, 65, 513), (260, 8, 1025)],
)
def test_values_and_gradients_match_at_awkward_sizes(fused, n, d, vocab):
    assert_matches_plain(fused, *random_inputs(n, d, vocab))


@pytest.mark.parametrize("seed", range(6))
def test_values_and_gradients_match_at_random_sizes_and_temperatures(fused, seed):
    rng = random.Random(seed)
    sizes = rng.randint(1, 150), rng.randint(1, 70), rng.randint(2, 1200)
    inputs = random_inputs(*sizes, spread=rng.uniform(0.1, 5), seed=seed)
    assert_matches_plain(fused, *inputs, temperature=rng.uniform(0.3, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs_give_outputs_of_float32_accuracy(fused, dtype):
    if fused is not torch_logprobs and INTERPRETED and dtype == torch.bfloat16:
        pytest.skip("the interpreter multiplies bfloat16 wrongly")
    assert_matches_plain(fused, *random_inputs(37, 80, 700, dtype))


def test_temperature_divides_the_logits(fused):
    hidden, weight = torch.ones(1, 1, device=DEVICE), torch.tensor([[1.0], [0.0]], device=DEVICE)
    targets = torch.tensor([0], device=DEVICE)
    logp, entropy = fused(hidden, weight, targets, 0.5)
    assert (logp.item(), entropy.item()) == pytest.approx((-0.126928, 0.365334), abs=1e-6)
    assert fused(hidden, weight, targets)[0].item() == pytest.approx(-0.313262, abs=1e-6)


def test_every_entry_of_the_vocabulary_can_be_the_target(fused):
    hidden, weight, _ = random_inputs(1, 8, 520)
    logp, entropy = fused(hidden.expand(520, 8), weight, torch.arange(520, device=DEVICE))
    assert logp.exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert -(logp.exp() * logp).sum().item() == pytest.approx(entropy[0].item(), abs=1e-4)


@pytest.mark.parametrize("shift", [-1000, 1000])
def test_logits_far_beyond_the_range_of_exp_are_exact(fused, shift):
    hidden, weight, targets = random_inputs(9, 4, 600, spread=40)
    hidden, weight = hidden.detach().round(), weight.detach().round()  # so the logits are exact
    hidden[:, 0], weight[:, 0] = shift, 1
    assert_matches_plain(fused, hidden.requires_grad_(), weight, targets, temperature=1.0)


@pytest.mark.parametrize("output", [0, 1], ids=["logp", "entropy"])
def test_each_token_gets_its_own_upstream_gradient(fused, output):
    inputs, upstream = random_inputs(3, 8, 300), torch.tensor([0.0, 1.0, -2.0], device=DEVICE)

    def loss(*outputs):
        return (outputs[output] * upstream).sum()

    assert_matches_plain(fused, *inputs, loss=loss)
    assert not results(fused, *inputs, loss=loss)[2][0].any()


@pytest.mark.parametrize("frozen", [0, 1], ids=["hidden", "weight"])
def test_either_input_may_be_frozen(fused, frozen):
    inputs = random_inputs(5, 8, 300)
    inputs[frozen].requires_grad_(False)
    assert_matches_plain(fused, *inputs)


@pytest.mark.parametrize("layout", ["chunk", "transposed", "every other"])
def test_views_and_the_stride_0_gradient_of_sum_work_and_inputs_are_unchanged(fused, layout):
    hidden, weight, targets = random_inputs(10, 24, 600)
    view = {
        "chunk": lambda x: x.chunk(2, dim=1)[1],
        "transposed": lambda x: x.T.contiguous().T,
        "every other": lambda x: x[:, ::2],
    }[layout]
    inputs = view(hidden)[::2], view(weight), targets[::2]
    before = [x.clone() for x in inputs]
    assert_matches_plain(fused, *inputs, loss=lambda logp, entropy: logp.sum() + entropy.sum())
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["rows", "columns"])
def test_offsets_past_int32_reach_the_last_row(fused, strides):
    hidden, weight, targets = random_inputs(3, 3, 3, torch.float16)
    storage = torch.empty(2**31 + 32, dtype=torch.float16, device=DEVICE)  # barely touched
    far = [
        storage.as_strided((3, 3), strides, offset).detach().copy_(x.detach())
        for offset, x in [(0, hidden), (16, weight)]
    ]
    assert_matches_plain(fused, far[0].requires_grad_(), far[1], targets)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_last_row_is_right_past_int32_many_logits(fused):
    hidden, weight, targets = random_inputs(16_800, 64, 128_256)
    logp, entropy, grad, _ = results(fused, hidden, weight, targets, loss=lambda a, b: (a + b)[-1])
    want = results(plain, hidden[-1:], weight, targets[-1:], loss=lambda a, b: (a + b)[-1])
    for got, expected in zip((logp, entropy, grad), want[:3], strict=True):
        torch.testing.assert_close(got[-1:], expected.float(), rtol=1e-4, atol=1e-4)


def test_an_outer_autocast_changes_no_bit(fused):
    inputs = random_inputs(9, 16, 600)
    with torch.autocast(DEVICE, torch.bfloat16):
        under_autocast = results(fused, *inputs)
    assert all(map(torch.equal, under_autocast, results(fused, *inputs)))


def test_backward_can_run_twice(fused):
    hidden, weight, targets = random_inputs(9, 16, 600)
    loss = per_token_loss(*fused(hidden, weight, targets))
    first, second = (torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in "12")
    exact = {"rtol": 0, "atol": 0} if fused is torch_logprobs else {}  # Triton's second recomputes
    torch.testing.assert_close(first, second, **exact)


def test_no_tokens_give_empty_outputs_and_zero_gradients(fused):
    logp, entropy, grad_hidden, grad_weight = results(fused, *random_inputs(0, 8, 300))
    assert logp.shape == entropy.shape == (0,) and grad_hidden.shape == (0, 8)
    assert grad_weight.shape == (300, 8) and not grad_weight.any()


def test_a_target_outside_the_vocabulary_gives_nan(fused):
    hidden, weight, _ = random_inputs(4, 8, 300)
    logp, _ = fused(hidden, weight, torch.tensor([-1, 0, 299, 300], device=DEVICE))
    assert logp.isnan().tolist() == [True, False, False, True]


def test_mismatched_inputs_are_refused(fused):
    hidden, weight, targets = random_inputs(4, 8, 30)
    for message, inputs in [
        ("expected hidden", (hidden, weight[:, :7], targets)),
        ("expected hidden", (hidden, weight, targets[:3])),
        ("cast one", (hidden, weight.half(), targets)),
        ("temperature", (hidden, weight, targets, 0.0)),
    ]:
        with pytest.raises(ValueError, match=message):
            fused(*inputs)


def test_no_tensor_comes_near_the_size_of_the_logits(fused):
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.is_floating_point():
                sizes.append(out.numel())
            return out

    inputs = random_inputs(64, 4, 2048)
    with RecordSizes():
        results(fused, *inputs)
    assert max(sizes) <= 64 * 2048 // 8


@pytest.mark.parametrize(
    ("keep", "train_weight", "products"), [(3000, True, 3), (2999, True, 4), (3000, False, 2)]
)
def test_the_twin_does_only_the_products_it_needs(monkeypatch, keep, train_weight, products):
    monkeypatch.setattr(logprobs, "_KEEP", keep)
    hidden, weight, targets = random_inputs(10, 8, 300)
    onednn = {torch.ops.mkldnn._linear_pointwise: lambda a, b, *_, **__: 2 * math.prod(a) * b[0]}
    with FlopCounterMode(display=False, custom_mapping=onednn) as counter:
        results(torch_logprobs, hidden, weight.requires_grad_(train_weight), targets)
    assert counter.get_total_flops() == products * 2 * 10 * 8 * 300


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("n", "repeated"), [(5, 1), (21, 1), (43, 4), (130, 6)])
def test_triton_repeats_only_the_chunks_that_the_gradient_had_no_room_for(
    monkeypatch, n, repeated, dtype
):
    from kernels import logprobs_triton

    monkeypatch.setattr(logprobs_triton, "_WIDEST", 256)
    kernel, kept = logprobs_triton._backward_kernel, []
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *a, **k: kept.append(a[-1]) or run(*a, **k))
    hidden, weight, targets = random_inputs(n, 21, 1300, dtype)
    assert_matches_plain(logprobs_triton.triton_logprobs, hidden, weight, targets)
    assert kept == [True] * (6 - repeated) + [False] * repeated


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
def test_every_triton_tile_gives_the_same_results():
    from triton.runtime.errors import OutOfResources

    from kernels.logprobs_triton import TILES, triton_logprobs

    inputs = random_inputs(260, 16, 530, torch.float16)
    for tile in TILES[1:]:
        with contextlib.suppress(OutOfResources):  # the larger ones do not fit every chip
            assert_matches_plain(functools.partial(triton_logprobs, tile=tile), *inputs)
