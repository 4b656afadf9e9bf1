"""Checkpoints in every layout load exactly, and broken ones are refused with their cause."""

import functools
import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import IM_END, edit_json, make_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from infra.accel.compute import Compute
from infra.errors import UsageError
from infra.hf.model_config import read_config
from infra.hf.weights import check_model, fingerprint, has_scalar_head, load_lm, load_scalar

CPU, BF16 = Compute(device="cpu"), Compute(device="cpu", dtype="bfloat16")
EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def stored(folder):
    return {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}


def edit_weights(folder, changes):
    """None removes a tensor."""
    tensors = {key: x for key, x in (stored(folder) | changes).items() if x is not None}
    save_file(tensors, folder / "model.safetensors")


def resave(folder, layout):
    tensors = stored(folder)
    (folder / "model.safetensors").unlink()
    stem, suffix = ("pytorch_model", "bin") if "bin" in layout else ("model", "safetensors")
    count = 3 if "shards" in layout else 1
    names = [f"{stem}-{i}.{suffix}" for i in range(count)] if count > 1 else [f"{stem}.{suffix}"]
    weight_map = {key: names[i % count] for i, key in enumerate(tensors)}
    for name in names:
        part = {key: x for key, x in tensors.items() if weight_map[key] == name}
        if "bin" in layout:
            torch.save(part, folder / name, _use_new_zipfile_serialization="old" not in layout)
        else:
            save_file(part, folder / name)
    if count > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / name for name in names]


def assert_holds(model, tensors):
    expected = {key.removeprefix("model."): x for key, x in tensors.items()}
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=0, rtol=0)


def refusal(folder, head="lm"):
    with pytest.raises(UsageError) as caught:
        check_model(str(folder), head)
    assert str(folder) in str(caught.value)
    return str(caught.value)


LAYOUTS = ["safetensors", "safetensors shards", "bin", "bin shards", "old bin"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads_and_outlives_its_files(folder, original, layout):
    edit_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    paths = resave(folder, layout)
    save_file({"tok_embeddings.weight": torch.ones(1)}, folder / "consolidated.safetensors")
    model = load_lm(str(folder), CPU, trainable=False)
    assert fingerprint(str(folder)) == fingerprint(str(original))
    for path in paths:
        with path.open("r+b") as file:  # in place, as a mapping of the file would see it
            file.write(bytes(path.stat().st_size))
    assert_holds(model, stored(original))


def test_shards_that_transformers_wrote_load(original, tmp_path):
    AutoModelForCausalLM.from_pretrained(original).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_holds(load_lm(str(tmp_path), CPU, True), stored(original))


@pytest.mark.parametrize("kind", ["lm", "reward"])
@pytest.mark.parametrize("part", ["whole", "body", "blocks"])
def test_a_model_that_was_saved_while_compiled_loads(tmp_path, kind, part):
    folder = make_model(tmp_path, kind, tie_word_embeddings=True)
    tensors, before = stored(folder), fingerprint(str(folder))
    auto = AutoModelForCausalLM if kind == "lm" else AutoModelForSequenceClassification
    model = auto.from_pretrained(folder)
    wrap = functools.partial(torch.compile, backend="eager")
    if part == "body":
        model.model = wrap(model.model)
    if part == "blocks":
        model.model.layers = torch.nn.ModuleList(map(wrap, model.model.layers))
    state = (wrap(model) if part == "whole" else model).state_dict()
    assert any("_orig_mod." in key for key in state)
    state = {key: x.clone() for key, x in state.items() if "lm_head" not in key}
    save_file(state, folder / "model.safetensors")
    assert_holds((load_lm if kind == "lm" else load_scalar)(str(folder), CPU, False), tensors)
    assert fingerprint(str(folder)) == before
    if kind == "reward":
        assert "cannot write text" in refusal(folder)


def test_safetensors_win_over_a_bin_file(folder):
    (folder / "pytorch_model.bin").write_text("stale")
    assert_holds(load_lm(str(folder), CPU, True), stored(folder))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_trainable_weights_are_float32_whatever_the_file_holds(folder, dtype):
    edit_weights(folder, {key: x.to(dtype) for key, x in stored(folder).items()})
    exact, model = (load_lm(str(folder), c, trainable=True) for c in (Compute("cpu"), BF16))
    assert_holds(exact, {key: x.float() for key, x in stored(folder).items()})
    assert all(x.requires_grad and x.dtype == torch.float32 for x in model.parameters())
    assert model.compute_dtype == torch.bfloat16
    assert_holds(model.bfloat16(), {key: x.bfloat16() for key, x in stored(folder).items()})


def test_frozen_weights_take_the_compute_dtype_but_for_norms_and_score(tmp_path):
    model = load_scalar(str(make_model(tmp_path, "reward")), BF16, trainable=False)
    expected = {
        key: x if "norm" in key or "score" in key else x.bfloat16()
        for key, x in stored(tmp_path).items()
    }
    assert_holds(model, expected)
    assert model.lm_head is None and not any(x.requires_grad for x in model.parameters())


def test_loading_leaves_the_random_generator_alone(folder):
    state = torch.get_rng_state()
    load_lm(str(folder), CPU, True)
    load_scalar(str(folder), CPU, True, new_head_ok=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("keys", [[EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]])
def test_a_tied_head_loads_from_either_name_or_both(folder, keys):
    matrix = stored(folder)[EMBEDDING]
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_weights(
        folder, {EMBEDDING: None, "lm_head.weight": None} | {k: matrix.clone() for k in keys}
    )
    model = load_lm(str(folder), CPU, True)
    assert model.lm_head.weight is model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, matrix)
    critic = load_scalar(str(folder), CPU, True, new_head_ok=True)
    assert torch.equal(critic.embed_tokens.weight, matrix)


def test_a_tied_head_that_differs_is_untied_with_a_note(folder, capsys):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    model = load_lm(str(folder), CPU, True)
    assert_holds(model, stored(folder))
    assert not model.config.tied and "differ" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["score", "value_head", "v_head", "v_head.summary"])
def test_a_scalar_head_loads_under_other_trainers_names(folder, module):
    head = torch.randn(1, 32)
    edit_weights(folder, {f"{module}.weight": head})
    assert has_scalar_head(str(folder))
    assert torch.equal(load_scalar(str(folder), CPU, False).score.weight, head)
    assert load_lm(str(folder), CPU, False).score is None


def test_a_causal_lm_is_no_reward_model_but_can_start_one(folder):
    assert not has_scalar_head(str(folder))
    assert "score.weight" in refusal(folder, "scalar")
    with pytest.raises(UsageError, match=r"score\.weight"):
        load_scalar(str(folder), CPU, False)
    expected = stored(folder) | {"score.weight": torch.zeros(1, 32)}
    del expected["lm_head.weight"]
    assert_holds(load_scalar(str(folder), CPU, True, new_head_ok=True), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_reward_model_is_no_policy(tmp_path, tied):
    make_model(tmp_path, "reward", tie_word_embeddings=tied)
    assert "causal language model" in refusal(tmp_path, "lm")
    assert check_model(str(tmp_path), "any") == check_model(str(tmp_path), "scalar")


def test_from_scratch_starts_as_transformers_does_from_the_seed(tmp_path):
    make_model(tmp_path, attention_bias=True, initializer_range=0.05, hidden_size=64)
    (tmp_path / "model.safetensors").unlink()
    assert "--from-scratch" in refusal(tmp_path)
    models = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        models.append(load_lm(str(tmp_path), CPU, True, from_scratch=True))
    assert_holds(models[1], models[0].state_dict())
    assert not torch.equal(models[2].lm_head.weight, models[0].lm_head.weight)

    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    for key, x in theirs.named_parameters():
        ours = models[0].get_parameter(key.removeprefix("model."))
        torch.testing.assert_close(torch.std_mean(ours), torch.std_mean(x), atol=0.005, rtol=0)
    assert not models[0].embed_tokens.weight[IM_END].any()  # the pad's row
    assert not load_scalar(str(tmp_path), CPU, True, from_scratch=True).score.weight.any()


def test_the_fingerprint_follows_the_config_and_the_weights(tmp_path):
    name = str(make_model(tmp_path, vocab_size=4000))
    seen = [fingerprint(name)]
    for key in (UP, EMBEDDING):
        weight = stored(tmp_path)[key].clone()
        weight[-40, 3] += 1e-6  # a single one
        edit_weights(tmp_path, {key: weight})
        seen.append(fingerprint(name))
    edit_json(tmp_path / "config.json", rms_norm_eps=1e-5)
    seen.append(fingerprint(name))
    (tmp_path / "model.safetensors").unlink()
    assert len({*seen, fingerprint(name)}) == 5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, "lack layers.1.mlp.up_proj.weight"),
        ({EMBEDDING: None}, "lack embed_tokens.weight"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, "no place for model.layers.2"),
        ({UP: torch.ones(32, 48)}, "shape [32, 48], but config.json implies [48, 32]"),
        ({UP: torch.ones(48, 32, dtype=torch.int8)}, "unquantised"),
        ({"score.weight": torch.ones(2, 32)}, "2 labels"),
        ({"score.weight": torch.ones(1, 31)}, "shape [1, 31]"),
        ({"v_head.weight": torch.ones(1, 32), "v_head.bias": torch.ones(1)}, "v_head.bias"),
        ({"v_head.weight": torch.ones(1, 32), "score.weight": torch.ones(1, 32)}, "only one"),
    ],
)
def test_wrong_tensors_are_refused(folder, changes, cause):
    edit_weights(folder, changes)
    assert cause in refusal(folder, "any")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("share", [0, 0.99])
def test_a_truncated_file_is_refused(folder, layout, share):
    path = resave(folder, layout)[-1]
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"{path} is truncated or damaged" in refusal(folder)


def test_a_missing_shard_or_broken_index_is_refused(folder, original):
    resave(folder, "safetensors shards")[1].unlink()
    assert "lacks model-1.safetensors" in refusal(folder)
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map={UP: str(original / "model.safetensors")})
    assert "lacks" in refusal(folder)  # a shard outside the folder is not read
    edit_json(index, drop=["weight_map"])
    assert "no weight_map" in refusal(folder)


@pytest.mark.parametrize(
    ("content", "cause"), [({UP: Fraction(1)}, "other than tensors"), ([1], "not a state dict")]
)
def test_a_bin_file_that_holds_other_things_is_refused(folder, content, cause):
    torch.save(content, resave(folder, "bin")[0])
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama9"}, "model_type 'llama9'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is missing"),
        ({"rope_parameters": {"full_attention": {}}}, "flat"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": 1.5}, "whole number"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"head_dim": 7}, "odd"),
    ],
)
def test_an_unsupported_or_broken_config_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    message = refusal(folder)
    assert "config.json" in message and cause in message


def test_a_folder_without_a_config_says_what_it_is(tmp_path):
    assert "no config.json" in refusal(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "adapter" in refusal(tmp_path)


@pytest.mark.parametrize("arch", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, arch):
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    raw = {"model_type": arch, "num_attention_heads": 32} | sizes
    (tmp_path / "config.json").write_text(json.dumps(raw))
    ours, theirs = read_config(str(tmp_path)), AutoConfig.from_pretrained(tmp_path)
    assert ours.num_kv_heads == theirs.num_key_value_heads
    assert ours.head_dim == getattr(theirs, "head_dim", 2)
    assert (ours.norm_eps, ours.tied) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert ours.window == getattr(theirs, "sliding_window", None)
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]
