"""ppo.py as a user runs it, against a naive PPO on transformers."""

import copy
import itertools
import json
import math
import re
import shutil
import statistics
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file
from scripts import command, evaluations, read_lines, run, steps, write_lines
from tiny import edit_json, make_model

import ppo
from generate import Engine
from infra.hf import weights

STOP, LIMIT, SEPARATOR = ord("."), 8, ","
PROMPTS = ["a", "The end", "b, c", "Once more:"]
REWARDS = """
def reward(completions, **columns):
    return [text.count("a") - text.count("b") / 2 + len(text) / 10 for text in completions]

def some(prompts, completions, **columns):
    return [None if p == "a" else s for p, s in zip(prompts, reward(completions))]

def none(completions, **columns):
    return [None] * len(completions)

def first(completions, **columns):
    return [float(text.startswith("a")) for text in completions]

def patchy(completions, **columns):
    return [None if text.startswith("b") else float("a" in text[:2]) for text in completions]

def broken(completions, **columns):
    return [1 / 0]
"""


def talker(folder, seed):
    """A random model that writes mostly `abc,.`, so that responses have steps and often stop."""
    make_model(folder, seed=seed, num_hidden_layers=1)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 4
    tensors["lm_head.weight"][:, 0] = 0
    tensors["lm_head.weight"][list(b"abc,."), 0] = 2
    tensors["lm_head.weight"][list(b"abc,."), 1:] /= 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("ppo")
    (root / "rules.py").write_text(REWARDS)
    return SimpleNamespace(
        policy=talker(root / "policy", 0),
        reference=talker(root / "reference", 1),
        judge=make_model(root / "judge", "reward", seed=2, num_hidden_layers=1),
        other=make_model(root / "other", "reward", seed=3, num_hidden_layers=1),
        data=write_lines(root / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS]),
        rules=root / "rules.py",
    )


def settings(files, **changes):
    """Flags by name. A value such as "{judge}" names one of `files`."""
    flags = {
        "model": "{policy}",
        "ref_model": "{reference}",
        "data": "{data}",
        "reward": "{rules}",
        "device": "cpu",
        "steps": 2,
        "batch_size": 3,
        "group_size": 2,
        "max_new_tokens": LIMIT,
        "stop_ids": STOP,
        "temperature": 0.8,
        "log_samples": 99,
        "lr": 0.05,
        "adam_eps": 0.1,  # so that a step shows the gradient's size, and not only its sign
        "clip": 0.1,
        "value_clip": 0.03,
    } | changes
    named = {k: v.format(**vars(files)) if isinstance(v, str) else v for k, v in flags.items()}
    return {name: value for name, value in named.items() if value is not None}


def spelled(flags):
    line = []
    for name, value in flags.items():
        line.append(f"--{'no-' * (value is False)}{name.replace('_', '-')}")
        line += [] if isinstance(value, bool) else [str(value)]
    return line


@pytest.fixture
def train(files, tmp_path):
    def train(**changes):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        run("ppo", *spelled(settings(files, **changes)), "--out-dir", out)
        return out

    return train


def samples(out, split="train"):
    return [line for line in read_lines(out / "samples.jsonl") if line["split"] == split]


def final(out):
    return load_file(out / "final" / "model.safetensors")


# The naive implementation: one sequence at a time, plain logits, Python floats and torch's AdamW.

DEFAULTS = {
    "critic": "shared",
    "update_epochs": 2,
    "gamma": 1.0,
    "gae_lambda": 0.95,
    "whiten_advantages": True,
    "value_coeff": 0.1,
    "entropy_coeff": 0.0,
    "loss_mean": "token",
    "kl_coeff": 0.05,
    "kl_estimator": "k1",
    "maxent_coeff": 0.0,
    "maxent_mode": "full",
    "min_response_len": 0,
    "short_penalty": 0.0,
    "process_scale": 1.0,
    "process_bound": 1.0,
    "max_grad_norm": 1.0,
}
KL = {
    "k1": lambda d: d,
    "k2": lambda d: d * d / 2,
    "k3": lambda d: math.exp(-d) - 1 + d,
    "clamped": lambda d: max(d, 0),
}


def lm(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def whitened(lists, keep_mean=False):
    flat = [x for own in lists for x in own]
    mean, std = statistics.fmean(flat), math.sqrt(statistics.variance(flat) + 1e-8)
    return [[(x - mean) / std + mean * keep_mean for x in own] for own in lists]


class Naive:
    def __init__(self, flags):
        f = self.f = defaultdict(lambda: None, DEFAULTS | flags)
        self.policy, self.reference = lm(f["model"]), lm(f["ref_model"] or f["model"])
        self.process = f["process_reward"] and classifier(f["process_reward"])
        self.beta, self.scores, self.value_clips = f["kl_coeff"], [], 0
        if f["critic"] in ("shared", "policy"):
            shared = f["critic"] == "shared"
            self.trunk = self.policy.model if shared else copy.deepcopy(self.policy.model)
            self.head = torch.zeros(1, 32, requires_grad=True)
        else:
            critic = classifier(f["reward"] if f["critic"] == "reward" else f["critic"])
            self.trunk, self.head = critic.model, critic.score.weight
        own, critic = list(self.policy.parameters()), [self.head]
        if self.trunk is self.policy.model:
            self.clipped = {"grad_norm": own + critic}
        else:
            critic += self.trunk.parameters()
            self.clipped = {"grad_norm": own, "critic_grad_norm": critic}
        groups = [{"params": own}, {"params": critic, "lr": f["critic_lr"] or f["lr"]}]
        self.adamw = torch.optim.AdamW(groups, f["lr"], eps=f["adam_eps"], weight_decay=0)

    def read(self, model, s):
        """Log-probabilities and entropies of a sample's response tokens."""
        ids = torch.tensor([s["prompt_ids"] + s["response_ids"]])
        logits = model(ids).logits[0, len(s["prompt_ids"]) - 1 : -1]
        logp = (logits / (self.f["temperature"] or 1)).log_softmax(-1)
        return logp[range(len(logp)), s["response_ids"]], -(logp.exp() * logp).sum(-1)

    def values(self, s):
        hidden = self.trunk(torch.tensor([s["prompt_ids"] + s["response_ids"]])).last_hidden_state
        return hidden[0, len(s["prompt_ids"]) - 1 : -1] @ self.head[0]

    def score(self, s):
        f, score, length = self.f, s["reward"], len(s["response_ids"])
        short = length < f["min_response_len"] and not f["short_penalty"]
        if f["no_stop_penalty"] is not None and (s["response_ids"][-1] != STOP or short):
            score = f["no_stop_penalty"] + score * (f["penalty_mode"] == "add")
        score -= f["short_penalty"] * max(0, f["min_response_len"] - length)
        if buffer := f["overlong_buffer"]:
            score -= f["overlong_penalty"] * max(0, length - (LIMIT - buffer)) / buffer
        return score

    def step_rewards(self, s):
        f, ids = self.f, s["response_ids"]
        ends = [t for t, token in enumerate(ids) if token == ord(SEPARATOR) or t == len(ids) - 1]
        hidden = self.process.model(torch.tensor([s["prompt_ids"] + ids])).last_hidden_state
        z = self.process.score(hidden)[0, len(s["prompt_ids"]) :, 0]
        rewards, lowest, q = [0.0] * len(ids), f["process_bound"], 1.0
        for t in ends:
            q = z[t].sigmoid().item() * (q if f["process_scheme"] == "prod" else 1)
            earned = f["process_scale"] * (min(lowest, q) - lowest + 0.25 / len(ends))
            rewards[-1 if f["process_mode"] == "terminal" else t] += earned
            lowest = min(lowest, q)
        return rewards

    def trained_on(self, batch, log):
        """Those of a step's samples that have a score, and that dynamic sampling keeps."""
        size, wanted = self.f["group_size"], self.f["batch_size"]
        groups = [batch[i : i + size] for i in range(0, len(batch), size)]
        groups = [[s for s in group if s["reward"] is not None] for group in groups]
        if self.f["dynamic_sampling"]:
            varies = [statistics.pvariance([s["reward"] for s in g] or [0]) > 1e-6 for g in groups]
            assert sum(varies[:-wanted]) < wanted <= sum(varies)  # no draw too many or too few
            log["draws"].append(len(groups) / wanted)
            log["no_signal"] += [not x for x in varies]
            groups = list(itertools.compress(groups, varies))[:wanted]
        assert len(groups) == wanted
        return [s for group in groups for s in group]

    @torch.no_grad()
    def rollout(self, batch, scored, log):
        f = self.f
        for s in batch:
            s["old"], s["entropy"] = self.read(self.policy, s)
            assert s["logprobs"] == approx(s["old"].tolist(), abs=1e-4)
            s["values"] = self.values(s)
            gaps = s["old"] - self.read(self.reference, s)[0]
            s["kl"] = [KL[f["kl_estimator"]](d) for d in gaps.tolist()]
            log["entropy"] += s["entropy"].tolist()
            log["response_len"].append(len(s["old"]))
        log["reward"] += [s["reward"] for s in batch if s["reward"] is not None]
        if self.beta:
            log["kl"] += [k for s in scored for k in s["kl"]]

        scores = [self.score(s) for s in scored]
        if f["normalize_reward"]:
            self.scores += scores
            mean, std = statistics.fmean(self.scores), statistics.pstdev(self.scores)
            scores = [(score - mean) / (std + 1e-8) for score in scores]
        if limit := f["reward_clip"]:
            assert min(map(abs, scores)) < limit < max(map(abs, scores))
            scores = [max(-limit, min(limit, score)) for score in scores]

        rewards = []
        for s, score in zip(scored, scores, strict=True):
            h, n = s["entropy"].tolist(), len(s["kl"])
            bonus = {"full": [x / n for x in h], "none": h, "merged": [0] * (n - 1) + [sum(h) / n]}
            bonus["sampled"] = [-logp for logp in s["old"].tolist()]
            extra = self.step_rewards(s) if self.process else [0] * n
            parts = zip(s["kl"], bonus[f["maxent_mode"]], extra, strict=True)
            rewards.append([-self.beta * k + f["maxent_coeff"] * b + e for k, b, e in parts])
            rewards[-1][-1] += score
        if f["whiten_rewards"]:
            rewards = whitened(rewards, keep_mean=True)

        advantages, decay = [], f["gamma"] * f["gae_lambda"]
        for s, r in zip(scored, rewards, strict=True):
            v, ts = [*s["values"].tolist(), 0.0], range(len(r))
            deltas = [r[t] + f["gamma"] * v[t + 1] - v[t] for t in ts]
            advantages.append([sum(decay**i * d for i, d in enumerate(deltas[t:])) for t in ts])
            s["returns"] = torch.tensor(advantages[-1]) + s["values"]
        if f["whiten_advantages"]:
            advantages = whitened(advantages)
        for s, own in zip(scored, advantages, strict=True):
            s["advantages"] = torch.tensor(own)

        if f["kl_target"]:
            log["kl_coeff"].append(self.beta)
            error = statistics.fmean(sum(s["kl"]) for s in scored) / f["kl_target"] - 1
            self.beta *= 1 + max(-0.2, min(0.2, error)) * len(scored) / f["kl_horizon"]

    def update(self, minibatch, log):
        f, terms = self.f, []
        for s in minibatch:
            (logp, entropy), v, a = self.read(self.policy, s), self.values(s), s["advantages"]
            ratio = (logp - s["old"]).exp()
            bounded = ratio.clamp(1 - f["clip"], 1 + (f["clip_high"] or f["clip"]))
            pg = torch.max(-a * ratio, -a * bounded)
            near = v.clamp(s["values"] - f["value_clip"], s["values"] + f["value_clip"])
            vf = torch.max((v - s["returns"]) ** 2, (near - s["returns"]) ** 2) / 2
            terms.append(pg + f["value_coeff"] * vf - f["entropy_coeff"] * entropy)
            log["policy_loss"] += pg.tolist()
            log["value_loss"] += vf.tolist()
            log["clip_fraction"] += (-a * bounded > -a * ratio).tolist()
            log["approx_kl"] += ((logp - s["old"]) ** 2 / 2).tolist()
            self.value_clips += (vf > (v - s["returns"]) ** 2 / 2).sum().item()
        loss = {
            "token": torch.cat(terms).mean(),
            "sequence": torch.stack([own.mean() for own in terms]).mean(),
            "fixed": torch.cat(terms).sum() / (len(terms) * LIMIT),
        }[f["loss_mean"]]
        self.adamw.zero_grad()
        loss.backward()
        log["loss"].append(loss.item())
        for name, parameters in self.clipped.items():
            log[name].append(torch.nn.utils.clip_grad_norm_(parameters, f["max_grad_norm"]).item())
        self.adamw.step()

    def check(self, out, minibatches=None):
        """Train on a run's samples, and require its metrics and its final weights."""
        assert len(steps(out)) == self.f["steps"]
        for line in steps(out):
            drawn, log = [s for s in samples(out) if s["step"] == line["step"]], defaultdict(list)
            batch = self.trained_on(drawn, log)
            self.rollout(drawn, batch, log)
            for _ in range(self.f["update_epochs"]):
                left = set(range(len(batch)))
                while left:
                    rows = set(next(minibatches) if minibatches else left)
                    assert rows <= left
                    assert len(rows) == min(len(left), self.f["minibatch_size"] or len(left))
                    self.update([batch[i] for i in rows], log)
                    left -= rows
            wanted = {name: statistics.fmean(values) for name, values in log.items()}
            assert {name: line[name] for name in wanted} == approx(wanted, rel=1e-4, abs=1e-5)
        torch.testing.assert_close(final(out), dict(self.policy.state_dict()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("budget", "group_size"), [(1, 2), (20, 3), (2048, 2)])
@pytest.mark.parametrize("critic", ["shared", "policy", "reward", "{other}"])
def test_training_equals_naive_ppo_for_any_critic_and_budget(
    files, train, critic, budget, group_size
):
    flags = {"critic": critic, "micro_batch_tokens": budget, "group_size": group_size}
    flags |= {"reward": "{judge}"} if critic == "reward" else {}
    out, naive = train(**flags), Naive(settings(files, **flags))
    naive.check(out)
    assert naive.value_clips and any(line["clip_fraction"] for line in steps(out))
    assert len({len(s["response_ids"]) for s in samples(out)}) > 2


PROCESS = {"process_reward": "{other}", "step_separator": SEPARATOR}
CASES = {
    "every reward stage": PROCESS
    | {"no_stop_penalty": -1, "min_response_len": 3, "overlong_buffer": 4, "overlong_penalty": 0.7}
    | {"normalize_reward": True, "reward_clip": 0.75, "maxent_coeff": 0.2, "whiten_rewards": True}
    | {"kl_target": 1e-3, "kl_horizon": 4, "kl_estimator": "k3", "gamma": 0.9, "gae_lambda": 0.8},
    "every stage in its other form": PROCESS
    | {"process_mode": "terminal", "process_scheme": "prod", "process_scale": 2}
    | {"process_bound": 0.6, "no_stop_penalty": -1, "penalty_mode": "add", "min_response_len": 4}
    | {"short_penalty": 0.3, "maxent_coeff": 0.2, "maxent_mode": "merged", "kl_estimator": "k2"},
    "every weight and clip of the loss": {"clip_high": 0.02, "value_coeff": 0.7, "critic_lr": 0.01}
    | {"entropy_coeff": 0.3, "loss_mean": "sequence", "update_epochs": 3, "max_grad_norm": 0.5}
    | {"kl_coeff": 0.4, "kl_target": 3.5, "kl_horizon": 8},
    "raw advantages": {"whiten_advantages": False, "loss_mean": "fixed", "update_epochs": 1}
    | {"maxent_coeff": 0.2, "maxent_mode": "none", "kl_estimator": "clamped"},
    "the initial policy as reference": {"ref_model": None, "kl_coeff": 0.5, "group_size": 1},
    "no reference": {"ref_model": None, "kl_coeff": 0},
    "a sampled entropy bonus": {"maxent_coeff": 0.2, "maxent_mode": "sampled"},
    "greedy responses": {"temperature": 0},
    "filtered sampling": {"top_k": 3, "top_p": 0.9, "repetition_penalty": 1.3, "min_new_tokens": 3},
    "unscored responses": {"reward": "{rules}:some", "batch_size": 4, "min_new_tokens": 2}
    | {"whiten_rewards": True, "normalize_reward": True, "maxent_coeff": 0.2},
}


@pytest.mark.parametrize("case", CASES)
def test_training_equals_naive_ppo_with(files, train, case):
    Naive(settings(files, **CASES[case])).check(train(**CASES[case]))


@pytest.mark.parametrize(("reward", "critic"), [("first", "shared"), ("patchy", "policy")])
def test_dynamic_sampling_trains_both_models_on_the_kept_groups(files, train, reward, critic):
    flags = {"dynamic_sampling": True, "reward": "{rules}:" + reward, "critic": critic}
    flags |= {"group_size": 3, "normalize_reward": True, "kl_target": 1, "kl_horizon": 4}
    out = train(**flags)
    Naive(settings(files, **flags)).check(out)
    assert any(line["draws"] > 1 for line in steps(out))
    assert any(s["reward"] is None for s in samples(out)) == (reward == "patchy")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"reward": "{rules}:none", "max_draws": 2}, "after 2 draws only 0 of 3 groups"),
        ({"reward": None, **PROCESS}, "goes by the outcome reward; give a --reward"),
        ({"group_size": 1}, "--group-size 1 leaves nothing to compare"),
        ({"temperature": 0}, "all equal"),
    ],
)
def test_dynamic_sampling_that_cannot_fill_a_batch_says_why(train, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        train(dynamic_sampling=True, **flags)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("reward", ["{rules}", "{rules}:some"])
def test_each_epoch_reshuffles_and_steps_once_per_minibatch(files, train, monkeypatch, reward):
    taken, original = [], ppo.micro_batches

    def spy(responses, budget, device, rows):
        taken.append(rows)
        return original(responses, budget, device, rows)

    monkeypatch.setattr(ppo, "micro_batches", spy)
    flags = {"reward": reward, "batch_size": 4, "minibatch_size": 5, "micro_batch_tokens": 20}
    out, minibatches = train(**flags), iter(taken)
    Naive(settings(files, **flags)).check(out, minibatches)
    assert len(taken) == 8 and next(minibatches, None) is None
    assert set(taken[0]) != set(taken[2]) or set(taken[4]) != set(taken[6])


def test_the_schedule_spans_every_minibatch_of_the_run(train):
    out = train(minibatch_size=4, schedule="linear", lr=0.008)  # 8 optimiser steps
    assert [line["lr"] for line in steps(out)] == approx([0.0065, 0.0025])


def test_a_reward_that_never_applies_ends_the_run(train, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(reward="{rules}:none", no_stop_penalty=-1, max_new_tokens=2)
    assert "returned None for all responses of 20 batches in a row" in capsys.readouterr().err


def test_beside_a_process_reward_an_unknown_outcome_is_a_quarter(train):
    assert {s["reward"] for s in samples(train(reward=None, steps=1, **PROCESS))} == {0.25}


def test_ppo_teaches_a_tiny_model_to_start_with_the_rewarded_letter(train):
    flags = {"steps": 20, "batch_size": 4, "group_size": 8, "max_new_tokens": 2, "clip": None}
    out = train(reward="{rules}:first", ref_model=None, lr=5e-3, adam_eps=None, **flags)
    assert steps(out)[0]["reward"] < 0.6 and steps(out)[-1]["reward"] > 0.9


# What must not change training


def assert_same_training(a, b):
    assert [s["response_ids"] for s in samples(a)] == [s["response_ids"] for s in samples(b)]
    for name in ("loss", "grad_norm", "kl"):
        assert [x[name] for x in steps(a)] == approx([x[name] for x in steps(b)], 1e-4, 1e-5)
    torch.testing.assert_close(final(a), final(b), atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [1, 5])
def test_the_rollout_batch_size_caps_generation_and_changes_nothing(train, monkeypatch, size):
    flags, counts, step = {"minibatch_size": 4, "eval_data": "{data}"}, [], Engine.step

    def spy(engine):
        ended = step(engine)
        counts.append(len(engine.running) + len(ended))
        assert engine.max_tokens == 700
        return ended

    whole = train(**flags)
    monkeypatch.setattr(Engine, "step", spy)
    split = train(rollout_batch_size=size, micro_batch_tokens=700, **flags)
    assert max(counts) == size
    assert_same_training(whole, split)
    first, second = ([s["response_ids"] for s in samples(out, "eval")] for out in (whole, split))
    assert first == second


def test_evaluating_changes_no_training(train):
    flags = {"steps": 3, "minibatch_size": 4, "normalize_reward": True, "kl_target": 1}
    evaluated = train(eval_data="{data}", eval_every=2, eval_temperature=1.5, **flags)
    assert [line["step"] for line in evaluations(evaluated)] == [0, 2, 3]
    assert_same_training(train(**flags), evaluated)


def test_the_seed_decides_the_responses(train):
    a, b, c = (samples(train(steps=1, shuffle=False, seed=seed)) for seed in (0, 0, 1))
    assert a == b != c


@pytest.mark.parametrize(("given", "used"), [(None, 0.8), (1.5, 1.5), (0, 1)])
def test_evaluation_has_its_own_temperature(files, train, given, used):
    out, model = train(steps=0, eval_data="{data}", eval_temperature=given), lm(files.policy)
    assert len(samples(out, "eval")) == len(PROMPTS) and not steps(out)
    for s in samples(out, "eval"):
        ids = torch.tensor([s["prompt_ids"] + s["response_ids"]])
        logp = (model(ids).logits[0, len(s["prompt_ids"]) - 1 : -1] / used).log_softmax(-1)
        assert s["logprobs"] == approx(logp[range(len(logp)), s["response_ids"]].tolist(), abs=1e-4)
        assert given != 0 or s["response_ids"] == logp.argmax(-1).tolist()


# The run's files


@pytest.mark.parametrize(("given", "logged"), [(None, 4), (0, 0), (5, 5)])
def test_a_run_writes_its_metrics_samples_and_model(train, given, logged):
    out = train(eval_data="{data}", log_samples=given)
    assert [line["step"] for line in steps(out)] == [1, 2]
    names = "seconds loss grad_norm lr reward kl entropy response_len".split()
    assert all(math.isfinite(line[name]) for line in steps(out) for name in names)
    assert [s["step"] for s in samples(out)] == [1] * logged + [2] * logged
    assert [(line["step"], line["eval/rows"]) for line in evaluations(out)] == [(0, 4), (2, 4)]
    for line in evaluations(out):
        own = [s for s in samples(out, "eval") if s["step"] == line["step"]]
        assert [s["prompt"] for s in own] == PROMPTS
        assert line["eval/reward"] == approx(statistics.fmean(s["reward"] for s in own))
    assert json.loads((out / "config.json").read_text())["clip"] == 0.1

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "final")
    assert tokenizer.chat_template
    for s in read_lines(out / "samples.jsonl"):
        text = s["response"]
        assert tokenizer.encode(s["prompt"]) == s["prompt_ids"]
        assert tokenizer.decode(s["response_ids"], skip_special_tokens=True) == text
        assert len(s["logprobs"]) == len(s["response_ids"])
        assert s["reward"] == approx(text.count("a") - text.count("b") / 2 + len(text) / 10)
    loader = transformers.AutoModelForCausalLM
    _, report = loader.from_pretrained(out / "final", output_loading_info=True)
    assert not any(report.values())


def test_a_reward_model_scores_the_last_sampled_token(files, train):
    judge = classifier(files.judge)
    for s in samples(train(reward="{judge}", steps=1)):
        wanted = judge(torch.tensor([s["prompt_ids"] + s["response_ids"]])).logits.item()
        assert s["reward"] == approx(wanted, abs=1e-4)


# Kernels, precision and imports


def test_the_triton_kernels_train_as_their_twins_do_and_no_peer_is_imported(files, train, tmp_path):
    pytest.importorskip("triton")
    flags, out = {"steps": 1, "entropy_coeff": 0.3, "reward": "{judge}"}, tmp_path / "triton"
    line = spelled(settings(files, kernels="triton", **flags))
    done = command(
        "ppo", *line, "--out-dir", out, TRITON_INTERPRET="1", PYTHONPROFILEIMPORTTIME="1"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert_same_training(out, train(kernels="torch", **flags))
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert {"torch", "triton"} <= imported
    assert not imported & {"transformers", "trl", "datasets", "accelerate"}


@pytest.mark.parametrize("critic", ["shared", "policy"])
def test_bfloat16_keeps_float32_weights_that_small_steps_move(files, train, critic):
    types = {"dtype": "bfloat16", "export_dtype": "float32"}
    out = train(critic=critic, ref_model=None, lr=1e-6, adam_eps=None, steps=1, **types)
    [line], start = steps(out), load_file(files.policy / "model.safetensors")
    assert abs(line["kl"]) < 0.02 and line["approx_kl"] < 1e-3 and line["grad_norm"] > 0
    name = "model.layers.0.mlp.up_proj.weight"
    assert (final(out)[name] - start[name]).abs().median().item() == approx(2e-6, rel=0.1)


# Bad input


@pytest.fixture
def refusal(train, capsys, monkeypatch):
    def refusal(early=True, **flags):
        if early:
            monkeypatch.setattr(weights, "_fill", lambda *_: pytest.fail("weights were loaded"))
        with pytest.raises(SystemExit) as stop:
            train(**flags)
        text = capsys.readouterr().err
        assert stop.value.code == 2 and "Traceback" not in text
        [message] = re.findall(r"^error: .*", text, re.MULTILINE)
        return message

    return refusal


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"kl_coeff": 0}, "--ref-model"),
        ({"kl_coeff": 0, "ref_model": None, "kl_target": 1}, "--kl-target"),
        ({"min_response_len": 3}, "--short-penalty or --no-stop-penalty"),
        ({"short_penalty": 1}, "--min-response-len"),
        ({"overlong_buffer": LIMIT + 1}, "--overlong-buffer"),
        ({"min_new_tokens": LIMIT + 1}, "--min-new-tokens"),
        ({"critic": "reward"}, "one reward model"),
        ({"reward": None}, "--reward"),
        ({"steps": 0}, "--eval-data"),
        ({"gamma": 1.1}, "--gamma"),
        ({"clip": 0}, "--clip"),
        ({"minibatch_size": 0}, "--minibatch-size"),
        ({"rollout_batch_size": 0}, "--rollout-batch-size"),
        ({"lr": -1}, "--lr is -1"),
        ({"lr": "nan"}, "--lr"),
        ({"warmup": 1.5}, "--warmup"),
        ({"min_lr": 1, "schedule": "linear"}, "--min-lr"),
        ({"min_lr": 0.01}, "--schedule"),
        ({"decay_steps": 3}, "--schedule"),
        ({"critic_lr": -1}, "--critic-lr is -1"),
        ({"critic_warmup": 1.5}, "--critic-warmup"),
        ({"critic_min_lr": 0.01}, "--critic-schedule"),
        ({"critic_min_lr": 1, "critic_schedule": "linear"}, "--critic-min-lr"),
        ({"critic_max_grad_norm": 1}, "separate --critic"),
        ({"reward": "{policy}"}, "score.weight"),
        ({"process_reward": "{policy}"}, "score.weight"),
        ({"model": "{judge}"}, "lm_head.weight"),
        ({"ref_model": "{judge}"}, "lm_head.weight"),
    ],
)
def test_bad_flags_are_refused_before_any_weights_load(refusal, flags, named):
    assert named in refusal(**flags)


@pytest.mark.parametrize("flag", ["model", "ref_model", "critic", "data", "eval_data", "reward"])
def test_a_wrong_path_is_named(refusal, tmp_path, flag):
    assert str(tmp_path / "missing") in refusal(**{flag: str(tmp_path / "missing")})


def test_a_malformed_line_is_named(refusal, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": oops}\n')
    assert re.search(r"bad\.jsonl\W+(line )?2", refusal(data=str(tmp_path / "bad.jsonl")))


def test_an_unsupported_model_is_named(files, refusal, tmp_path):
    folder = shutil.copytree(files.policy, tmp_path / "model")
    edit_json(folder / "config.json", model_type="mamba")
    assert "mamba" in refusal(model=str(folder))


def test_a_failing_reward_function_is_named_with_its_row_and_cause(refusal):
    message = refusal(early=False, reward="{rules}:broken")
    assert all(part in message for part in ("rules.py:broken", "row", "ZeroDivisionError"))


def test_a_policy_with_broken_weights_is_refused(files, refusal, tmp_path):
    path = shutil.copytree(files.policy, tmp_path / "model") / "model.safetensors"
    tensors = load_file(files.policy / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.full((32,), math.nan)}, path)
    assert "not finite" in refusal(early=False, model=str(path.parent))
