"""int8 weights against autograd and transformers, and `--quantize` in the scripts."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from probes import load, refusal
from scripts import steps
from test_core.test_model import assert_near
from test_kernels.test_kernels_logprobs import HAS_TRITON
from test_lora import CPU, LORA, SAMPLES, exported, moved, their_logp, train  # noqa: F401
from tiny import make_model
from torch import nn

import grpo
from data import pack
from infra.accel import compiled
from infra.accel.compute import Compute
from infra.accel.lora import WithoutAdapters, adapters
from infra.accel.quantize import Int8Linear, int8_projections, quantize
from infra.errors import UsageError
from infra.hf.weights import load_lm
from infra.inputs import Inputs, ModelArgs
from kernels import onednn
from model import infer

DEVICE = Compute().torch_device


def rounded(theirs):
    """A transformers model whose projections went through torch's own fake quantisation."""
    for name, p in theirs.named_parameters():
        if name.endswith("_proj.weight"):
            scale, zero = p.data.abs().amax(1) / 127, torch.zeros(len(p), dtype=torch.int32)
            p.data = torch.fake_quantize_per_channel_affine(p.data, scale, zero, 0, -127, 127)
    return theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_each_weight_is_within_half_a_step_of_its_row(dtype, stored):
    torch.manual_seed(0)
    weight = (torch.randn(40, 33) * torch.logspace(-4, 3, 40)[:, None]).to(DEVICE, stored)
    weight[7] = 0
    before = weight.clone()
    integers, scale = quantize(weight, dtype)
    assert torch.equal(weight, before) and (integers.dtype, scale.dtype) == (torch.int8, dtype)
    step = weight.float().abs().amax(1, keepdim=True) / 127
    assert ((integers * scale.float() - weight.float()).abs() <= 0.51 * step).all()


def test_the_gradient_equals_autograds():
    torch.manual_seed(0)
    exact = nn.Linear(10, 7, device=DEVICE).requires_grad_(False)
    layer = Int8Linear(*quantize(exact.weight, torch.float32), exact.bias)
    x, upstream = torch.randn(5, 10, device=DEVICE).requires_grad_(), torch.randn(5, 7).to(DEVICE)
    ours, theirs = layer(x), F.linear(x, layer.expanded(), exact.bias)
    assert_near(ours, theirs, 1e-6)
    assert_near(*(torch.autograd.grad(y, x, upstream)[0] for y in (ours, theirs)), 1e-6)


@pytest.mark.parametrize("compile", [False, True])
def test_backward_holds_no_expanded_weight_and_compiling_changes_nothing(
    tiny_lm, monkeypatch, compile
):
    monkeypatch.setattr(onednn, "is_faster", lambda: False)  # --compile does without it
    plain, model = (moved(load_lm(str(tiny_lm), CPU, True, lora=LORA, int8=True)) for _ in "ab")
    if compile:
        real, options = torch.compile, {"backend": "aot_eager"}
        monkeypatch.setattr(torch, "compile", lambda f, **given: real(f, **given | options))
        monkeypatch.setattr(compiled, "_compiled", functools.cache(compiled._compiled.__wrapped__))
        torch.compiler.reset()
        compiled.compile_blocks(model)
        if HAS_TRITON:  # as on a GPU; compiled, it must make way for its twin
            from kernels.int8_triton import triton_int8

            for layer in adapters(model).values():
                layer.base.product = triton_int8
    batch, saved = pack(SAMPLES), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logp = model(batch).logp
    assert {x.dtype for x in saved if sorted(x.shape) == [32, 48]} == {torch.int8}
    (logp.mean() + plain(batch).logp.mean()).backward()
    ours, theirs = ([p.grad for p in m.parameters() if p.requires_grad] for m in (model, plain))
    torch.testing.assert_close(ours, theirs)
    assert_near(WithoutAdapters(model)(batch).logp, WithoutAdapters(plain)(batch).logp)


def test_an_int8_model_is_the_rounded_one_in_a_quarter_of_the_bytes(tmp_path):
    source = make_model(tmp_path / "source", arch="qwen2", tie_word_embeddings=True)
    exact, model = (load_lm(str(source), CPU, False, int8=int8) for int8 in (False, True))
    logp = infer(model, SAMPLES, 99).logp
    assert_near(logp, their_logp(rounded(load(source))))
    assert_near(logp, their_logp(load(exported(model, source, tmp_path / "out"))))
    small, large = (sum(p.nbytes for p in m.layers.parameters()) for m in (model, exact))
    assert small < 0.31 * large


@pytest.mark.parametrize("width", [48, 40])  # torch's fused product takes multiples of 16
@pytest.mark.parametrize("lora", [None, LORA])
def test_a_sampling_copy_follows_the_weights_and_leaves_them_as_they_were(tmp_path, width, lora):
    source = make_model(tmp_path, arch="qwen2", intermediate_size=width)
    model = moved(load_lm(str(source), Compute(), True, lora=lora))
    before, exact = dict(model.named_parameters()), infer(model, SAMPLES, 99).logp
    with pytest.raises(KeyboardInterrupt), int8_projections(model):
        assert 1e-3 < (infer(model, SAMPLES, 99).logp - exact).abs().mean() < 0.05
        raise KeyboardInterrupt
    assert list(before) == [name for name, p in model.named_parameters() if p is before[name]]


def test_an_int8_reference_is_used_and_cached_apart_from_the_exact_one(train):  # noqa: F811
    margins = [
        steps(train("dpo", "--steps 1 --precompute-ref --device cpu", extra, out=out))[0]["margin"]
        for out, extra in [("exact", ""), ("int8", "--quantize reference")]
    ]
    assert margins[0] == 0 and 1e-5 < abs(margins[1]) < 0.02


def test_an_int8_reward_model_scores_nearly_the_same(train):  # noqa: F811
    exact, int8 = (
        steps(train("grpo", "--steps 1 --device cpu", extra, out=out))[0]
        for out, extra in [("exact", ""), ("int8", "--quantize reward")]
    )
    assert 0 < abs(exact["reward"] - int8["reward"]) < 0.05 and int8["kl"] < 1e-9


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("sft", "--quantize base", "needs --lora-rank"),
        ("sft", "--quantize reference", "no reference"),
        ("grpo", "--quantize reference --kl-coeff 0", "no reference"),
        ("dpo", "--quantize reference --lora-rank 2", "use --quantize base"),
        ("dpo", "--quantize reward", "needs a reward model"),
        ("grpo", "--quantize reward --reward arithmetic", "needs a reward model"),
        ("rm", "--quantize rollout", "samples nothing"),
        ("ppo", "--quantize rollout base --lora-rank 2", "already samples"),
    ],
)
def test_quantising_what_the_run_lacks_is_refused(train, capsys, script, options, message):  # noqa: F811
    assert message in refusal(capsys, train, script, options)


def test_a_fork_without_the_correction_cannot_sample_in_int8():
    @dataclass
    class Args:
        batch_size: int = 1
        models: ModelArgs = ModelArgs()
        compute: Compute = Compute(quantize=("rollout",))
        run: object = grpo.RunArgs()

    with pytest.raises(UsageError, match="corrects for the sampler"):
        Inputs(Args(), None, "prompts")
