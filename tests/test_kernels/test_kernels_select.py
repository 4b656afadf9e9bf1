import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernels import select
from kernels.int8 import torch_int8
from kernels.logprobs import torch_logprobs
from kernels.pool_attention import torch_pool_attention
from kernels.select import KernelUnavailable, select_int8, select_logprobs

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Install a stand-in for the Triton kernel, and check it on the CPU."""
    check = select._check_against_twin
    monkeypatch.setattr(select, "_check_against_twin", lambda k, _, *rest: check(k, CPU, *rest))
    return lambda kernel: monkeypatch.setattr(select, "_load_triton", lambda *_: kernel)


def correct(hidden, weight, targets, temperature):
    logp = (hidden.float() @ weight.float().T / temperature).log_softmax(-1)
    return logp.gather(1, targets[:, None])[:, 0], -(logp.exp() * logp).sum(-1)


def ignores_temperature(hidden, weight, targets, temperature):
    return correct(hidden, weight, targets, 1.0)


def drops_entropy_gradient(*inputs):
    logp, entropy = correct(*inputs)
    return logp, entropy.detach() + 0 * entropy


def halves_weight_gradient(hidden, weight, *rest):
    return correct(hidden, (weight + weight.detach()) / 2, *rest)


def gives_nan(*inputs):
    return [x * torch.nan for x in correct(*inputs)]


def crashes(*inputs):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(("choice", "device"), [("torch", CPU), ("torch", GPU), ("auto", CPU)])
def test_the_twin_is_chosen_quietly_when_asked_for_or_on_a_cpu(choice, device):
    assert select_logprobs(choice, device, torch.float32, pytest.fail) is torch_logprobs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_takes_a_correct_kernel_and_leaves_the_random_state_alone(pretend_gpu, dtype):
    pretend_gpu(correct)
    state = torch.get_rng_state()
    with torch.no_grad():
        assert select_logprobs("auto", GPU, dtype, pytest.fail) is correct
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (ignores_temperature, "logp is off"),
        (drops_entropy_gradient, "hidden gradient is off"),
        (halves_weight_gradient, "weight gradient is off"),
        (gives_nan, "logp is off"),
        (crashes, "no C compiler"),
    ],
)
def test_a_broken_kernel_makes_auto_warn_and_triton_raise(pretend_gpu, kernel, cause, dtype):
    pretend_gpu(kernel)
    warnings = []
    assert select_logprobs("auto", GPU, dtype, warnings.append) is torch_logprobs
    assert len(warnings) == 1 and cause in warnings[0]
    with pytest.raises(KernelUnavailable, match=cause):
        select_logprobs("triton", GPU, dtype, pytest.fail)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decode_kernel_that_ignores_the_window_is_refused(monkeypatch, dtype):
    module = pytest.importorskip("kernels.pool_attention_triton", exc_type=ImportError)

    def no_window(q, pool, reads, window):
        return torch_pool_attention(q, pool, reads, None)

    monkeypatch.setattr(select, "_load_triton", lambda *_: None)
    monkeypatch.setattr(module, "triton_pool_attention", no_window)
    with pytest.raises(KernelUnavailable, match="attention is off"):
        select.select_pool_attention("triton", CPU, dtype, (4, 2, 16), pytest.fail)


def test_before_ampere_auto_leaves_products_to_torch_which_has_the_tensor_cores(
    pretend_gpu, monkeypatch
):
    pretend_gpu(correct)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert select_logprobs("auto", GPU, torch.float16, pytest.fail).keywords["tensor_cores"]
    assert select_logprobs("triton", GPU, torch.float16, pytest.fail) is correct
    assert select_int8.__wrapped__("auto", GPU, torch.float16, pytest.fail) is torch_int8


def test_without_triton_auto_warns_and_triton_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    warnings = []
    assert select_logprobs("auto", GPU, torch.bfloat16, warnings.append) is torch_logprobs
    assert "Triton cannot be imported" in warnings[0]
    with pytest.raises(KernelUnavailable, match="install it"):
        select_logprobs("triton", GPU, torch.bfloat16, pytest.fail)


def test_triton_with_neither_gpu_nor_interpreter_names_the_fix(monkeypatch):
    pytest.importorskip("kernels.logprobs_triton", exc_type=ImportError)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(KernelUnavailable, match="--kernels torch, or set TRITON_INTERPRET=1"):
        select_logprobs("triton", CPU, torch.float32, pytest.fail)


def test_triton_is_imported_on_demand_and_interprets_float32_but_not_bfloat16():
    pytest.importorskip("triton")
    script = """
import sys, torch
from kernels.select import select_logprobs
cpu = torch.device("cpu")
print(select_logprobs("auto", cpu, torch.float32, print).__name__, "triton" in sys.modules)
print(select_logprobs("triton", cpu, torch.float32, print).__name__)
select_logprobs("triton", cpu, torch.bfloat16, print)
"""
    child = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.stdout.split() == ["torch_logprobs", "False", "triton_logprobs"], child.stderr
    assert "KernelUnavailable" in child.stderr and "use --dtype float32" in child.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_takes_triton_on_a_real_gpu(dtype):
    pytest.importorskip("triton")
    assert select_logprobs("auto", GPU, dtype, pytest.fail).__name__ == "triton_logprobs"
