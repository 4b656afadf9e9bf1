"""Qwen2 and Qwen3 against transformers."""

import json

import pytest
import torch
from test_hf.test_export import assert_same_logprobs, save, trained
from test_model import CPU, assert_equals_transformers, assert_near, classifier, make_samples
from tiny import edit_json, make_model
from transformers import AutoConfig, AutoModelForCausalLM

from generate import Sampling, generate
from infra.errors import UsageError
from infra.hf.model_config import read_config
from infra.hf.weights import load_lm, load_scalar
from model import infer

WINDOW = {"use_sliding_window": True, "sliding_window": 5}
VARIANTS = {
    "qwen2, tied and padded": {"arch": "qwen2", "tie_word_embeddings": True, "vocab_size": 320},
    "qwen2, window": {"arch": "qwen2", "max_window_layers": 0, "attention_bias": True} | WINDOW,
    "qwen3": {"arch": "qwen3", "head_dim": 12, "rms_norm_eps": 0.01, "sliding_window": 5},
    "qwen3, biases": {"arch": "qwen3", "head_dim": 8, "attention_bias": True, "mlp_bias": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_policy_scores_generates_and_exports_as_in_transformers(tmp_path, variant):
    source = make_model(tmp_path / "source", **VARIANTS[variant])
    assert_equals_transformers(str(source), make_samples())

    model, prompt = load_lm(str(source), CPU, True), [5, 80, 3, 41]
    theirs = AutoModelForCausalLM.from_pretrained(source)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None)
    response = generate(model, [prompt], Sampling(max_new_tokens=12, temperature=0))[0]
    assert prompt + response.response == expected[0].tolist()

    save(trained(model), source, tmp_path / "out")
    assert_same_logprobs(model, tmp_path / "out")
    assert read_config(str(tmp_path / "out")) == model.config


@pytest.mark.parametrize("variant", ["qwen2, tied and padded", "qwen3"])
@torch.no_grad()
def test_a_reward_model_loads_and_exports_with_the_same_scores(tmp_path, variant):
    source = make_model(tmp_path / "source", "reward", **VARIANTS[variant])
    model, sample = load_scalar(str(source), CPU, False), make_samples()[0]
    score = infer(model, [sample], 99, shift=False).value[-1]
    save(model, source, tmp_path / "out")
    for theirs in map(classifier, (source, tmp_path / "out")):
        assert_near(score, theirs(torch.tensor([sample.prompt + sample.response])).logits[0, 0])


def write_config(folder, **settings):
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2}
    raw = {"model_type": "qwen2", "num_attention_heads": 32} | sizes | settings
    (folder / "config.json").write_text(json.dumps(raw))
    return str(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 5, "max_window_layers": 0},
        {"use_sliding_window": True, "max_window_layers": 0},
        {"use_sliding_window": True, "max_window_layers": 0, "sliding_window": None},
        WINDOW,
        WINDOW | {"max_window_layers": 2},
        WINDOW | {"max_window_layers": 0, "layer_types": ["full_attention"] * 2},
        WINDOW | {"max_window_layers": 1, "layer_types": ["sliding_attention"] * 2},
    ],
)
def test_the_window_is_on_where_transformers_has_it_on(tmp_path, settings):
    name = write_config(tmp_path, **settings)
    theirs = AutoConfig.from_pretrained(name)
    slides = set(theirs.layer_types) == {"sliding_attention"}
    assert read_config(name).window == (theirs.sliding_window if slides else None)


def test_a_window_on_only_some_layers_or_without_a_size_is_refused(tmp_path):
    name = write_config(tmp_path, max_window_layers=1, **WINDOW)
    with pytest.raises(UsageError, match="max_window_layers 1"):
        read_config(name)
    kinds = ["sliding_attention"] * 2
    edit_json(tmp_path / "config.json", use_sliding_window=False, layer_types=kinds)
    with pytest.raises(UsageError, match="layer_types"):
        read_config(name)
