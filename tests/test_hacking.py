"""The diffs in docs/hacking.md apply to today's scripts, and the forks compute what it says."""

import importlib
import os
import random
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from launcher import assert_same_run, torchrun
from probes import (
    assert_matches,
    assert_same_gradient,
    gradients,
    load,
    logprobs,
    set_weights,
    traced,
)
from scripts import ROOT, run, write_lines
from tiny import IM_END

from generate import Response
from infra.inputs import Setup
from infra.text.turns import join
from model import Output

FORKS = re.findall(
    r"Start from `cp (\S+) (\S+)`.*?```diff\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.S
)
NAMES = ["carry", "cispo", "simpo", "tool", "tool_ppo"]
PAIRS = [("1+1=", "2", "eleven"), ("The sky is", " blue today", " red"), ("Hi", "!", "... what?")]
LIMIT = 22  # of the tool's rollouts: some of their second generations are cut off


@pytest.fixture(scope="module", autouse=True)
def forks(tmp_path_factory):
    """Follow the page, and make the copies importable."""
    assert sorted(name for _, name, _ in FORKS) == [f"{name}.py" for name in NAMES]
    folder = tmp_path_factory.mktemp("forks")
    outside_any_repository = os.environ | {"GIT_CEILING_DIRECTORIES": str(folder.parent)}
    for script, name, diff in FORKS:
        shutil.copy(ROOT / script, folder / name)
        command = ["git", "apply"]
        subprocess.run(
            command, input=diff.encode(), cwd=folder, env=outside_any_repository, check=True
        )
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        yield


@pytest.fixture(scope="module")
def options(tiny_lm, tmp_path_factory):
    """Each fork's model and flags. The tool's model has half learnt to call the calculator."""
    folder, rng = tmp_path_factory.mktemp("inputs"), random.Random(0)
    reward = folder / "reward.py"
    reward.write_text(
        "def reward(completion_ids, **_): return [sum(i) % 7 for i in completion_ids]"
    )
    pairs = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in PAIRS]
    prompts = write_lines(folder / "prompts.jsonl", [{"prompt": p} for p in ("A:", "BB:", "CCC:")])
    lessons = [
        {"prompt": rng.choice(["A:", "BB:", "CCC:"]), "completion": text}
        for a, b in [(2, 3), (7, 5), (12, 4), (9, 9)] * 4
        for text in (f"<calc>{a}+{b}</calc>={a + b} ok", f"<calc>{a}*{b}</calc>={a * b} good", "no")
    ]
    lessons = write_lines(folder / "lessons.jsonl", lessons)
    sft = "--steps 70 --batch-size 8 --lr 2e-2 --device cpu --out-dir", folder / "sft"
    run("sft", "--model", tiny_lm, "--data", lessons, *sft)
    common = "--batch-size 3 --micro-batch-tokens 60 --lr 1e-3 --data"
    rl = prompts, "--reward", reward, "--group-size 4 --log-samples 99 --eval-data", prompts
    tool = folder / "sft/final", common, *rl, f"--max-new-tokens {LIMIT} --update-epochs 2"
    return {
        "simpo": (tiny_lm, common, write_lines(folder / "pairs.jsonl", pairs)),
        "cispo": (tiny_lm, common, *rl, "--max-new-tokens 5 --clip-high 0.1 --eval-group-size 2"),
        "tool": (*tool, "--eval-group-size 2"),
        "tool_ppo": (*tool, "--critic policy"),
        "carry": (*tool[:-1], "--max-new-tokens 40 --lr 1e-2 --kl-coeff 0 --max-importance 1.2"),
    }


def test_simpo_equals_trl_and_loads_no_reference(options, tiny_lm, tmp_path):
    cpo = pytest.importorskip("trl.experimental.cpo")
    with mock.patch.object(Setup, "load_reference", side_effect=AssertionError):
        flags = "--steps 1 --beta 2.5 --target-margin 0.7"
        trace = traced("simpo", tmp_path, "--model", *options["simpo"], flags)
    model = load(tiny_lm)
    means = [
        torch.stack(
            [logprobs(model, p[0].encode(), [*p[side].encode(), IM_END])[0].mean() for p in PAIRS]
        )
        for side in (1, 2)
    ]
    settings = {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 0.7, "label_smoothing": 0.0}
    trainer = SimpleNamespace(alpha=0.0, accelerator=SimpleNamespace(device="cpu"), **settings)
    losses, chosen, rejected = cpo.CPOTrainer.cpo_loss(trainer, *means)
    assert_matches(trace, model, losses.mean())
    assert trace.steps[0]["accuracy"] == pytest.approx((chosen > rejected).float().mean().item())


def test_cispo_equals_trl_on_policy_and_then_off_policy(tiny_lm, tmp_path):
    from test_scripts.test_against_trl import sample_and_replay  # skips without TRL

    flags = ["--kl-coeff 0 --clip-high 0.1 --lr 2e-3"]
    config = {"loss_type": "cispo", "epsilon_high": 1.1, "num_iterations": 2}
    config["reward_weights"] = [100.0]  # turns TRL's 1e-4, beside the std, into our 1e-6
    trace, trainer, rows = sample_and_replay("GRPO", tiny_lm, tmp_path, flags, config, "cispo")
    batch, losses = trainer._generate_and_score_completions(rows), []
    for weights, ours in zip(trace.weights, trace.gradients, strict=True):
        set_weights(trainer.model, weights)
        trainer.model.zero_grad()
        losses.append(trainer.compute_loss(trainer.model, batch))
        losses[-1].backward()
        assert_same_gradient(ours, gradients(trainer.model))
    assert trace.steps[0]["loss"] == pytest.approx(sum(losses).item() / 2, rel=1e-4, abs=1e-5)
    assert 0 < trace.steps[0]["clip_fraction"] < 0.5


def sampled(ids):
    """From the text alone: which tokens are the policy's own. The tool's must be right."""
    before, call, after = bytes(min(token, 255) for token in ids).partition(b"</calc>")
    result = b""
    if call:
        found = re.search(rb"<calc>(\d+)([+*])(\d+)$", before)
        a, sign, b = found.groups() if found else (0, None, 0)
        value = {b"+": int(a) + int(b), b"*": int(a) * int(b), None: "error"}[sign]
        result = f"={value}".encode()[: len(after)]
        assert after.startswith(result)
    own = [True] * len(before + call) + [False] * len(result)
    return torch.tensor(own + [True] * (len(ids) - len(own)))


def test_the_tools_tokens_are_read_but_not_trained_on(options, tmp_path):
    trace = traced(
        "tool", tmp_path, "--model", *options["tool"], "--steps 1 --group-size 8 --temperature 0.8"
    )
    model, samples = load(options["tool"][0]), trace.samples()
    rewards = torch.tensor([s["reward"] for s in samples]).view(3, -1)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    terms, kinds = [], set()
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        ids, own = sample["response_ids"], sampled(sample["response_ids"])
        logp = logprobs(model, sample["prompt_ids"], ids, 0.8)[0][own]  # one pass over all parts
        assert sample["logprobs"] == pytest.approx(logp.tolist(), abs=1e-4)
        assert sample.get("trained", [True] * len(ids)) == own.tolist() and len(ids) <= LIMIT
        terms.append(-advantage * (logp - logp.detach()).exp())
        kinds.add(("no call" if own.all() else "call", ids[-1] == IM_END))
    assert kinds >= {("no call", True), ("call", True), ("call", False)}
    assert any(re.search(r"</calc>=\d", sample["response"]) for sample in samples)
    torch.cat(terms).mean().backward()  # the KL has no gradient yet
    assert_same_gradient(trace.gradients[0], gradients(model))
    cut_off = [sample["response_ids"][-1] != IM_END for sample in samples]
    assert trace.steps[0]["cut_off"] == pytest.approx(sum(cut_off) / len(samples))
    assert not all(sampled(sample["response_ids"]).all() for sample in trace.samples("eval"))
    assert any("trained" in sample for sample in trace.samples("eval"))


def test_ppo_discounts_over_the_policys_own_tokens(options, tmp_path):
    flags = "--steps 1 --gamma 0.9 --gae-lambda 1 --no-whiten-advantages"
    trace = traced("tool_ppo", tmp_path, "--model", *options["tool_ppo"], flags)
    model, terms = load(options["tool"][0]), []
    for sample in trace.samples():
        ids = sample["response_ids"]
        logp = logprobs(model, sample["prompt_ids"], ids)[0][sampled(ids)]
        terms.append(-sample["reward"] * 0.9 ** torch.arange(len(logp)).flip(0) * logp)
    torch.cat(terms).mean().backward()  # values and KL are still 0
    assert_same_gradient(trace.gradients[0], gradients(model))
    for split in "train", "eval":
        assert not all(sampled(sample["response_ids"]).all() for sample in trace.samples(split))


def test_a_step_that_the_tool_ends_is_paid_at_the_call(options, tiny_rm, tmp_path):
    fork = importlib.import_module("tool_ppo")
    flags = "--steps 1 --step-separator = --process-reward", tiny_rm
    with mock.patch.object(fork, "process_reward", wraps=fork.process_reward) as paid:
        trace = traced("tool_ppo", tmp_path, "--model", *options["tool_ppo"], *flags)
    checked = 0
    for sample, call in zip(trace.samples(), paid.call_args_list, strict=True):
        ends, own = call.args[0], sampled(sample["response_ids"])
        assert ends[-1] == own.sum()
        if found := re.match(r"<calc>\d+[+*]\d+</calc>(?==\d)", sample["response"]):
            assert ends[0] == found.end()
            checked += 1
    assert checked


def test_a_step_in_which_nothing_calls_the_tool_is_one_of_grpo(options, tiny_lm, tmp_path):
    flags = "--model", tiny_lm, *options["tool"][1:], "--steps 1 --max-new-tokens 4"
    ours, theirs = (traced(script, tmp_path, *flags) for script in ("tool", "grpo"))
    assert ours.samples() == theirs.samples()


def test_carried_tokens_are_weighted_by_how_much_likelier_they_have_become(options, tmp_path):
    trace = traced("carry", tmp_path, "--model", *options["carry"], "--steps 2")
    model, samples = load(options["carry"][0]), [s for s in trace.samples() if s["step"] == 2]
    set_weights(model, trace.weights[1])
    rewards = torch.tensor([s["reward"] for s in samples]).view(3, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    terms, mixed = [], 0
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        ids = sample["response_ids"]
        assert ids[-1] == IM_END or len(ids) == 40
        logp = logprobs(model, sample["prompt_ids"], ids)[0]
        ratio = (logp.detach() - torch.tensor(sample["logprobs"])).exp()
        mixed += abs(ratio[0] - 1) > 0.01 and abs(ratio[-1] - 1) < 1e-4
        terms.append(-advantage * ratio.clamp(max=1.2) * logp)
    torch.cat(terms).mean().backward()
    assert mixed
    assert_same_gradient(trace.gradients[1], gradients(model))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_carries_stragglers_resumes_exactly(options, tmp_path, ranks):
    flags = "--model", *options["carry"], "--device cpu --schedule constant --resume --out-dir"
    for name, steps in ("whole", 3), ("cut", 1), ("cut", 3):
        words = "carry", *flags, tmp_path / name, "--steps", steps
        run(*words) if ranks == 1 else torchrun(ranks, *words).succeeded()
    whole, cut = (tmp_path / name / "final/model.safetensors" for name in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes()


@pytest.mark.parametrize("fork", NAMES[1:])
def test_two_ranks_train_a_fork_as_one_process_does(fork, options, tmp_path):
    flags = "--model", *options[fork], "--steps 2 --adam-eps 1e-4 --device cpu --out-dir"
    run(fork, *flags, tmp_path / "one")
    torchrun(2, fork, *flags, tmp_path / "two").succeeded()
    assert_same_run(tmp_path / "two", tmp_path / "one", options[fork][0])


def response(prompt, ids, stopped=True):
    numbers = torch.tensor(ids).float()
    return Response(prompt, ids, output=Output(-numbers, numbers, 2 * numbers), stopped=stopped)


@pytest.mark.parametrize("limit", range(2, 10))
def test_joined_turns_keep_each_sampled_token_beside_its_output_at_any_limit(limit):
    two = join(response([1], [2, 3]), response([1, 2, 3, 40, 50], [6]), 99)
    three = join(two, response([1, 2, 3, 40, 50, 6, 70], [8, 9]), limit)
    tokens = [2, 3, 40, 50, 6, 70, 8, 9][:limit]
    assert (three.prompt, three.response, three.stopped) == ([1], tokens, limit >= 8)
    assert three.trained == [token < 10 for token in tokens]
    own = [token for token in tokens if token < 10]
    assert [x.tolist() for x in three.output] == [x.tolist() for x in response([1], own).output]


def test_a_second_turn_that_saw_other_tokens_is_refused():
    with pytest.raises(ValueError, match="must begin with"):
        join(response([1], [2, 3]), response([1, 23, 4], [5]), 99)
