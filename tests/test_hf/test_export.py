"""Exports load in transformers as they are, and give the same numbers there."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import IM_END, IM_START, VOCAB_SIZE, edit_json, make_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

import infra.hf.export
from data import Sample
from infra.accel.compute import Compute
from infra.hf.export import export
from infra.hf.model_config import read_config
from infra.hf.weights import load_lm, load_scalar
from infra.text.tokenizer import load_tokenizer
from model import infer

CPU = Compute(device="cpu")
SAMPLE = Sample([3], list(range(100, 130)))
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 512}


def trained(model):
    """Move every weight, so that a copy of the source would not pass for an export."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def save(model, source, folder):
    export(model, str(source), load_tokenizer(str(source)), folder)
    return json.loads((folder / "config.json").read_text())


def reload(auto_class, folder):
    theirs, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert (
        type(theirs).__name__ in json.loads((folder / "config.json").read_text())["architectures"]
    )
    assert theirs.dtype == torch.float32
    return theirs.requires_grad_(False)


def assert_same_logprobs(model, folder):
    logits = reload(AutoModelForCausalLM, folder)(torch.tensor([[3, *SAMPLE.response]])).logits
    expected = logits[0].log_softmax(-1)[range(30), SAMPLE.response]
    torch.testing.assert_close(infer(model, [SAMPLE], 99).logp, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "variant",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True},
        {"arch": "mistral", "sliding_window": 5},
        {"rope_parameters": YARN},
    ],
)
def test_a_policy_reloads_with_the_same_logprobs_and_no_value_head(tmp_path, variant):
    source, out = make_model(tmp_path / "source", **variant), tmp_path / "out"
    edit_json(source / "config.json", dtype="bfloat16")
    model = trained(load_lm(str(source), CPU, True))
    model.add_scalar_head()
    save(model, source, out)
    assert_same_logprobs(model, out)
    assert load_lm(str(out), CPU, False).config == model.config
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert ("lm_head.weight" in list(file.keys())) != model.config.tied
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_bfloat16_weights_are_written_as_they_are_beside_float32_norms(tiny_lm, tmp_path):
    model = trained(load_lm(str(tiny_lm), Compute("cpu", param_dtype="bfloat16"), True))
    save(model, tiny_lm, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert {x.dtype for x in stored.values()} == {torch.bfloat16, torch.float32}
    held = dict(reload(AutoModelForCausalLM, tmp_path).named_parameters())
    for key, x in stored.items():
        own = model.get_parameter(key.removeprefix("model."))
        assert x.dtype == own.dtype and torch.equal(held[key], own.float())


def test_a_head_that_was_untied_on_loading_stays_untied(tmp_path):
    source = make_model(tmp_path / "source")
    edit_json(source / "config.json", tie_word_embeddings=True)
    model = load_lm(str(source), CPU, True)
    assert save(model, source, tmp_path / "out")["tie_word_embeddings"] is False
    assert_same_logprobs(model, tmp_path / "out")


@pytest.mark.parametrize("rope", [YARN, {"rope_type": "default", "rope_theta": 50.0}])
@pytest.mark.parametrize("drop", [["rope_parameters"], ["rope_theta", "rope_scaling"]])
def test_either_form_of_the_rope_settings_is_complete(tmp_path, rope, drop):
    source, out = make_model(tmp_path / "source", rope_parameters=rope), tmp_path / "out"
    model = load_lm(str(source), CPU, True)
    save(model, source, out)
    edit_json(out / "config.json", drop=drop)
    assert_same_logprobs(model, out)
    assert read_config(str(out)) == model.config


def test_every_stop_id_is_exported_and_the_sources_sampling_settings_stay(tmp_path):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    edit_json(source / "generation_config.json", eos_token_id=IM_START, do_sample=True, top_p=0.8)
    config = save(load_lm(str(source), CPU, True), source, out)
    generation = GenerationConfig.from_pretrained(out)
    assert config["eos_token_id"] == generation.eos_token_id == [IM_END, IM_START]
    assert generation.top_p == 0.8


@pytest.mark.parametrize(
    ("arch", "given", "written"),
    [
        *(("llama", x, x) for x in ["4.43.0.dev0", "5.3.0"]),
        *(("llama", x, "5.0.0") for x in [None, "4.57.3"]),
        *(("mistral", x, x) for x in [None, "4.57.3"]),
    ],
)
def test_the_version_keeps_transformers_4_from_taking_a_tokenizer_for_mistrals(
    tmp_path, arch, given, written
):
    """4.57.6 advises Mistral's regex, except from 5 on, and up to 4.57.2 in other families."""
    source = make_model(tmp_path / "source", arch=arch)
    edit_json(source / "config.json", transformers_version=given)
    config = save(load_lm(str(source), CPU, False), source, tmp_path / "out")
    assert config.get("transformers_version", "absent") == written


def test_shards_replace_a_single_file_and_the_reverse(tmp_path, monkeypatch):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    model = load_lm(str(source), CPU, True)
    save(model, source, out)
    with monkeypatch.context() as patch:
        patch.setattr(infra.hf.export, "_SHARD_BYTES", 40_000)
        save(trained(model), source, out)
    shards = list(out.glob("*.safetensors"))
    assert len(shards) > 2 and all(path.stat().st_size < 42_000 for path in shards)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in model.parameters())
    assert_same_logprobs(model, out)

    save(model, source, out)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("reward", {"arch": "mistral"}),
        ("lm", {"tie_word_embeddings": True}),  # its pad is its eos
        ("lm", {"eos_token_id": [256, 257, 258]}),  # no special token is free to be the pad
    ],
)
def test_a_reward_model_scores_the_same_alone_and_in_a_padded_batch(tmp_path, kind, variant):
    source, out = make_model(tmp_path / "source", kind, **variant), tmp_path / "out"
    model = trained(load_scalar(str(source), CPU, True, new_head_ok=True))
    config = save(model, source, out)
    assert model.embed_tokens.weight.size(0) == VOCAB_SIZE
    assert not (out / "generation_config.json").exists()

    theirs = reload(AutoModelForSequenceClassification, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.pad_token_id == config["pad_token_id"]
    assert config["pad_token_id"] not in load_tokenizer(str(source)).stop_ids
    texts = ["Hi<|im_end|>", "A longer<|im_end|> text<|im_end|>", "Unfinished"]
    rows = tokenizer(texts).input_ids

    def scores(model):
        samples = [Sample(ids[:-1], ids[-1:]) for ids in rows]
        return infer(model, samples, 99, shift=False).value[:, None]

    alone = torch.cat([theirs(torch.tensor([ids])).logits for ids in rows])
    batched = theirs(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    for result in (alone, batched, scores(load_scalar(str(out), CPU, False))):
        torch.testing.assert_close(result, scores(model), atol=1e-4, rtol=0)
