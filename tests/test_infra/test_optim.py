"""The schedule, AdamW and clipping, on cases worked by hand."""

import math

import pytest
import torch
from pytest import approx
from scripts import flags
from torch import nn

from infra.errors import UsageError
from infra.optim import CriticOptimArgs, OptimArgs, Optimizer, learning_rate


def layer():
    """One matrix entry and one bias, both 1."""
    module = nn.Linear(1, 1)
    nn.init.ones_(module.weight)
    nn.init.ones_(module.bias)
    return module


def give(module, weight, bias=0.0):
    module.weight.grad, module.bias.grad = torch.tensor([[weight]]), torch.tensor([bias])


def values(module):
    return [module.weight.item(), module.bias.item()]


def optim(line):
    return flags("ppo", "--data rows.jsonl", line).optim


def with_critic(line, shared=False, total=4):
    args, policy, critic = flags("ppo", "--data rows.jsonl --critic policy", line), layer(), layer()
    optimizer = Optimizer(policy, args.optim, total)
    optimizer.add_critic(critic, args.critic_optim, shared)
    return optimizer, policy, critic


# A step is then minus the gradient, so that a test sees its size.
PLAIN = "--lr 1e6 --adam-eps 1e6"


@pytest.mark.parametrize(("end", "total"), [("", 110), ("--decay-steps 110", 500)])
@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [("cosine", [0, 0.5, 1, 0.8682, 0.1]), ("linear", [0, 0.5, 1, 0.775, 0.1])],
)
def test_the_rate_warms_up_then_decays_to_its_floor(schedule, wanted, end, total):
    args = optim(f"--lr 1 --min-lr 0.1 --warmup 10 --schedule {schedule} {end}")
    got = [learning_rate(done, total, args) for done in (0, 5, 10, 35, 200)]
    assert got == approx(wanted, abs=1e-5)


def test_the_rate_is_constant_by_default():
    assert [learning_rate(done, 10, OptimArgs(lr=2)) for done in (0, 9, 99)] == [2, 2, 2]


def test_a_warmup_below_one_is_a_share_of_the_run():
    got = [learning_rate(done, 100, optim("--lr 7 --warmup 0.07")) for done in (0, 6, 7, 99)]
    assert got == approx([0, 6, 7, 7])


def test_a_warmup_as_long_as_the_run_divides_by_no_zero():
    assert learning_rate(4, 4, optim("--lr 1 --warmup 4 --schedule cosine")) == 1


@pytest.mark.parametrize(
    ("line", "b1", "b2", "eps", "decay"),
    [
        ("", 0.9, 0.999, 1e-8, 0),
        ("--adam-betas 0.5 0.7 --adam-eps 0.1 --weight-decay 0.3", 0.5, 0.7, 0.1, 0.3),
    ],
)
def test_steps_follow_adamw_with_decay_on_matrices_only(line, b1, b2, eps, decay):
    module = layer()
    optimizer = Optimizer(module, optim(f"--lr 0.1 --schedule linear {line}"), 4)
    weight, bias, m, v = 1.0, 1.0, 0.0, 0.0
    for t, (g, lr) in enumerate([(0.5, 0.1), (-0.1, 0.075), (0.0, 0.05), (0.3, 0.025)], start=1):
        if g:  # a missing gradient is a zero one
            give(module, g, g)
        assert optimizer.step() == approx({"lr": lr, "grad_norm": abs(g) * 2**0.5})
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        move = lr * m / (1 - b1**t) / (math.sqrt(v / (1 - b2**t)) + eps)
        weight, bias = weight * (1 - lr * decay) - move, bias - move
        assert values(module) == approx([weight, bias], abs=1e-6)
        assert module.weight.grad is None


@pytest.mark.parametrize(("limit", "scale"), [("", 0.2), ("2.5", 0.5), ("9", 1), ("0", 1)])
def test_the_gradient_is_clipped_and_its_norm_reported_unclipped(limit, scale):
    module = layer()
    optimizer = Optimizer(module, optim(f"{PLAIN} {limit and '--max-grad-norm'} {limit}"), 1)
    give(module, 3.0, 4.0)
    assert optimizer.step()["grad_norm"] == approx(5)
    assert values(module) == approx([1 - 3 * scale, 1 - 4 * scale], abs=1e-4)


@pytest.mark.parametrize(("line", "moved"), [("", 2), ("--critic-max-grad-norm 0.5", 0.5)])
def test_a_separate_critic_is_clipped_on_its_own_norm(line, moved):
    optimizer, policy, critic = with_critic(f"{PLAIN} --max-grad-norm 2 {line}")
    give(policy, 3.0)
    give(critic, 4.0)
    stats = optimizer.step()
    assert (stats["grad_norm"], stats["critic_grad_norm"]) == approx((3, 4))
    assert (values(policy)[0], values(critic)[0]) == approx((-1, 1 - moved), abs=1e-4)


def test_a_shared_head_is_clipped_with_the_policy():
    optimizer, policy, head = with_critic(PLAIN, shared=True)
    give(policy, 3.0)
    give(head, 4.0)
    assert optimizer.step() == approx({"grad_norm": 5, "lr": 1e6, "critic_lr": 1e6})
    assert (values(policy)[0], values(head)[0]) == approx((0.4, 0.2), abs=1e-4)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("", [1, 0.8, 0.6, 0.4]),
        ("--critic-lr 1.8", [1.8, 1.4, 1, 0.6]),
        ("--critic-min-lr 0", [1, 0.75, 0.5, 0.25]),
        ("--critic-warmup 2", [0, 0.5, 1, 0.6]),
        ("--critic-schedule cosine", [1, 0.88284, 0.6, 0.31716]),
        ("--critic-schedule constant --decay-steps 4", [1, 1, 1, 1]),
        ("--critic-schedule constant --critic-lr 0.1", [0.1] * 4),  # below the policy's floor
    ],
)
def test_the_critics_schedule_inherits_what_it_does_not_set(line, wanted):
    optimizer, _, _ = with_critic(f"--lr 1 --min-lr 0.2 --schedule linear {line}")
    stats = [optimizer.step() for _ in range(4)]
    assert [s["lr"] for s in stats] == approx([1, 0.8, 0.6, 0.4])
    assert [s["critic_lr"] for s in stats] == approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [("", 0.95), ("--critic-weight-decay 0", 1), ("--critic-lr 0.4", 0.8), ("--critic-lr 0", 1)],
)
def test_the_critic_decays_at_its_own_rate(line, wanted):
    optimizer, policy, critic = with_critic(f"--lr 0.1 --weight-decay 0.5 {line}")
    optimizer.step()
    assert (values(policy)[0], values(critic)[0]) == approx((0.95, wanted))


def test_a_floor_that_the_critic_would_never_reach_is_refused():
    with pytest.raises(UsageError, match="--critic-schedule linear or cosine"):
        CriticOptimArgs(critic_min_lr=1e-7).over(OptimArgs(), shared=False)


def test_a_frozen_parameter_stays():
    module = layer()
    module.weight.requires_grad_(False)
    Optimizer(module, OptimArgs(lr=0.1, weight_decay=1), 1).step()
    assert values(module) == [1, 1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_moves_neither_model_nor_spoils_the_next_step(bad, capsys):
    optimizer, policy, critic = with_critic("--lr 0.1")
    give(policy, 0.5)
    give(critic, bad)
    optimizer.step()
    assert values(policy) == values(critic) == [1, 1]
    assert "Skipped optimiser step 1" in capsys.readouterr().err
    give(critic, 0.5)
    optimizer.step()
    assert values(policy) + values(critic) == approx([1, 1, 0.9, 1])


def test_ten_such_gradients_in_a_row_stop_the_run():
    module = layer()
    optimizer = Optimizer(module, OptimArgs(), 99)
    for gradient in [math.nan] * 9 + [1.0] + [math.nan] * 9:
        give(module, gradient)
        optimizer.step()
    give(module, math.nan)
    with pytest.raises(UsageError, match="not finite in 10"):
        optimizer.step()


def test_its_tensors_and_state_are_all_that_another_optimiser_needs_to_go_on():
    (first, *old), (second, *new) = (with_critic("--lr 0.1 --schedule cosine") for _ in range(2))
    for module in old:
        give(module, 0.5, -0.2)
    first.step()
    for name, tensor in second.tensors().items():
        tensor.copy_(first.tensors()[name])
    second.load_state_dict(first.state_dict())
    for module in old + new:
        give(module, -0.1, 0.3)
    assert first.step() == second.step()
    assert list(map(values, old)) == list(map(values, new))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_moments_of_matrices_are_held_in_the_optim_dtype(dtype):
    tensors = Optimizer(nn.Linear(3, 2), OptimArgs(optim_dtype=dtype), 1).tensors()
    held = [(x.dim(), x.dtype) for name, x in tensors.items() if name.startswith("adamw.")]
    assert held.count((2, getattr(torch, dtype))) == held.count((1, torch.float32)) == 2
