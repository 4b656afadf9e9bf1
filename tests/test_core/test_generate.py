"""Generation against the uncached model, transformers and hand-worked distributions."""

import math
import random

import pytest
import torch
from tiny import make_model
from transformers import AutoModelForCausalLM

from data import Sample
from generate import Sampling, completes, generate, sampling_probs
from infra.accel.compute import Compute
from infra.hf.weights import load_lm
from infra.text.tokenizer import load_tokenizer
from model import Config, Transformer, infer

CPU = Compute(device="cpu")
PROMPTS = [random.Random(n).choices(range(256), k=n) for n in (9, 1, 4, 17, 4, 2)]  # two are equal


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bigram(logits):
    """A model whose logits after token i are row i of `logits`."""
    logits = torch.as_tensor(logits, dtype=torch.float32)
    size = logits.size(-1)
    model = Transformer(Config(size, size, 1, 1, 1, 1, 2, norm_eps=0.0)).requires_grad_(False)
    model.layers[0].self_attn.o_proj.weight.zero_()
    model.layers[0].mlp.down_proj.weight.zero_()
    model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight.copy_(logits.expand(size, size).T / math.sqrt(size))
    return model


def chain(*tokens, size=10):
    """A model that follows each of `tokens` with the next."""
    logits = torch.zeros(size, size)
    logits[list(tokens[:-1]), list(tokens[1:])] = 50
    return bigram(logits)


def probs(logits, seen=None, may_stop=True, **settings):
    seen = None if seen is None else torch.tensor([seen])
    return sampling_probs(torch.tensor([logits]), seen, may_stop, Sampling(**settings))[0].tolist()


def logs(*probabilities):
    return [math.log(p) for p in probabilities]


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("window", [None, 3, 12])
def test_cached_generation_equals_the_uncached_model(tmp_path, group_size, window):
    model = load_lm(str(make_model(tmp_path, arch="mistral", sliding_window=window)), CPU, False)
    torch.nn.init.normal_(model.add_scalar_head().weight, std=0.2)
    sampling = Sampling(70, temperature=1.3, top_k=200, stop_ids=tuple(range(0, 259, 40)))
    responses = generate(model, PROMPTS * 2, sampling, group_size)

    assert [r.prompt for r in responses] == [p for p in PROMPTS * 2 for _ in range(group_size)]
    lengths = {r.length for r in responses}
    assert len(lengths) > 5 and max(lengths) > 32  # rows retire, and the cache grows
    for r in responses:
        assert not set(r.response[:-1]) & set(sampling.stop_ids)
        assert r.stopped == (r.response[-1] in sampling.stop_ids)
        assert r.stopped or r.length == 70
        torch.testing.assert_close(r.output, infer(model, [r], 999, 1.3), atol=1e-4, rtol=0)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize("variant", [{}, {"arch": "mistral", "sliding_window": 5}])
def test_greedy_generation_equals_transformers(tmp_path, variant, penalty):
    name, stops = str(make_model(tmp_path, **variant)), list(range(0, 259, 20))
    settings = {"max_new_tokens": 40, "min_new_tokens": 6, "repetition_penalty": penalty}
    sampling = Sampling(temperature=0, stop_ids=tuple(stops), **settings)
    theirs = AutoModelForCausalLM.from_pretrained(name)
    for r in generate(load_lm(name, CPU, False), PROMPTS, sampling):
        ids = torch.tensor([r.prompt])
        expected = theirs.generate(ids, do_sample=False, eos_token_id=stops, **settings)
        assert r.prompt + r.response == expected[0].tolist()


def test_a_response_does_not_depend_on_when_the_others_finish(tmp_path):
    model, runs = load_lm(str(make_model(tmp_path)), CPU, False), []
    for stop_ids in [(), tuple(range(0, 259, 10))]:
        torch.manual_seed(1)
        sampling = Sampling(20, repetition_penalty=1.5, stop_ids=stop_ids)
        runs.append(generate(model, PROMPTS, sampling, 3))
    for whole, cut in zip(*runs, strict=True):
        assert cut.response == whole.response[: cut.length]


def test_in_bfloat16_the_sampler_rounds_its_logits_no_more_than_training_does(tmp_path):
    model = load_lm(str(make_model(tmp_path)), Compute(device="cpu", dtype="bfloat16"), True)
    model.lm_head.weight.data *= 8  # logits of about 20
    responses = generate(model, PROMPTS[:1], Sampling(1, temperature=4.0))  # no decoding yet
    trained = infer(model, responses, 999, 4.0)
    torch.testing.assert_close(responses[0].output.logp, trained.logp, atol=1e-5, rtol=0)
    torch.testing.assert_close(responses[0].output.entropy, trained.entropy, atol=1e-5, rtol=0)


def test_bfloat16_generation_stays_close_to_training(tmp_path):
    model = load_lm(str(make_model(tmp_path)), Compute(device="cpu", dtype="bfloat16"), True)
    responses = generate(model, PROMPTS, Sampling(36, stop_ids=(1, 2, 3, 4, 5)), 2)
    logp = torch.cat([r.output.logp for r in responses])
    torch.testing.assert_close(logp, infer(model, responses, 999).logp, atol=0.15, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 9}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),  # top-p sees what top-k leaves
        ({"temperature": 0.5, "top_p": 0.75}, [0, 16 / 25, 0, 9 / 25]),
        ({"min_new_tokens": 1, "stop_ids": (1, 3)}, [1 / 3, 0, 2 / 3, 0]),
    ],
)
def test_sampled_frequencies_match_the_distribution(settings, expected):
    model = bigram(logs(0.1, 0.4, 0.2, 0.3))
    responses = generate(model, [[0]], Sampling(1, **settings), 4000)
    shares = torch.tensor([r.response[0] for r in responses]).bincount(minlength=4) / 4000
    assert shares.tolist() == pytest.approx(expected, abs=0.025)
    assert (shares > 0).tolist() == [p > 0 for p in expected]


def test_the_worked_examples_of_sampling():
    penalised = probs([2.0, -1.0, 0.5], [True, True, False], repetition_penalty=2)
    assert penalised == pytest.approx(torch.tensor([1, -2, 0.5]).softmax(0).tolist())
    assert probs([1.0, 0.0], temperature=0.5) == pytest.approx([0.88080, 0.11920], abs=1e-5)
    assert probs(logs(0.5, 0.3, 0.2), top_p=0.7) == pytest.approx([0.625, 0.375, 0], abs=1e-5)
    assert probs([0.0, 0.0], top_p=0.5).count(0) == 1  # a mass of exactly p is enough


@pytest.mark.parametrize(("temperature", "logp"), [(0.5, -0.12693), (0, -0.31326)])
def test_logprobs_follow_the_temperature_and_ignore_filters(temperature, logp):
    model = bigram([1, 0])
    (response,) = generate(model, [[1]], Sampling(1, temperature=temperature, top_k=1))
    assert response.response == [0]
    assert response.output.logp.item() == pytest.approx(logp, abs=1e-5)
    trained = infer(model, [Sample([1], [0])], 9, temperature)
    assert trained.logp.item() == pytest.approx(logp, abs=1e-5)


def test_any_stop_id_ends_a_response_and_belongs_to_it():
    model = chain(0, 5, 7, 9, 2)
    for limit, ids, stopped in [(9, [5, 7], True), (2, [5, 7], True), (1, [5], False)]:
        (r,) = generate(model, [[0]], Sampling(limit, stop_ids=(2, 7)))
        assert (r.response, r.stopped) == (ids, stopped)


def test_a_response_stops_as_soon_as_the_minimum_length_allows():
    responses = generate(bigram([0, 0, 50]), [[0]], Sampling(9, 3, stop_ids=(2,)), 8)
    assert all(r.length == 4 and r.response.index(2) == 3 for r in responses)


@pytest.mark.parametrize(
    ("stop", "minimum", "length"),
    [("b", 0, 1), ("bcd", 0, 2), ("c", 0, 2), ("é", 0, 4), ("b", 1, 5), ("Qa", 0, 6), ("z", 0, 6)],
)
def test_a_stop_string_ends_with_the_token_that_completes_it(stop, minimum, length):
    pieces = [b"Q", b"ab", b"cd", b"\xc3", b"\xa9!", b"b", b"."]

    def decode(ids):
        return b"".join(pieces[i] for i in ids).decode(errors="replace")

    sampling = Sampling(6, minimum, stop=("never", stop))
    (r,) = generate(chain(*range(7), size=7), [[0]], sampling, decode=decode)
    assert (r.response, r.stopped) == (list(range(1, length + 1)), length < 6)


def test_a_long_stop_string_is_found_among_single_byte_tokens():
    text = "a filler, then 終わり".encode()
    ends = [
        end
        for end in range(1, len(text) + 2)
        if completes(
            list(text + b"x")[:end], ["終わり"], lambda i: bytes(i).decode(errors="replace")
        )
    ]
    assert ends == [len(text)]


def test_the_checkpoints_own_sampling_settings_are_ignored(tmp_path):
    runs = []
    for settings in ["{}", '{"do_sample": true, "top_p": 0.1, "top_k": 2, "temperature": 0.1}']:
        (make_model(tmp_path) / "generation_config.json").write_text(settings)
        torch.manual_seed(0)
        responses = generate(load_lm(str(tmp_path), CPU, False), PROMPTS, Sampling(5))
        runs.append([r.response for r in responses])
    assert runs[0] == runs[1]


def test_ids_that_have_no_token_are_sampled_and_trained_alike(tmp_path):
    name = str(make_model(tmp_path, vocab_size=400))
    model, decode = load_lm(name, CPU, False), load_tokenizer(name).decode
    responses = generate(model, PROMPTS, Sampling(8, stop=("ab",)), decode=decode)
    assert any(token >= 259 for r in responses for token in r.response)
    logp = torch.cat([r.output.logp for r in responses])
    torch.testing.assert_close(logp, infer(model, responses, 99).logp, atol=1e-4, rtol=0)
