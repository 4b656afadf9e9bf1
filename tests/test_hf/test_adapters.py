"""Adapters that PEFT made: as the model to train, as a reference, and as a reward model."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from hub import hub  # noqa: F401
from launcher import assert_same_run, weights
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from probes import load, logprobs, refusal, turn
from safetensors.torch import load_file, save_file
from scripts import evaluations, run, steps, write_lines
from test_core.test_model import assert_near, make_samples, their_output
from tiny import IM_END, edit_json, make_tokenizer

from infra.accel.compute import Compute
from infra.errors import UsageError
from infra.hf.model_config import scores_at_end_token
from infra.hf.weights import check_model, fingerprint, load_lm
from infra.scoring.reward_function import Completion
from infra.scoring.reward_model import RewardModel
from model import infer

CPU, SAMPLES = Compute(device="cpu"), make_samples()
PAIRS = [{"prompt": f"{i}+1=", "chosen": str(i + 1), "rejected": "no idea"} for i in range(4)]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def make_adapter(base, folder, task="CAUSAL_LM", safe=True, **settings):
    """Saves it, and returns PEFT's model."""
    torch.manual_seed(0)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]}
    config = LoraConfig(task_type=task, init_lora_weights=False, **defaults | settings)
    head = "CausalLM" if task == "CAUSAL_LM" else "SequenceClassification"
    model = get_peft_model(load(base, head), config)
    for name, p in model.named_parameters():
        if "modules_to_save" in name:
            p.data.normal_()
    model.save_pretrained(folder, safe_serialization=safe)
    return model.eval()


@pytest.fixture
def adapter(tiny_lm, tmp_path):
    make_adapter(tiny_lm, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def train(tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", PAIRS)

    def train(script, model, *parts, out="out"):
        common = "--device cpu --batch-size 4 --lr 0.02 --data", data, "--eval-data", data
        run(script, "--model", model, "--out-dir", tmp_path / out, *common, *parts)
        return tmp_path / out

    return train


def assert_same_model(folder, theirs):
    ours = infer(load_lm(str(folder), CPU, False), SAMPLES, 999).logp
    assert_near(ours, their_output(theirs, SAMPLES, 1.0)[1])


@torch.no_grad()
def dpo_loss(policy, reference):
    def gap(model, row):
        prompt = row["prompt"].encode()
        ids = ([*row[side].encode(), IM_END] for side in ("chosen", "rejected"))
        chosen, rejected = (logprobs(model, prompt, x)[0].sum() for x in ids)
        return chosen - rejected

    margins = torch.stack([gap(policy, row) - gap(reference, row) for row in PAIRS])
    return -F.logsigmoid(0.1 * margins).mean().item()


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.1},
        {"use_rslora": True, "layers_to_transform": [1], "safe": False},
        {"target_modules": r".*0\.mlp\.up_proj|.*v_proj"},
    ],
)
def test_an_adapter_trains_on_and_loads_in_peft_with_the_reported_loss(
    tiny_lm, tmp_path, train, capsys, settings
):
    start = make_adapter(tiny_lm, tmp_path / "adapter", **settings)
    out = train("dpo", tmp_path / "adapter", "--steps 3")
    assert ("without its lora_dropout" in capsys.readouterr().err) == ("lora_dropout" in settings)
    theirs = AutoPeftModelForCausalLM.from_pretrained(out / "final/adapter")
    assert theirs.peft_config["default"].base_model_name_or_path == str(tiny_lm)
    assert theirs.state_dict().keys() == start.state_dict().keys()
    first, last = evaluations(out)
    assert first["eval/margin"] == 0 and last["eval/loss"] < 0.6
    assert last["eval/loss"] == pytest.approx(dpo_loss(theirs, start), abs=1e-4)
    assert_same_model(out / "final", theirs)


def test_a_resumed_run_keeps_the_adapter_that_it_started_from_as_reference(adapter, train, capsys):
    reward = adapter.parent / "reward.py"
    reward.write_text("def reward(completion_ids, **_):\n    return [*map(sum, completion_ids)]")
    flags = "--max-new-tokens 4 --group-size 2 --kl-coeff 0.1 --quantize base --reward", reward
    whole = train("grpo", adapter, *flags, "--steps 2")
    assert steps(whole)[0]["kl"] == pytest.approx(0, abs=1e-5) and steps(whole)[1]["kl"] > 1e-3
    train("grpo", adapter, *flags, "--steps 1", out="again")
    again = train("grpo", adapter, *flags, "--steps 2 --resume", out="again")
    torch.testing.assert_close(weights(again), weights(whole), atol=0, rtol=0)
    edit_json(adapter / CONFIG, lora_alpha=6)
    assert "under the adapters" in refusal(capsys, train, "grpo", adapter, *flags, "--resume")


def test_an_adapter_is_a_reference(tiny_lm, adapter, train):
    out = train("dpo", tiny_lm, "--steps 0 --ref-model", adapter)
    expected = dpo_loss(load(tiny_lm), PeftModel.from_pretrained(load(tiny_lm), adapter))
    assert evaluations(out)[0]["eval/loss"] == pytest.approx(expected, abs=1e-4)
    assert abs(expected - 0.693) > 0.01


def test_an_adapter_is_a_reward_model_and_no_policy(tiny_rm, tmp_path):
    theirs = make_adapter(tiny_rm, tmp_path, "SEQ_CLS")
    completion = Completion(0, {"prompt": [turn("user", "Hi")]}, "Yo", None)
    ids = [257, *b"user\nHi", IM_END, 10, 257, *b"assistant\nYo", IM_END, 10]
    [score] = RewardModel(str(tmp_path), None, CPU)([completion])
    assert score == pytest.approx(theirs(torch.tensor([ids])).logits.item(), abs=1e-4)
    with pytest.raises(UsageError, match="reward model's adapter"):
        check_model(str(tmp_path), "lm")


def test_the_adapter_of_rm_scores_as_its_merged_model_does(adapter, train):
    final = train("rm", adapter, "--steps 2") / "final"
    assert scores_at_end_token(str(final / "adapter"))
    completion = Completion(0, {"prompt": [turn("user", "Hi")]}, "Yo", None)
    models = (RewardModel(str(folder), None, CPU) for folder in (final, final / "adapter"))
    merged, apart = (model([completion])[0] for model in models)
    assert apart == pytest.approx(merged, abs=1e-4) and abs(merged) > 0.01


def test_an_adapter_beside_full_weights_is_applied_to_them(tiny_lm, adapter, train, capsys):
    shutil.copytree(tiny_lm, adapter, dirs_exist_ok=True)
    edit_json(adapter / CONFIG, base_model_name_or_path="/gone")
    assert_same_model(adapter, load(adapter))
    assert "the weights beside it" in capsys.readouterr().err
    assert fingerprint(str(adapter)) != fingerprint(str(tiny_lm))
    final = train("dpo", adapter, "--steps 1") / "final"
    assert_same_model(final / "adapter", load(final))


def test_an_adapters_own_tokenizer_wins_and_stays_with_it(adapter, train):
    edit_json(make_tokenizer(adapter) / "tokenizer.json", normalizer={"type": "Lowercase"})
    final = train("dpo", adapter, "--steps 1") / "final"
    for folder in final, final / "adapter":
        assert "Lowercase" in (folder / "tokenizer.json").read_text()


def test_an_adapter_on_the_hub_finds_its_base_at_the_named_revision(hub, tiny_lm, adapter):  # noqa: F811
    def push(name, folder):
        hub.push(name, {path.name: path.read_bytes() for path in folder.iterdir()})

    theirs = PeftModel.from_pretrained(load(tiny_lm), adapter)
    push("owner/base", tiny_lm)
    hub.refs["owner/base", "v1"] = hub.refs["owner/base", "main"]
    hub.push("owner/base", {"model.safetensors": b"broken"})
    edit_json(adapter / CONFIG, base_model_name_or_path="owner/base", revision="v1")
    push("owner/adapter", adapter)
    assert_same_model("owner/adapter", theirs)


@pytest.mark.parametrize("layout", ["", "--tp 2"])
def test_an_adapter_trains_on_ranks_as_it_does_alone(jobs, layout):
    make_adapter(jobs.model("llama"), jobs.folder / "adapter")
    job, out = jobs.on(2, "dpo", "adapter", layout)
    job.succeeded()
    assert_same_run(out, jobs.alone("dpo", "adapter", ""), jobs.model("llama"))


def test_lora_targets_choose_the_projections(tiny_lm, train):
    final = train("dpo", tiny_lm, "--steps 1 --lora-rank 2 --lora-targets v_proj 1.mlp.up_proj")
    base, final = load_file(tiny_lm / "model.safetensors"), final / "final"
    merged = load_file(final / "model.safetensors")
    changed = {k.removeprefix("model.layers.") for k in base if not base[k].equal(merged[k])}
    expected = "0.self_attn.v_proj", "1.self_attn.v_proj", "1.mlp.up_proj"
    assert changed == {f"{name}.weight" for name in expected}
    assert_same_model(final, AutoPeftModelForCausalLM.from_pretrained(final / "adapter"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-rank 4", "its own rank 3"),
        ("--lora-rank 3 --lora-alpha 6", "alpha 5"),
        ("--lora-rank 3 --lora-targets q_proj", "its own targets"),
        ("--lora-rank 3 --lora-targets proj", "choose among q_proj, k_proj"),
        ("--lora-targets q_proj", "needs --lora-rank"),
        ("--from-scratch", "would drop the adapter"),
    ],
)
def test_flags_that_contradict_an_adapter_are_refused(adapter, train, capsys, flags, cause):
    assert cause in refusal(capsys, train, "dpo", adapter, flags)


def test_flags_may_repeat_an_adapters_settings(adapter, train):
    flags = "--steps 1 --lora-rank 3 --lora-alpha 5 --lora-targets down_proj q_proj"
    config = json.loads((train("dpo", adapter, flags) / "final/adapter" / CONFIG).read_text())
    assert config["target_modules"] == ["down_proj", "q_proj"]


def test_what_we_lack_is_refused_by_name(adapter, tmp_path):
    saved = (adapter / CONFIG).read_text()
    for changes, cause in [
        ({"use_dora": True}, "use_dora True (DoRA)"),
        ({"rank_pattern": {"q_proj": 2}}, "per-module ranks"),
        ({"alpha_pattern": {"q_proj": 2}}, "per-module alphas"),
        ({"new_in_peft": 1}, "new_in_peft"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"r": "3"}, "r is '3'"),
        ({"r": 4}, "but rank 4 on"),
        ({"lora_alpha": None}, "lora_alpha is None"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": str(adapter)}, "has no config.json"),
        ({"base_model_name_or_path": f"file://{adapter / CONFIG}"}, "If it has moved"),
    ]:
        (adapter / CONFIG).write_text(json.dumps(json.loads(saved) | changes))
        with pytest.raises(UsageError) as caught:
            check_model(str(adapter), "lm")
        assert cause in str(caught.value) and str(adapter) in str(caught.value)


def test_tensors_that_do_not_fit_are_refused(adapter):
    saved = {key: x.clone() for key, x in load_file(adapter / WEIGHTS).items()}
    for tensors, cause in [
        (saved | {"base_model.model.lm_head.lora_A.weight": torch.ones(3, 32)}, "lm_head.lora_A"),
        (saved | {"base_model.model.lm_head.weight": torch.ones(259, 32)}, "modules_to_save"),
        ({k: x for k, x in saved.items() if k != f"{Q}.lora_B.weight"}, "lacks layers.0"),
        ({}, "no weights"),
    ]:
        save_file(tensors, adapter / WEIGHTS)
        with pytest.raises(UsageError, match=cause):
            check_model(str(adapter), "lm")
