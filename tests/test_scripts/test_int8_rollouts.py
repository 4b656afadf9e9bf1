"""`--quantize rollout`: an int8 copy samples, and the update corrects for it."""

import pytest
import torch
from probes import assert_same_gradient, gradients, load, logprobs, refusal, traced
from scripts import write_lines

import grpo
import ppo


@pytest.fixture
def train(tiny_lm, tiny_rm, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "Hi"}])
    common = ("--model", tiny_lm, "--reward", tiny_rm, "--data", data, "--eval-data", data)
    sizes = "--steps 1 --batch-size 1 --group-size 4 --max-new-tokens 6 --update-epochs 1"
    return lambda script, options: traced(script, tmp_path, *common, sizes, options)


@pytest.mark.parametrize("script", [ppo, grpo])
def test_the_weight_is_the_ratio_capped_from_above_only(script):
    policy, sampler = torch.tensor([0.3, 0.01, 0.9]).log(), torch.tensor([0.2, 0.5, 0.1]).log()
    assert script.importance(policy, sampler, 2.0).tolist() == pytest.approx([1.5, 0.02, 2.0])


@pytest.mark.parametrize(
    ("script", "options"),
    [("grpo", "--advantage dr-grpo"), ("ppo", "--gae-lambda 1 --no-whiten-advantages")],
)
def test_the_gradient_is_the_importance_weighted_policy_gradient(train, tiny_lm, script, options):
    cap = 1.005  # which some of these small errors pass
    trace = train(script, f"{options} --temperature 0.7 --quantize rollout --max-importance {cap}")
    model, samples = load(tiny_lm), trace.samples()

    def own_and_samplers(samples):
        own = [logprobs(model, s["prompt_ids"], s["response_ids"], 0.7)[0] for s in samples]
        return torch.cat(own), torch.tensor([x for s in samples for x in s["logprobs"]])

    logp, logp_sampler = own_and_samplers(samples)
    ratio = (logp - logp_sampler).exp().detach()
    assert (ratio > cap).any() and (ratio < 0.995).any()
    rewards = torch.tensor([s["reward"] for s in samples])
    advantages = rewards - rewards.mean() if script == "grpo" else rewards  # the critic is at 0
    advantages = advantages.repeat_interleave(torch.tensor([len(s["logprobs"]) for s in samples]))
    (-ratio.clamp(max=cap) * advantages * logp).mean().backward()
    ours = {name: g for name, g in trace.gradients[0].items() if name != "score.weight"}
    assert_same_gradient(ours, gradients(model))

    step = trace.steps[0]
    assert step["sampler_kl"] == pytest.approx((ratio - 1 - ratio.log()).mean().item(), rel=0.01)
    assert abs(step["kl"]) < 1e-6 and step["approx_kl"] < 1e-10  # neither sees the sampler's error
    before_training = [s for s in trace.samples("eval") if s["step"] == 0]
    torch.testing.assert_close(*own_and_samplers(before_training), atol=1e-4, rtol=0)


def test_the_cap_is_refused_where_nothing_reads_it(train, capsys):
    assert "needs --quantize rollout" in refusal(capsys, train, "ppo", "--max-importance 3")
