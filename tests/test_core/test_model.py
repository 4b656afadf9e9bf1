"""The network against transformers, which runs each sample alone."""

import math
import random

import pytest
import torch
from tiny import edit_json, make_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from data import Sample, micro_batches, pack
from infra.accel.compute import Compute
from infra.hf.weights import load_lm, load_scalar
from model import infer, tree_attention

CPU, BF16 = Compute(device="cpu"), Compute(device="cpu", dtype="bfloat16")
ORIGINAL = {"original_max_position_embeddings": 512, "rope_theta": 500.0, "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 20.0} | ORIGINAL
YARN = {"rope_type": "yarn"} | ORIGINAL
ROPES = {
    "theta": {"rope_type": "default", "rope_theta": 50.0},
    "linear": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0},
    "llama3": LLAMA3,
    "yarn": YARN,
    "yarn untruncated": YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    "yarn attention_factor": YARN | {"attention_factor": 0.8},
    "yarn mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
}
VARIANTS = {
    "grouped heads": {},
    "all heads": {"num_key_value_heads": 4},
    "one kv head": {"num_key_value_heads": 1},
    "head_dim": {"head_dim": 12},
    "attention bias": {"attention_bias": True},
    "mlp bias": {"mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "norm eps": {"rms_norm_eps": 0.01},
    "larger vocabulary": {"vocab_size": 300},
    "mistral": {"arch": "mistral", "sliding_window": None},
    "window": {"arch": "mistral", "sliding_window": 5},
    "llama has no window": {"sliding_window": 5},
} | {name: {"rope_parameters": rope, "head_dim": 16} for name, rope in ROPES.items()}


def make_samples(vocab=256):
    """Groups and lone samples, of uneven lengths on both sides of the window."""
    rng, samples = random.Random(0), []
    for prompt_length, lengths in [(7, [9, 1, 4]), (1, [3]), (3, [2, 12]), (21, [25]), (2, [5])]:
        prompt = rng.choices(range(vocab), k=prompt_length)
        samples += [Sample(prompt, rng.choices(range(vocab), k=n)) for n in lengths]
    return samples


def their_logits(theirs, sample):
    ids = torch.tensor([sample.prompt + sample.response])
    return theirs(ids).logits[0, len(sample.prompt) - 1 : -1]


def their_output(theirs, samples, temperature):
    """Logits, log-probabilities and entropies."""
    logits = torch.cat([their_logits(theirs, sample) for sample in samples])
    policy = torch.distributions.Categorical(logits=logits / temperature)
    targets = torch.tensor([token for sample in samples for token in sample.response])
    return logits, policy.log_prob(targets), policy.entropy()


def classifier(name):
    return AutoModelForSequenceClassification.from_pretrained(name)


def assert_near(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@torch.no_grad()
def assert_equals_transformers(name, samples, tolerance=1e-4):
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits, logp, entropy = their_output(theirs, samples, 0.7)
    del theirs
    model, batch = load_lm(name, CPU, trainable=False), pack(samples)
    attend = tree_attention(batch, model.config.window)
    hidden = model.hidden_states(batch.tokens, batch.positions, attend)
    assert_near(model.lm_head(hidden[batch.sources]), logits, tolerance)
    output = model(batch, 0.7)
    assert_near(output.logp, logp, tolerance)
    assert_near(output.entropy, entropy, tolerance)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_logprobs_and_entropy_equal_transformers(tmp_path, variant):
    assert_equals_transformers(str(make_model(tmp_path, **VARIANTS[variant])), make_samples())


@pytest.mark.parametrize("rope", ["theta", "linear", "llama3", "yarn"])
@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_rope_settings_in_the_older_form_equal_transformers(tmp_path, rope, key):
    scaling = dict(ROPES[rope])
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    config = make_model(tmp_path, head_dim=16) / "config.json"
    edit_json(config, drop=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert_equals_transformers(str(tmp_path), make_samples())


def test_the_real_smollm2_equals_transformers():
    # Two answers to "What is the capital of France?" in ChatML, and an unrelated row.
    prompt = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
    samples = [
        Sample(prompt, [504, 3575, 282, 4649, 314, 7042, 30, 2]),
        Sample(prompt, [7042, 2]),
        Sample([504], [2644, 2643, 335]),
    ]
    assert_equals_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", samples, 1e-3)


@pytest.mark.parametrize("variant", ["grouped heads", "tied", "window", "larger vocabulary"])
@torch.no_grad()
def test_reward_scores_equal_transformers(tmp_path, variant):
    name = str(make_model(tmp_path, "reward", pad_token_id=None, **VARIANTS[variant]))
    model, theirs = load_scalar(name, CPU, False), classifier(name)
    samples = make_samples(model.config.vocab_size)
    values = infer(model, samples, 30, shift=False).value.split([s.length for s in samples])
    expected = [theirs(torch.tensor([s.prompt + s.response])).logits[0, 0] for s in samples]
    assert_near(torch.stack([value[-1] for value in values]), torch.stack(expected))


@torch.no_grad()
def test_a_score_is_read_at_the_last_token_even_if_that_is_the_pad(tmp_path):
    name = str(make_model(tmp_path, "reward", pad_token_id=2, eos_token_id=2))
    theirs, sample = classifier(name), Sample([1, 4], [2, 5, 2])
    at_each = theirs.score(theirs.model(torch.tensor([[1, 4, 2, 5, 2]])).last_hidden_state)[0, :, 0]
    model = load_scalar(name, CPU, False)
    for others in ([], make_samples()):
        assert_near(infer(model, [sample, *others], 99, shift=False).value[:3], at_each[2:])
        assert_near(infer(model, [sample, *others], 99).value[:3], at_each[1:4])  # as a critic


@pytest.mark.parametrize("variant", ["attention bias", "tied", "window"])
def test_the_gradient_equals_transformers_at_any_budget(tmp_path, variant):
    name, samples = str(make_model(tmp_path, **VARIANTS[variant])), make_samples()
    theirs = AutoModelForCausalLM.from_pretrained(name)
    _, logp, entropy = their_output(theirs, samples, 0.7)
    a, b = torch.randn(2, len(logp), generator=torch.Generator().manual_seed(0)) / len(logp)
    (a * logp + b * entropy).sum().backward()
    expected = {key.removeprefix("model."): x.grad for key, x in theirs.named_parameters()}

    for budget in (1, 16, 40, 1000):
        model = load_lm(name, CPU, trainable=True)
        for batch in micro_batches(samples, budget):
            output = model(batch, 0.7)
            (a[batch.index] * output.logp + b[batch.index] * output.entropy).sum().backward()
        assert_near({key: x.grad for key, x in model.named_parameters()}, expected, 1e-5)


def test_a_row_scores_the_same_alone_and_packed(tmp_path):
    model, samples = load_lm(str(make_model(tmp_path)), CPU, False), make_samples()
    alone = torch.cat([infer(model, [sample], 1000).logp for sample in samples])
    assert_near(infer(model, samples, 1000).logp, alone, 1e-5)


def test_bfloat16_compute_stays_close_and_returns_float32(tmp_path):
    name, batch = str(make_model(tmp_path)), pack(make_samples())
    exact, model = load_lm(name, CPU, True), load_lm(name, BF16, True)
    expected, output = exact(batch), model(batch)
    assert {x.dtype for x in output} == {torch.float32}
    assert 1e-4 < (output.logp - expected.logp).abs().max() < 0.15
    assert not torch.equal(output.logp, output.logp.bfloat16().float())

    (output.logp.sum() + expected.logp.sum()).backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.1 * theirs.grad.norm()


@pytest.mark.parametrize("variant", ["attention bias", "tied"])
def test_in_bfloat16_a_policy_starts_exactly_at_its_frozen_reference(tmp_path, variant):
    name, batch = str(make_model(tmp_path, **VARIANTS[variant])), pack(make_samples())
    policy, reference = (load_lm(name, BF16, trainable)(batch).logp for trainable in (True, False))
    assert torch.equal(policy, reference)
    gaps = batch.sum(policy - reference)
    assert -torch.nn.functional.logsigmoid(gaps[0] - gaps[1]).item() == pytest.approx(math.log(2))


@torch.no_grad()
def test_bfloat16_does_not_round_positions(tmp_path):
    """Attention depends only on distances, so moving all positions must change nothing."""
    model, batch = load_lm(str(make_model(tmp_path)), BF16, False), pack(make_samples())
    near, far = (
        model.hidden_states(batch.tokens, batch.positions + start, tree_attention(batch, None))
        for start in (0, 1001)
    )
    assert_near(far, near, 0.15)
