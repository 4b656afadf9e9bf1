"""LoRA against PEFT, and in each script."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from scripts import flags, run, steps, write_lines
from test_core.test_model import assert_near, classifier, make_samples, their_output
from tiny import END_OF_TEXT, edit_json, make_model
from transformers import AutoModelForCausalLM

from data import pack
from generate import Sampling, generate
from infra.accel.compute import Compute
from infra.accel.lora import Lora, LoraLinear, WithoutAdapters, adapters
from infra.hf.export import export
from infra.hf.weights import load_lm, load_scalar
from infra.inputs import Inputs
from infra.run import Run
from infra.text.tokenizer import load_tokenizer
from model import infer

CPU, LORA, SAMPLES = Compute(device="cpu"), Lora(rank=3, alpha=5.0), make_samples()
PAIRS = [{"prompt": f"{i}+1=", "chosen": str(i + 1), "rejected": "no idea"} for i in range(4)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def moved(model):
    """As after training. At the start B is zero, which hides any mistake."""
    generator = torch.Generator().manual_seed(0)
    for p in model.parameters():
        if p.requires_grad:
            p.data += 0.1 * torch.randn(p.shape, generator=generator).to(p)
    return model


def exported(model, source, folder):
    export(model, str(source), load_tokenizer(str(source)), folder)
    return folder


def their_logp(theirs):
    return their_output(theirs, SAMPLES, 1.0)[1]


@pytest.fixture
def train(tiny_lm, tiny_rm, tmp_path):
    """Run a script on four rows, and return its folder."""

    def train(script, *parts, out="out", model=tiny_lm):
        rows = {"sft": [{"messages": CHAT}] * 4, "dpo": PAIRS, "rm": PAIRS}.get(script)
        data = write_lines(tmp_path / "rows.jsonl", rows or [{"prompt": "Hi"}] * 4)
        sampling = () if rows else ("--max-new-tokens 5 --group-size 2 --reward", tiny_rm)
        common = ("--batch-size 4 --lr 0.01 --cache-dir", tmp_path / "cache", "--data", data)
        run(script, "--model", model, "--out-dir", tmp_path / out, *common, *sampling, *parts)
        return tmp_path / out

    return train


@pytest.mark.parametrize("variant", [{}, {"arch": "qwen2", "tie_word_embeddings": True}])
def test_logprobs_and_gradients_equal_those_of_peft_with_the_exported_adapter(tmp_path, variant):
    source = make_model(tmp_path / "source", **variant)
    model = moved(load_lm(str(source), CPU, True, lora=LORA))
    out = exported(model, source, tmp_path / "out")
    theirs = AutoPeftModelForCausalLM.from_pretrained(out / "adapter", is_trainable=True)
    logp, expected = model(pack(SAMPLES)).logp, their_logp(theirs)
    assert_near(logp, expected)
    assert_near(logp, their_logp(AutoModelForCausalLM.from_pretrained(out)))
    assert (logp - their_logp(AutoModelForCausalLM.from_pretrained(source))).abs().max() > 0.1

    (logp.mean() + expected.mean()).backward()
    gradients = {
        key.removeprefix("base_model.model.model.").replace(".default", ""): p.grad
        for key, p in theirs.named_parameters()
        if p.requires_grad
    }
    ours = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(ours, gradients, atol=1e-5, rtol=1e-4)


def test_adapters_start_as_peft_starts_them_and_draw_none_of_the_runs_numbers(tiny_lm):
    state = torch.get_rng_state()
    layers = adapters(load_lm(str(tiny_lm), CPU, True, lora=Lora(64, 1.0)))
    assert torch.equal(torch.get_rng_state(), state)
    config = LoraConfig(r=64, target_modules="all-linear")
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_lm), config).model.model
    for name, layer in layers.items():
        expected = theirs.get_submodule(name).lora_A["default"].weight.std().item()
        assert layer.lora_A.weight.std().item() == pytest.approx(expected, rel=0.06)
        assert not layer.lora_B.weight.any()
    assert len({layer.lora_A.weight[0, 0].item() for layer in layers.values()}) == 14


@pytest.mark.parametrize("kind", ["lm", "reward"])
def test_a_reward_model_trains_its_head_and_peft_scores_the_same(tmp_path, tiny_lm, tiny_rm, kind):
    source = {"lm": tiny_lm, "reward": tiny_rm}[kind]
    model = moved(load_scalar(str(source), CPU, True, new_head_ok=True, lora=LORA))
    assert model.score.weight.requires_grad
    out, sample = exported(model, source, tmp_path), SAMPLES[0]
    base = type(classifier(out)).from_pretrained(source, num_labels=1)
    for theirs in (classifier(out), PeftModel.from_pretrained(base, out / "adapter")):
        expected = theirs(torch.tensor([sample.prompt + sample.response])).logits[0, 0]
        assert_near(infer(model, [sample], 99, shift=False).value[-1], expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("int8", [False, True])
def test_with_adapters_off_a_trained_policy_is_the_frozen_model_to_the_bit(tiny_lm, dtype, int8):
    compute = Compute(dtype=dtype)
    policy = moved(load_lm(str(tiny_lm), compute, True, lora=LORA, int8=int8))
    assert policy.embed_tokens.weight.dtype == compute.torch_dtype
    batch = pack(SAMPLES, policy.device)
    before = policy(batch).logp
    logp = WithoutAdapters(policy)(batch).logp
    assert not logp.requires_grad and not torch.equal(logp, before)
    assert torch.equal(
        logp, infer(load_lm(str(tiny_lm), compute, False, int8=int8), SAMPLES, 999)[0]
    )
    assert torch.equal(policy(batch).logp, before)


@pytest.mark.parametrize("int8", [False, True])
def test_generation_uses_the_adapters_unless_they_are_off(tiny_lm, int8):
    compute = Compute()
    policy = moved(load_lm(str(tiny_lm), compute, True, lora=LORA, int8=int8))
    frozen = load_lm(str(tiny_lm), compute, False, int8=int8)
    tolerance = 1e-4 if compute.torch_dtype == torch.float32 else 0.15
    for sampler, scorer in [(policy, policy), (WithoutAdapters(policy), frozen)]:
        responses = generate(sampler, [[1, 2, 3], [9]], Sampling(max_new_tokens=8), 2)
        logp = torch.cat([r.output.logp for r in responses])
        assert_near(logp, infer(scorer, responses, 99).logp, tolerance)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@torch.no_grad()
def test_the_compiler_keeps_the_scale():
    layer = LoraLinear(torch.nn.Linear(8, 6, bias=False), LORA).to(Compute().torch_device)
    x = torch.randn(5, 8, device=layer.base.weight.device)
    assert_near(torch.compile(layer)(x), x @ layer.merged().T)


def test_on_an_int8_base_the_merged_model_is_the_one_that_was_trained(tiny_lm, tmp_path):
    model = moved(load_lm(str(tiny_lm), CPU, True, lora=LORA, int8=True))
    out, logp = exported(model, tiny_lm, tmp_path), model(pack(SAMPLES)).logp
    assert_near(logp, their_logp(AutoModelForCausalLM.from_pretrained(out)))
    on_exact_base = their_logp(AutoPeftModelForCausalLM.from_pretrained(out / "adapter"))
    assert 1e-3 < (logp - on_exact_base).abs().max() < 0.2

    exported(load_lm(str(tiny_lm), CPU, True), tiny_lm, out)
    assert not list(out.glob("adapter/*"))  # it would pass for this model's


def test_an_update_too_small_for_bfloat16_survives_merging(tiny_lm, tmp_path):
    model = moved(load_lm(str(tiny_lm), Compute("cpu", "bfloat16"), True, lora=Lora(3, 1e-3)))
    layer = model.layers[0].mlp.up_proj
    merged = load_file(exported(model, tiny_lm, tmp_path) / "model.safetensors")
    update = merged["model.layers.0.mlp.up_proj.weight"] - layer.base.weight
    assert_near(update, layer.lora_B.weight @ layer.lora_A.weight * 1e-3 / 3, 1e-7)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("sft", "--param-dtype bfloat16 --activation-checkpointing"),
        ("rm", "--quantize base"),
        ("dpo", "--precompute-ref"),
        ("grpo", "--quantize base --activation-checkpointing"),
        ("ppo", ""),
        ("ppo", "--critic reward"),
    ],
)
def test_each_script_trains_only_adapters_and_resumes_exactly(train, tiny_lm, script, options):
    options += " --lora-rank 2"
    out = train(script, options, "--steps 3")
    first, *_, last = steps(out)
    if script in ("dpo", "grpo", "ppo"):  # the reference stays where the policy started
        metric = "margin" if script == "dpo" else "kl"
        assert abs(first[metric]) < (0.02 if torch.cuda.is_available() else 1e-5)
        assert abs(last[metric]) > 1e-3
    base, final = (load_file(f / "model.safetensors") for f in (tiny_lm, out / "final"))
    changed = {
        k for k in base if k in final and not torch.allclose(base[k], final[k].float(), 0.01)
    }
    assert changed == {key for key in base if "_proj" in key}
    adapter = load_file(out / "final/adapter/adapter_model.safetensors")
    assert all(x.any() for x in adapter.values())
    index = (out / "checkpoints/step-000003/.metadata").read_bytes()
    assert b"lora_A" in index and b"embed_tokens" not in index and b".base." not in index

    train(script, options, "--steps 1", out="again")
    again = train(script, options, "--steps 3 --resume", out="again")
    if not torch.cuda.is_available():  # where sums have no fixed order
        resumed = load_file(again / "final/model.safetensors")
        torch.testing.assert_close(resumed, final, atol=0, rtol=0)


def test_the_reference_holds_no_weights_unless_it_is_named(tiny_lm, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", PAIRS)
    args = flags("dpo", "--lora-rank 2 --model", tiny_lm, "--data", data, "--out-dir", tmp_path)
    inputs = Inputs(args, Run(args), "pairs")
    reference, policy = inputs.load_reference(None), inputs.load_policy()
    assert reference.embed_tokens is policy.embed_tokens
    assert inputs.load_reference(None).embed_tokens is policy.embed_tokens
    assert inputs.load_policy() is not policy
    named = inputs.load_reference(str(tiny_lm))
    assert named.embed_tokens is not policy.embed_tokens and not adapters(named)


@pytest.mark.parametrize("role", ["model", "critic"])
def test_resuming_on_a_changed_base_is_refused(train, tiny_lm, tmp_path, capsys, role):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    parts = ("sft",) if role == "model" else ("ppo", "--critic", base)
    model = base if role == "model" else tiny_lm
    train(*parts, "--lora-rank 2 --steps 1", model=model)
    make_model(base, seed=7)
    with pytest.raises(SystemExit):
        train(*parts, "--lora-rank 2 --steps 2 --resume", model=model)
    assert f"the {role} under" in capsys.readouterr().err


def test_alpha_reaches_the_adapter_and_needs_a_rank(train, capsys):
    adapter = train("sft", "--lora-rank 2 --lora-alpha 6 --steps 1") / "final/adapter"
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 6)
    assert "never learn to stop" not in capsys.readouterr().err
    with pytest.raises(SystemExit):
        train("sft", "--lora-alpha 6", out="other")
    assert "needs" in capsys.readouterr().err


def test_a_turn_end_that_the_base_does_not_know_brings_a_warning(train, tiny_lm, tmp_path, capsys):
    base = shutil.copytree(tiny_lm, tmp_path / "base")
    for name in ("config.json", "generation_config.json"):
        edit_json(base / name, eos_token_id=END_OF_TEXT)
    train("sft", "--lora-rank 2 --steps 1", model=base)
    assert "ends turns with <|im_end|>" in capsys.readouterr().err
