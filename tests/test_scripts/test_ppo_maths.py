"""PPO's formulas on cases worked by hand."""

import math

import pytest
import torch
from torch import tensor

import ppo
from data import Sample, pack
from generate import Sampling, generate
from infra.accel.compute import Compute
from infra.hf.weights import load_lm
from model import infer


def close(got, wanted):
    wanted = tensor(wanted, dtype=torch.float32)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)


def penalized(scores, lengths, stopped, **flags):
    args = ppo.Args(sampling=Sampling(max_new_tokens=100), **flags)
    return ppo.penalize(tensor(scores).float(), tensor(lengths), tensor(stopped), args)


# Scores


def test_scores_are_left_alone_by_default():
    close(penalized([2, -1], [100, 1], [False, True]), [2, -1])


@pytest.mark.parametrize(("mode", "wanted"), [("replace", -3), ("add", -1)])
def test_a_cut_off_response_is_penalised_but_not_one_that_stops_in_the_last_slot(mode, wanted):
    got = penalized([2, 2], [100, 100], [False, True], no_stop_penalty=-3, penalty_mode=mode)
    close(got, [wanted, 2])


def test_a_penalty_of_zero_still_replaces_the_score():
    close(penalized([2], [100], [False], no_stop_penalty=0), [0])


@pytest.mark.parametrize(("mode", "wanted"), [("replace", -3), ("add", -1)])
def test_a_short_response_is_penalised_once_and_its_stop_token_counts(mode, wanted):
    flags = {"no_stop_penalty": -3, "penalty_mode": mode, "min_response_len": 10}
    close(penalized([2, 2, 2], [9, 9, 10], [True, False, True], **flags), [wanted, wanted, 2])


@pytest.mark.parametrize("no_stop_penalty", [None, -3])
def test_the_graded_penalty_is_per_missing_token(no_stop_penalty):
    flags = {"min_response_len": 10, "short_penalty": 0.1, "no_stop_penalty": no_stop_penalty}
    close(penalized([2, 2, 2], [6, 10, 12], [True] * 3, **flags), [1.6, 2, 2])


def test_the_overlong_penalty_ramps_up_over_the_buffer():
    close(penalized([1] * 4, [5, 80, 90, 100], [True] * 4, overlong_buffer=20), [1, 1, 0.5, 0])
    close(penalized([1], [90], [True], overlong_buffer=20, overlong_penalty=3), [-0.5])


def test_scores_are_normalised_by_all_so_far():
    state = ppo.State(0.0)
    close(ppo.normalize(tensor([1.0, 3.0]), state), [-1, 1])
    close(ppo.normalize(tensor([5.0, 7.0]), state), [0.44721, 1.34164])


def test_equal_scores_normalise_to_zero():
    assert not ppo.normalize(torch.full((7,), 0.35), ppo.State(0.0)).any()


# Token rewards


def test_the_score_joins_the_kl_on_the_last_token():
    kl = ppo.kl_estimate(tensor([-1.0, -1.1, -2.0]), tensor([-1.2, -1.0, -2.0]), "k1")
    close(ppo.at_end(tensor([1.0]), tensor([3])) - 0.1 * kl, [-0.02, 0.01, 1])
    close(ppo.at_end(tensor([1.0, 2.0, 3.0]), tensor([2, 1, 3])), [0, 1, 2, 0, 0, 3])


@pytest.mark.parametrize(
    ("estimator", "wanted"),
    [
        ("k1", [0.5, -0.5]),
        ("k2", [0.125, 0.125]),
        ("k3", [0.10653, 0.14872]),
        ("clamped", [0.5, 0]),
    ],
)
def test_kl_estimators(estimator, wanted):
    close(ppo.kl_estimate(tensor([-1.0, -2.0]), tensor([-1.5, -1.5]), estimator), wanted)


@pytest.mark.parametrize(("kl", "wanted"), [(12, 0.200512), (5.4, 0.199744), (0, 0.199488)])
def test_the_kl_weight_adapts_by_a_clipped_relative_error(kl, wanted):
    assert ppo.adapt_kl_coeff(0.2, kl, 6, 128, 10_000) == pytest.approx(wanted, abs=1e-9)


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [("full", [0.05, 0.15, 0.5]), ("none", [0.1, 0.3, 0.5]), ("merged", [0, 0.2, 0.5])],
)
def test_entropy_rewards(mode, wanted):
    close(0.1 * ppo.entropy_reward(tensor([1.0, 3.0, 5.0]), tensor([2, 1]), mode), wanted)


@pytest.mark.parametrize(
    ("flags", "steps", "total"),
    [
        ({}, [-0.01667, -0.21667, 0.08333], -0.15),
        ({"process_scheme": "prod"}, [-0.01667, -0.27667, -0.02467], -0.318),
        ({"process_bound": 0.5}, [0.08333] * 3, 0.25),
        ({"process_scale": 3}, [-0.05, -0.65, 0.25], -0.45),
    ],
)
def test_process_rewards_are_paid_at_each_steps_end_or_all_at_the_last(flags, steps, total):
    flags = flags | {"process_reward": "a model"}
    logits, ends = tensor([0.9, 0.6, 0.8]).logit(), [2, 3, 5]
    close(ppo.process_reward(ends, logits, ppo.Args(**flags)), [0, *steps[:2], 0, steps[2]])
    terminal = ppo.Args(process_mode="terminal", **flags)
    close(ppo.process_reward(ends, logits, terminal), [0, 0, 0, 0, total])


# Advantages


def test_gae_and_its_returns():
    values = tensor([0.5, 0.4, 0.7])
    advantages = ppo.gae(tensor([-0.02, 0.01, 1]), values, tensor([3]), 1, 0.95)
    close(advantages, [0.44525, 0.595, 0.3])
    close(advantages + values, [0.94525, 0.995, 1])


def test_gae_discounts_both_the_next_value_and_the_next_advantage():
    close(ppo.gae(tensor([0.0, 1.0]), tensor([0.1, 0.4]), tensor([2]), 0.5, 0.5), [0.25, 0.6])


def test_a_score_reaches_all_of_its_response_and_none_of_its_neighbours():
    lengths = tensor([2, 1, 2])
    rewards = ppo.at_end(tensor([1.0, 7.0, 0.0]), lengths)
    close(ppo.gae(rewards, torch.zeros(5), lengths, 1, 1), [1, 1, 7, 0, 0])


def test_whitening_centres_advantages_and_keeps_the_mean_of_rewards():
    close(ppo.whiten(tensor([2.0, 4.0, 6.0])), [-1, 0, 1])
    close(ppo.whiten(tensor([2.0, 4.0, 6.0]), keep_mean=True), [3, 4, 5])


def test_whitening_takes_one_token():
    close(ppo.whiten(tensor([3.0])), [0])
    close(ppo.whiten(tensor([3.0]), keep_mean=True), [3])


# Losses


def test_the_policy_loss_clips_only_what_would_lower_it():
    logp = tensor([1.5, 1.5, 0.5, 0.5, 1]).log().requires_grad_()
    loss, clipped = ppo.policy_loss(logp, torch.zeros(5), tensor([1.0, -1, 1, -1, 1]), 0.2, 0.2)
    close(loss, [-1.2, 1.5, -0.5, 0.8, -1])
    assert clipped.tolist() == [True, False, False, True, False]
    close(torch.autograd.grad(loss.sum(), logp)[0], [0, 1.5, -0.5, 0, -1])


def test_the_upper_clip_can_differ():
    loss, _ = ppo.policy_loss(tensor([1.5, 0.5]).log(), torch.zeros(2), tensor([1, -1]), 0.2, 0.28)
    close(loss, [-1.28, 0.8])


def test_the_value_loss_gives_no_credit_beyond_the_clip():
    values = tensor([0.9, 0.1, 0.5], requires_grad=True)
    loss = ppo.value_loss(values, torch.full((3,), 0.5), torch.ones(3), 0.2)
    close(loss, [0.045, 0.405, 0.125])
    close(torch.autograd.grad(loss.sum(), values)[0], [0, -0.9, -0.5])


def test_a_huge_log_ratio_leaves_losses_and_gradients_finite():
    logp, zeros = tensor([100.0, 100, -100, -100], requires_grad=True), torch.zeros(4)
    loss = ppo.policy_loss(logp, zeros, tensor([1.0, -1, 1, -1]), 0.2, 0.2)[0]
    loss = (loss + ppo.kl_estimate(logp, zeros, "k3")).sum()
    assert loss.isfinite() and torch.autograd.grad(loss, logp)[0].isfinite().all()


@pytest.mark.parametrize(("mean", "wanted"), [("token", 2), ("sequence", 3), ("fixed", 0.5)])
def test_a_loss_is_averaged_over_the_responses_of_its_optimiser_step(mean, wanted):
    weights = ppo.loss_weights(tensor([3, 2, 1]), tensor([2, 0]), mean, 8)
    close(weights[[0, 1, 2, 5]] @ tensor([1.0, 1, 1, 5]), wanted)


def test_tokens_weigh_the_same_however_they_are_split():
    close(ppo.loss_weights(tensor([1, 3]), tensor([0, 1]), "token", 8) @ tensor([4.0, 0, 0, 0]), 1)


# What the losses are fed


def model_with_logits(folder, logits):
    """After any text, the first tokens have these logits, and the others are impossible."""
    model = load_lm(str(folder), Compute(device="cpu"), trainable=False)
    for parameter in model.parameters():
        parameter.zero_()
    model.embed_tokens.weight.fill_(100)
    model.norm.weight.fill_(1)
    model.lm_head.weight[:, 0] = -1000
    model.lm_head.weight[: len(logits), 0] = tensor(logits)
    return model


def test_sampler_policy_and_reference_all_divide_by_the_temperature(tiny_lm):
    model = model_with_logits(tiny_lm, [1.0, 0.0])
    [response] = generate(model, [[5]], Sampling(max_new_tokens=1, temperature=0.5, top_k=1))
    assert response.response == [0]
    for output in (response.output, model(pack([response]), 0.5), infer(model, [response], 9, 0.5)):
        close(output.logp, [-0.12693])


def test_entropy_is_over_the_whole_vocabulary(tiny_lm):
    model = model_with_logits(tiny_lm, [math.log(p) for p in (0.5, 0.25, 0.25)])
    [response] = generate(model, [[5]], Sampling(max_new_tokens=1, top_k=1))
    close(response.output.entropy, [1.03972])
    close(model(pack([Sample([5], [1])])).entropy, [1.03972])
