"""Both divergence kernels against float64 autograd on plain logits.

Without a GPU, the Triton cases run in test_kernels_logprobs.py's child process.
"""

import pytest
import torch
from test_kernels_logprobs import DEVICE, TRITON_RUNS_HERE
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from kernels import divergence, select
from kernels.divergence import Head, torch_divergences

SHARES = [0.0, 0.3, 1.0]


@pytest.fixture(params=["twin"] + ["triton"] * TRITON_RUNS_HERE)
def fused(request, monkeypatch):
    """Each implementation, with the narrowest chunks, so that small inputs take several."""
    if request.param == "triton":
        from kernels import divergence_triton

        monkeypatch.setattr(divergence_triton, "_CHUNK", 1)
        return divergence_triton.triton_divergences
    monkeypatch.setattr(divergence, "_CPU_CHUNK", 1)
    monkeypatch.setattr(divergence, "_GPU_CHUNK", 1)
    return torch_divergences


def plain(student, teacher, share):
    log_s, log_t = (
        (h.hidden.double() @ h.weight.double().T / h.temperature).log_softmax(1)
        for h in (student, teacher)
    )
    weights = torch.tensor([1 - share, share], dtype=torch.float64, device=DEVICE).log()
    log_m = torch.stack([log_s + weights[0], log_t + weights[1]]).logsumexp(0)
    pairs = (log_s, log_m), (log_t, log_m), (log_s, log_t)
    return [(p.exp() * (p - q)).sum(1) for p, q in pairs]


def heads(n, widths, vocab, dtype=torch.float32, spread=2.0):
    generator = torch.Generator().manual_seed(0)

    def normal(rows, d, scale=1.0):
        return (torch.randn(rows, d, generator=generator) * scale).to(DEVICE, dtype)

    return [
        Head(normal(n, d).requires_grad_(), normal(vocab, d, spread / d**0.5).requires_grad_(), t)
        for d, t in zip(widths, (0.7, 1.3), strict=True)
    ]


def results(function, student, teacher, share):
    """With a gradient of its own for each token of each KL."""
    outputs = function(student, teacher, share)
    a, b = torch.randn(2, len(outputs[0]), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    inputs = [x for x in student[:2] if x.requires_grad]
    return [*outputs, *torch.autograd.grad((a * outputs[0] + b * outputs[1]).sum(), inputs)]


def assert_matches_plain(fused, *inputs):
    actual, expected = results(fused, *inputs), results(plain, *inputs)
    assert {x.dtype for x in actual[:3]} == {torch.float32}
    for got, want in zip(actual, expected, strict=True):
        tolerance = max(2e-5, 2 * torch.finfo(got.dtype).eps) * max(1, want.abs().max().item())
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("sizes", [(1, (1, 7), 2), (67, (33, 20), 257)])
def test_values_and_gradients_match_at_awkward_sizes(fused, sizes, share):
    assert_matches_plain(fused, *heads(*sizes), share)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs_give_outputs_of_float32_accuracy(fused, dtype):
    if fused is not torch_divergences and DEVICE == "cpu" and dtype == torch.bfloat16:
        pytest.skip("the interpreter multiplies bfloat16 wrongly")
    with torch.autocast(DEVICE, torch.bfloat16):  # which must change nothing
        assert_matches_plain(fused, *heads(9, (16, 80), 300, dtype), 0.3)


@pytest.mark.parametrize("share", SHARES)
def test_logits_far_beyond_the_range_of_exp_are_exact(fused, share):
    pair = [Head(*(x.detach().round() for x in h[:2])) for h in heads(9, (4, 5), 300, spread=40)]
    for head, shift in zip(pair, (1000, -1000), strict=True):
        head.hidden[:, 0], head.weight[:, 0] = shift, 1
    pair[0].hidden.requires_grad_()  # and the weight stays frozen, as under LoRA
    actual, expected = results(fused, *pair, share), results(plain, *pair, share)
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.double(), want.double(), rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_a_student_that_is_its_teacher_has_exactly_no_loss_and_no_gradient(fused, share):
    """Adam would turn the least rounding into a full step."""
    student, _ = heads(5, (8, 8), 300)
    assert not any(x.any() for x in results(fused, student, student, share))


def test_views_work_and_the_teacher_gets_no_gradient(fused):
    student, teacher = heads(10, (24, 16), 130)
    views = [
        Head(h.hidden[::2, ::2], h.weight.T.contiguous().T[:, ::2]) for h in (student, teacher)
    ]
    assert_matches_plain(fused, *views, 0.3)
    outputs = fused(*views, 0.3)
    outputs.student.sum().backward()
    assert student.weight.grad.any() and not outputs.reverse.requires_grad
    assert teacher.hidden.grad is None and teacher.weight.grad is None


def test_no_tokens_give_empty_outputs_and_zero_gradients(fused):
    *outputs, grad_hidden, grad_weight = results(fused, *heads(0, (8, 4), 300), 0.3)
    assert [x.shape for x in outputs] == [(0,)] * 3 and grad_hidden.shape == (0, 8)
    assert grad_weight.shape == (300, 8) and not grad_weight.any()


def test_mismatched_inputs_are_refused(fused):
    student, teacher = heads(4, (8, 6), 30)
    for message, other, share in [
        ("expected hidden", teacher.entries(0, 29), 1),
        ("expected hidden", teacher._replace(hidden=teacher.hidden[:3]), 1),
        ("expected hidden", teacher._replace(weight=student.weight), 1),
        ("one type", teacher._replace(weight=teacher.weight.half()), 1),
        ("temperatures", teacher._replace(temperature=0.0), 1),
        ("share", teacher, 1.5),
    ]:
        with pytest.raises(ValueError, match=message):
            fused(student, other, share)


def test_all_live_tensors_of_the_twin_are_under_a_quarter_of_one_models_logits(monkeypatch):
    monkeypatch.setattr(divergence, "_CPU_CHUNK", 1)
    monkeypatch.setattr(divergence, "_GPU_CHUNK", 1)
    live, peaks = {}, []

    class CountBytes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and (storage := out.untyped_storage()).data_ptr():
                live[storage.data_ptr()] = StorageWeakRef(storage), storage.nbytes()
            for key in [key for key, (ref, _) in live.items() if ref.expired()]:
                del live[key]
            peaks.append(sum(size for _, size in live.values()))
            return out

    inputs = heads(256, (4, 4), 10_240)
    with CountBytes():
        results(torch_divergences, *inputs, 0.3)
    assert 256 * 256 * 4 < max(peaks) < 256 * 10_240 * 4 / 4


def forgets_the_share(student, teacher, share):
    return torch_divergences(student, teacher, 1.0)


def halves_the_weights_gradient(student, *rest):
    weight = (student.weight + student.weight.detach()) / 2
    return torch_divergences(student._replace(weight=weight), *rest)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(forgets_the_share, "value is off"), (halves_the_weights_gradient, "weight gradient is off")],
)
def test_a_wrong_kernel_is_replaced_aloud_or_refused(kernel, cause, monkeypatch):
    module = pytest.importorskip("kernels.divergence_triton", exc_type=ImportError)
    check, cpu, gpu = select._check_divergences, torch.device("cpu"), torch.device("cuda")
    monkeypatch.setattr(select, "_check_divergences", lambda k, _, *rest: check(k, cpu, *rest))
    monkeypatch.setattr(select, "_load_triton", lambda *_: None)
    monkeypatch.setattr(module, "triton_divergences", kernel)
    warnings, job = [], (gpu, torch.float32, (8, 12), 0.5)
    assert select.select_divergences("auto", *job, warnings.append) is torch_divergences
    assert len(warnings) == 1 and cause in warnings[0]
    with pytest.raises(select.KernelUnavailable, match=cause):
        select.select_divergences("triton", *job, pytest.fail)


@pytest.mark.skipif(not TRITON_RUNS_HERE, reason="runs in the child process")
def test_triton_passes_its_own_check():
    job = torch.device(DEVICE), torch.float32, (8, 12), 1.0
    assert select.select_divergences("triton", *job, pytest.fail).__name__ == "triton_divergences"
