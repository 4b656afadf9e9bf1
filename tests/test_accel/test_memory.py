"""The memory options change what is held and where, and leave the results alone."""

import math
import re
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launcher import assert_same_run
from pytest import approx
from runs import before_call, saved
from safetensors.torch import load_file
from scripts import steps
from test_infra.test_optim import layer, values
from tiny import make_model

import infra.optim
from data import Sample, pack
from generate import Sampling, generate
from infra.accel import host
from infra.accel.adam import Adam
from infra.accel.compute import Compute
from infra.errors import UsageError
from infra.optim import CriticOptimArgs, OptimArgs, Optimizer
from infra.record import checkpoint
from model import Config, Transformer

CONFIG = Config(50, 64, 128, 3, 4, 2, 16, tied=True)
EARLY = "--optimizer-in-backward --max-grad-norm 0"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def network(compute, trained=True, **heads):
    torch.manual_seed(0)
    model = Transformer(CONFIG, **heads).to(compute.torch_device).requires_grad_(trained)
    for p in model.parameters():
        p.data = p.data.to(compute.torch_param_dtype if p.ndim > 1 else p.dtype)
    return compute.apply(model)


def loss(model):
    samples = [Sample([1, 2, 3], [4, 5, 6]), Sample([1, 2, 3], [7, 8]), Sample([9], [3] * 20)]
    logp, _, value = model(pack(samples, model.device))
    return (value - logp).mean()


def trained(compute, **optim):
    model = network(compute)
    optimizer = Optimizer(model, OptimArgs(1e-2, **optim), 3)
    for _ in range(3):
        for _ in range(1 if optimizer.args.optimizer_in_backward else 2):
            loss(model).backward()
        optimizer.step()
    return optimizer.tensors()


def initial(compute):
    return {f"policy.{name}": p.detach() for name, p in network(compute).named_parameters()}


def assert_same(got, want):
    assert list(got) == list(want)
    for name, x in want.items():
        assert torch.equal(got[name], x), name


def assert_near(got, want, start):
    """For a GPU, where sums are made in no fixed order. Weights are judged by their change."""
    assert list(got) == list(want)
    for name, x in want.items():
        origin, share = (start[name].float(), 0.15) if name.startswith("policy") else (0, 0.05)
        gap, change = got[name].to(x.device).float() - x.float(), x.float() - origin
        assert gap.abs().mean() < share * change.abs().mean(), name


def test_the_comparison_for_a_gpu_notices_weights_that_did_not_move():
    want, start = trained(Compute()), initial(Compute())
    assert_near(want, want, start)
    for name in start:
        with pytest.raises(AssertionError, match=name):
            assert_near(want | {name: start[name]}, want, start)


def away(model):
    places = {host.on_host(p) for p in model.layers.parameters()}
    assert len(places) == 1
    return places.pop()


@pytest.mark.parametrize(
    "option",
    [
        {"activation_checkpointing": True},
        {"offload": ("optimizer",)},
        {"offload": ("parameters", "optimizer")},
    ],
)
@pytest.mark.parametrize(
    ("precision", "optim"),
    [
        ({}, {}),
        ({"dtype": "bfloat16"}, {"optimizer_in_backward": True, "max_grad_norm": 0}),
        ({"param_dtype": "bfloat16"}, {"optim_dtype": "int8"}),
    ],
)
def test_an_option_leaves_weights_moments_and_names_as_they_were(apart, option, precision, optim):
    got = trained(Compute(**precision, **option), **optim)
    want = trained(Compute(**precision), **optim)
    if torch.cuda.is_available():
        assert_near(got, want, initial(Compute(**precision)))
    else:
        assert_same(got, want)
    for name, x in got.items():
        kind = "optimizer" if "exp_avg" in name else "parameters"
        movable = "exp_avg" in name or name.startswith("policy.layers")
        assert host.on_host(x) == (movable and kind in option.get("offload", ())), name


def test_recomputing_keeps_one_tensor_per_block():
    def kept(compute):
        model, sizes = network(compute), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            loss(model)
        return sum(sizes)

    assert kept(Compute(activation_checkpointing=True)) < kept(Compute()) / 10


def test_offloaded_blocks_visit_one_at_a_time_in_training_and_generation(apart, monkeypatch):
    model, fetch, copies, peaks = network(Compute(offload=("parameters",))), host.fetch, [], []

    def counted(x, device):
        copy = fetch(x, device)
        copies.append(weakref.ref(copy.untyped_storage()))
        peaks.append(sum(ref() is not None for ref in copies))
        return copy

    monkeypatch.setattr(host, "fetch", counted)
    loss(model).backward()
    per_block = len(list(model.layers[0].parameters()))
    assert len(copies) == 2 * 3 * per_block
    assert all(host.on_host(p.grad) for p in model.layers.parameters())
    greedy = Sampling(4, temperature=0)
    got, want = (generate(m, [[1, 2]], greedy)[0] for m in (model, network(Compute())))
    assert got.output.logp.tolist() == approx(want.output.logp.tolist(), abs=0.1)
    assert max(peaks) == per_block and away(model)


def test_the_device_holds_the_policy_and_whichever_model_works(apart):
    compute = Compute(offload=("idle",))
    reference, policy = network(compute, trained=False), network(compute)
    critic = network(compute, lm_head=False, scalar_head=True)
    models = policy, critic, reference
    assert list(map(away, models)) == [False, True, True]
    for model, grad, wanted in [
        (reference, False, [False, True, False]),
        (critic, False, [False, False, True]),
        (policy, False, [False, True, True]),
        (policy, True, [False, False, True]),
    ]:
        with torch.set_grad_enabled(grad):
            loss(model)
        assert list(map(away, models)) == wanted


def test_what_is_written_to_a_frozen_model_survives_its_trip(apart):
    compute = Compute(offload=("idle",))
    frozen, policy = network(compute, trained=False), network(compute)
    with torch.no_grad():
        loss(frozen)
        frozen.layers[0].mlp.up_proj.weight.zero_()
        loss(policy)
    assert away(frozen) and not frozen.layers[0].mlp.up_proj.weight.any()


def test_pinned_tensors_share_slabs_and_never_overlap():
    pool = host.PinnedPool()
    tensors = [pool.empty((n, 33), torch.float32).fill_(i) for i, n in enumerate([65, 0, 9] * 200)]
    assert all((x == i).all() for i, x in enumerate(tensors))
    slabs = {x.untyped_storage() for x in tensors}
    assert all(slab.nbytes().bit_count() == 1 for slab in slabs)
    assert sum(slab.nbytes() for slab in slabs) < 1.3 * sum(x.nbytes for x in tensors)


def test_threads_never_get_the_same_pinned_memory():
    class Slow(list):
        def __setitem__(self, i, rest):
            time.sleep(0.001)  # between a thread's cut and its record of it
            super().__setitem__(i, rest)

    pool = host.PinnedPool()
    pool._rests = Slow()
    with ThreadPoolExecutor(2) as threads:
        tensors = list(threads.map(lambda _: pool.empty([128], torch.float32), range(100)))
    assert len({x.data_ptr() for x in tensors}) == 100


def outcome(run):
    numbers = [{k: v for k, v in s.items() if "norm" in k or "loss" in k} for s in steps(run)]
    return load_file(run / "final/model.safetensors"), numbers


@pytest.mark.parametrize(
    ("script", "line"),
    [("ppo", ""), ("ppo", "--critic shared"), ("grpo", "--kl-coeff 0.1"), ("dpo", ""), ("rm", "")],
)
def test_a_script_ends_as_it_does_without_the_options(apart, train, script, line):
    line += " --steps 3 --lr 1e-2 --weight-decay 0.1 --max-grad-norm 0 --schedule linear"
    weights, numbers = outcome(train(script, "plain", line))
    offload = "--offload optimizer " + ("parameters" if script == "rm" else "idle")
    got = outcome(train(script, "lean", f"{line} {EARLY} --activation-checkpointing {offload}"))
    assert_same(got[0], weights)
    assert got[1] == [approx(step, rel=1e-5) for step in numbers]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_ppo_resumes_into_offloaded_state_with_idle_models_away(apart, train, monkeypatch, device):
    line = f"--device {device} --dtype float32 --kernels torch --adam-eps 0.01 --eval-every 2"
    plain = train("ppo", "plain", f"{line} --steps 3")
    line += " --offload optimizer idle --resume"
    train("ppo", "lean", f"{line} --steps 2")
    load_into, targets = checkpoint.load_into, {}

    def spy(folder, tensors):
        targets.update(tensors)
        load_into(folder, tensors)

    monkeypatch.setattr(checkpoint, "load_into", spy)
    lean = train("ppo", "lean", f"{line} --steps 3")
    assert_same_run(lean, plain, train.folder / "inputs/base/final")
    away = [x for name, x in targets.items() if re.match(r"critic.layers|.*exp_avg", name)]
    assert away and all(map(host.on_host, away))
    assert device == "cpu" or all(x.is_pinned() for x in away)


def early_pair():
    policy, critic = layer(), layer()
    optimizer = Optimizer(policy, OptimArgs(0.1, max_grad_norm=0, optimizer_in_backward=True), 9)
    optimizer.add_critic(critic, CriticOptimArgs(), shared=False)
    return optimizer, policy, critic


def test_inside_backward_no_gradient_is_held_and_a_bad_one_skips_only_its_tensor(capsys):
    optimizer, policy, critic = early_pair()
    (3 * policy.weight + 4 * policy.bias).sum().backward()
    assert values(policy) == approx([0.9, 0.9]) and policy.weight.grad is None
    assert optimizer.steps == 1
    (math.nan * critic.weight + critic.bias).sum().backward()
    stats = optimizer.step()
    assert values(critic) == approx([1, 0.9]) and "Skipped" in capsys.readouterr().err
    assert stats["grad_norm"] == 5 and math.isnan(stats["critic_grad_norm"])
    assert optimizer.step()["grad_norm"] == 0 and optimizer.steps == 2
    assert values(policy)[0] == approx(0.9 - 0.067, abs=1e-3)  # momentum alone


def test_two_threads_of_one_backward_count_one_step(monkeypatch):
    optimizer, policy, _ = early_pair()
    norm = infra.optim.gradient_norm
    monkeypatch.setattr(infra.optim, "gradient_norm", lambda ps: time.sleep(0.05) or norm(ps))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda p: p.sum().backward(), policy.parameters()))
    assert optimizer.steps == 1 and values(policy) == approx([0.9, 0.9])


def test_a_second_backward_in_one_step_is_stopped():
    _, policy, _ = early_pair()
    policy.weight.sum().backward()
    with pytest.raises(UsageError, match="already stepped policy.weight.*--micro-batch-tokens"):
        policy.weight.sum().backward()
    assert values(policy) == approx([0.9, 1])


def test_a_signal_in_the_middle_of_backward_lets_the_step_finish(train, monkeypatch):
    whole = outcome(train("sft", "whole", f"--steps 2 {EARLY}"))
    with monkeypatch.context() as patch:
        before_call(patch, Adam, "step", 3, lambda: signal.raise_signal(signal.SIGTERM))
        train.fails("sft", "run", f"--steps 2 {EARLY}", status=143)
    assert saved(train.folder / "run") == [1]
    assert_same(outcome(train("sft", "run", f"--steps 2 {EARLY} --resume"))[0], whole[0])


@pytest.mark.parametrize(
    ("script", "line", "message"),
    [
        ("sft", "--optimizer-in-backward", "--max-grad-norm 0"),
        ("ppo", f"{EARLY} --critic-max-grad-norm 1", "--critic-max-grad-norm 0"),
        ("sft", "--offload optimizer --device cpu", "the device is the CPU"),
        ("sft", "--param-dtype bfloat16 --dtype float32", "needs --dtype bfloat16"),
    ],
)
def test_what_cannot_work_is_refused(train, script, line, message):
    assert message in train.fails(script, "run", line)


@pytest.mark.parametrize("line", ["sft", "dpo --lora-rank 2", "dpo --precompute-ref"])
def test_offloading_idle_models_is_refused_where_there_are_none(apart, train, line):
    script, _, flags = line.partition(" ")
    assert "only one" in train.fails(script, "run", f"{flags} --offload idle")


@pytest.mark.parametrize("script", ["grpo", "dpo"])
def test_the_budget_that_a_refusal_names_fits_every_step(train, script):
    message = train.fails(script, "run", f"{EARLY} --micro-batch-tokens 9")
    budget = int(message.partition("raise that to ")[2].partition(",")[0])
    assert len(steps(train(script, "run", f"{EARLY} --micro-batch-tokens {budget}"))) == 4
    assert budget < 50


def test_rounded_training_resumes_to_the_bit(train, tmp_path):
    make_model(tmp_path / "wide", hidden_size=64)  # wide enough for 8-bit moments
    line = "--model wide --param-dtype bfloat16 --optim-dtype int8 --device cpu"
    whole = outcome(train("sft", "whole", f"{line} --steps 3"))
    train("sft", "run", f"{line} --steps 2")
    assert_same(outcome(train("sft", "run", f"{line} --steps 3 --resume"))[0], whole[0])
    assert all(torch.equal(x, x.bfloat16().to(x.dtype)) for x in whole[0].values() if x.ndim > 1)


def test_a_dropped_reference_is_freed_at_once():
    frozen = network(Compute(activation_checkpointing=True), trained=False)
    block = weakref.ref(frozen.layers[0])
    del frozen
    assert block() is None
