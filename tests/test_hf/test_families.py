"""Families whose blocks come from transformers, against transformers on each text alone."""

import functools
import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from launcher import weights
from peft import LoraConfig, PeftModel, get_peft_model
from probes import assert_matches, assert_same_gradient, logprobs, refusal, traced
from safetensors.torch import load_file, save_file
from scripts import ROOT, run, steps
from test_core.test_model import assert_near, make_samples, their_output
from tiny import VOCAB_SIZE, edit_json, make_model, make_tokenizer

from data import Sample, pack
from generate import Sampling, generate
from infra.accel.compute import Compute
from infra.accel.lora import Lora, adapters
from infra.dist import ranks
from infra.dist.rank_batches import padded
from infra.errors import UsageError
from infra.hf import family_check, family_model, soft_caps
from infra.hf.export import export
from infra.hf.model_config import scores_at_end_token
from infra.hf.weights import check_model, load_lm, load_scalar
from infra.text.tokenizer import load_tokenizer
from model import infer

CPU, SAMPLES = Compute(device="cpu"), make_samples()
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
GEMMA = MIXED | {"head_dim": 12, "query_pre_attn_scalar": 5}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 256.0, "llama_4_scaling_beta": 0.5}
FAMILIES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
    "phi3": {"sliding_window": 6},
    "olmo2": {},
    "olmo3": MIXED,
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "ministral3": {
        "head_dim": 8,
        "rope_parameters": YARN | {"original_max_position_embeddings": 8},
    },
    "mixtral": EXPERTS | {"num_local_experts": 11},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "cohere": {"logit_scale": 0.3},
    "phi": {},  # its head has a bias
}
PAIR = Sample([5, 6, 7, 8, 9, 10], [11, 12, 13, 258]), Sample([5, 6, 7, 8, 9, 10], [14, 15])


@functools.cache
def _made(base, arch, kind):
    return make_model(base / f"{arch}-{kind}", kind, arch, **FAMILIES[arch])


@pytest.fixture
def family(tmp_path_factory):
    return lambda arch, kind="lm": _made(tmp_path_factory.getbasetemp(), arch, kind)


def load(folder, head="CausalLM"):
    """With eager attention, since transformers' default leaves out Gemma 2's cap."""
    auto = getattr(transformers, f"AutoModelFor{head}")
    model, report = auto.from_pretrained(
        folder,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    model.get_input_embeddings().padding_idx = None
    return model


def exported(model, source, folder):
    export(model, str(source), load_tokenizer(str(source)), folder)
    return folder


def their_logp(theirs, samples=SAMPLES):
    return their_output(theirs, samples, 1.0)[1]


@torch.no_grad()
def moved(model):
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        p += 0.05 * torch.randn(p.shape, generator=torch.Generator().manual_seed(p.numel()))
    return model


def refused(folder, head="lm"):
    with pytest.raises(UsageError) as caught:
        check_model(str(folder), head)
    assert str(folder) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("arch", FAMILIES)
def test_sampling_a_dpo_gradient_and_an_export_equal_those_of_transformers(family, arch, tmp_path):
    source = family(arch)
    ours, theirs = load_lm(str(source), CPU, True), load(source)
    prompts = [[*range(20), 1], [*range(20), 2, 3], [9]]
    responses = generate(ours, prompts, Sampling(max_new_tokens=7, temperature=0.7), 2, places=4)
    _, logp, entropy = their_output(theirs, responses, 0.7)
    assert_near(torch.cat([r.output.logp for r in responses]), logp)
    assert_near(infer(ours, responses, 999, 0.7).entropy, entropy)

    batch = pack(PAIR)
    sums = (
        batch.sum(ours(batch).logp),
        [logprobs(theirs, s.prompt, s.response)[0].sum() for s in PAIR],
    )
    for chosen, rejected in sums:
        (-F.logsigmoid(0.1 * (chosen - rejected))).backward()
    for p in ours.parameters():  # a step of SGD, so that the export shows the gradient too
        p.data -= p.grad
    again = load(exported(ours, source, tmp_path))
    found = {key: p - again.get_parameter(key) for key, p in theirs.named_parameters()}
    assert_same_gradient(found, {key: p.grad for key, p in theirs.named_parameters()})
    assert_near(infer(ours, SAMPLES, 999).logp, their_logp(again), 3e-4)
    assert (
        load_file(tmp_path / "model.safetensors").keys()
        == load_file(source / "model.safetensors").keys()
    )
    assert again.config.architectures == [type(again).__name__]


@pytest.mark.parametrize("arch", ["gemma2", "phi"])
def test_caps_and_biases_hold_across_chunks(family, arch, monkeypatch):
    monkeypatch.setattr(soft_caps, "_CHUNK", 200)
    ours, theirs = load_lm(str(family(arch)), CPU, True), load(family(arch))
    samples = [*SAMPLES[-2:], *PAIR]
    out, expected = ours(pack(samples), 0.7, with_logits=True), their_output(theirs, samples, 0.7)
    for found, value in zip((out.logp, out.entropy), expected[1:], strict=True):
        assert_near(found, value)
        (found.sum() + value.sum()).backward(retain_graph=True)
    assert_near(out.logits.log_softmax(1), (expected[0] / 0.7).log_softmax(1))
    gradients = {ours.our_name(key): p.grad for key, p in theirs.named_parameters()}
    assert_same_gradient({key: p.grad for key, p in ours.named_parameters()}, gradients)

    ours.zero_grad()  # a rank with no targets must reach the same weights as the others
    ours(padded(pack(PAIR, rows=[]), 2)).logp.sum().backward()
    assert all(p.grad is not None and not p.grad.any() for p in ours.parameters())


@pytest.mark.parametrize("arch", ["gemma2", "mixtral", "phi"])
def test_in_bfloat16_the_policy_is_its_frozen_copy_and_samples_as_it_trains(family, arch):
    compute = Compute(device="cpu", dtype="bfloat16")
    policy, frozen = (load_lm(str(family(arch)), compute, trains) for trains in (True, False))
    assert frozen.embed_tokens.weight.dtype == torch.bfloat16
    assert torch.equal(policy(pack(PAIR)).logp, frozen(pack(PAIR)).logp)
    [response] = generate(policy, [PAIR[0].prompt], Sampling(max_new_tokens=5))
    assert_near(response.output.logp, infer(policy, [response], 99).logp, 0.05)


@pytest.mark.parametrize(("arch", "kind"), [("gemma2", "reward"), ("gpt2", "lm"), ("phi", "lm")])
def test_a_scalar_head_scores_as_transformers_does(family, arch, kind, tmp_path):
    source = family(arch, kind)
    model = moved(load_scalar(str(source), CPU, True, new_head_ok=True))
    theirs = load(exported(model, source, tmp_path), "SequenceClassification")
    expected = theirs(torch.tensor([PAIR[0].prompt + PAIR[0].response])).logits[0, 0]
    for ours in model, load_scalar(str(tmp_path), CPU, False):
        assert_near(infer(ours, PAIR[:1], 99, shift=False).value[-1], expected)
    assert scores_at_end_token(str(tmp_path)) and not scores_at_end_token(str(source))


def test_a_value_head_reads_the_states_without_the_logits_scale(family):
    model, sample = load_lm(str(family("granite")), CPU, True), PAIR[0]
    head = model.add_scalar_head().weight.data.normal_()
    states = load(family("granite")).model(torch.tensor([sample.prompt + sample.response]))[0]
    assert_near(infer(model, [sample], 99, shift=False).value[-1], states[0, -1] @ head[0])


@pytest.mark.parametrize("arch", ["gpt2", "gpt_neox", "mixtral"])
def test_adapters_go_to_peft_and_come_back(family, arch, tmp_path, capsys):
    source = family(arch)
    model = moved(load_lm(str(source), CPU, True, lora=Lora(2, 3.0)))
    assert len(adapters(model)) == 8
    assert ("does not reach the experts" in capsys.readouterr().err) == (arch == "mixtral")
    out, logp = exported(model, source, tmp_path / "ours"), infer(model, SAMPLES, 999).logp
    theirs = PeftModel.from_pretrained(load(source), out / "adapter")
    theirs.save_pretrained(tmp_path / "theirs")
    assert_near(logp, their_logp(theirs))
    assert_near(logp, their_logp(load(out)))
    assert_near(logp, infer(load_lm(str(tmp_path / "theirs"), CPU, False), SAMPLES, 999).logp)


@pytest.mark.parametrize(
    ("outer", "inner"), [("gemma3", "gemma3_text"), ("mistral3", "ministral3")]
)
def test_the_text_model_of_a_multimodal_checkpoint_loads(family, tmp_path, capsys, outer, inner):
    text = json.loads((family(inner) / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4, "head_dim": 4}
    config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config=vision)
    auto, source = transformers.AutoModelForImageTextToText, tmp_path / "source"
    moved(auto.from_config(config)).save_pretrained(make_tokenizer(source))
    theirs = auto.from_pretrained(source)
    model = load_lm(str(source), CPU, True, lora=Lora(2, 3.0))
    assert "leaves out multi_modal_projector" in capsys.readouterr().err
    assert_near(infer(model, PAIR, 99).logp, their_logp(theirs, PAIR))

    out, logp = exported(moved(model), source, tmp_path / "out"), infer(model, PAIR, 99).logp
    assert_near(logp, their_logp(load(out), PAIR))
    assert_near(logp, their_logp(PeftModel.from_pretrained(theirs, out / "adapter"), PAIR))
    settings = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    theirs = get_peft_model(auto.from_pretrained(source), settings)  # on the vision tower too
    theirs.save_pretrained(tmp_path / "theirs")
    model = load_lm(str(tmp_path / "theirs"), CPU, False)
    assert_near(infer(model, PAIR, 99).logp, their_logp(theirs, PAIR))


def test_an_old_file_without_the_trunks_prefix_loads(family, tmp_path):
    folder = shutil.copytree(family("gpt2"), tmp_path / "old")
    stored = load_file(family("gpt2") / "model.safetensors")
    tensors = {key.removeprefix("transformer."): x for key, x in stored.items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, folder / "model.safetensors")
    logp = infer(load_lm(str(folder), CPU, False), PAIR, 99).logp
    assert_near(logp, their_logp(load(family("gpt2")), PAIR))


def test_from_scratch_starts_as_the_family_does(family):
    torch.manual_seed(0)
    model = load_lm(str(family("gemma2")), CPU, True, from_scratch=True)
    assert not model.norm.weight.any()  # Gemma adds 1 to it
    assert model.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)


# In the scripts


def job_model(jobs, family, arch):
    shutil.copytree(family(arch), jobs.folder / arch, dirs_exist_ok=True)
    return arch


@pytest.mark.parametrize(
    ("script", "arch", "flags"),
    [("ppo", "gemma2", "--update-epochs 1"), ("dpo", "mixtral", "--activation-checkpointing")],
)
def test_fsdp_trains_as_one_process_does(jobs, family, script, arch, flags):
    jobs.check(2, "", script, job_model(jobs, family, arch), flags)


@pytest.mark.parametrize(
    ("script", "arch", "flags"),
    [
        ("dpo", "gpt2", "--lora-rank 2 --quantize base --offload parameters"),
        ("grpo", "phi", "--group-size 2 --kl-coeff 0.1 --quantize rollout --offload idle"),
    ],
)
def test_a_run_with_memory_options_resumes_exactly(jobs, family, apart, script, arch, flags):
    whole, again = jobs.alone(script, job_model(jobs, family, arch), flags), jobs.new_folder()
    first, second = (line["margin" if script == "dpo" else "kl"] for line in steps(whole))
    assert abs(first) < 1e-6 < abs(second) and steps(whole)[1].get("sampler_kl", 0) < 0.01
    for more in "--steps 1", "--resume":
        run(script, *jobs.flags(script, arch, f"{flags} {more}", again))
    torch.testing.assert_close(weights(again), weights(whole), atol=0, rtol=0)


def distil(jobs, family, folder, student, teacher, flags=""):
    models = "--model", family(student), "--teacher", family(teacher)
    shape = "--steps 1 --batch-size 3 --max-new-tokens 5 --log-samples 9 --temperature 0.7"
    return traced("distill", folder, *models, "--data", jobs.folder / "prompts.jsonl", shape, flags)


@pytest.mark.parametrize(
    ("student", "teacher", "divergence"),
    [("granite", "cohere", "reverse"), ("gemma2", "phi", "sampled")],
)
def test_distillation_sees_each_familys_own_logits(
    jobs, family, tmp_path, student, teacher, divergence
):
    trace = distil(jobs, family, tmp_path, student, teacher, f"--divergence {divergence}")
    samples = [Sample(line["prompt_ids"], line["response_ids"]) for line in trace.samples()]
    theirs = load(family(student))
    logits, logp, _ = their_output(theirs, samples, 0.7)
    with torch.no_grad():
        taught, logp_teacher, _ = their_output(load(family(teacher)), samples, 0.7)
    s, t = ((x / 0.7).log_softmax(1) for x in (logits, taught))
    loss = (s.exp() * (s - t)).sum(1).mean()
    if divergence == "sampled":
        loss = ((logp - logp_teacher).detach() * (1 + logp - logp.detach())).mean()
    assert_matches(trace, theirs, loss)


@pytest.mark.parametrize(("student", "teacher"), [("gemma2", "granite"), ("granite", "phi")])
def test_the_fused_divergence_refuses_a_cap_or_a_bias(
    jobs, family, tmp_path, capsys, student, teacher
):
    message = refusal(capsys, distil, jobs, family, tmp_path, student, teacher)
    assert f"{family(student if student == 'gemma2' else teacher)} does more to its" in message


def test_options_that_cannot_work_are_refused_at_start(jobs, family, capsys, monkeypatch):
    flags = jobs.flags("sft", job_model(jobs, family, "gpt2"), "--compile", jobs.new_folder())
    assert "--compile fuses only" in refusal(capsys, run, "sft", *flags)
    monkeypatch.setattr(ranks.world, "layout", ranks.ParallelArgs(tp=2))
    assert "--tp splits only" in refused(family("gpt2"))


def test_llama_mistral_and_qwen_never_import_transformers(jobs, family):
    flags = " ".join(jobs.flags("dpo", "qwen3", "--lora-rank 2", jobs.new_folder()))
    code = f"""import sys
sys.modules["transformers"] = None
from scripts import run
run("dpo", {flags!r})
run("dpo", {flags!r}, "--model {family("gpt2")} --out-dir {jobs.new_folder()}")"""
    argv = [sys.executable, "-c", f"import sys; sys.path.append('tests')\n{code}"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'plainrlhf[transformers]'" in done.stderr
    assert "'gpt2' needs" in done.stderr


# What is refused


def config_only(folder, arch, **settings):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2}
    raw = {"model_type": arch, "num_attention_heads": 4, "pad_token_id": 0} | sizes | settings
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


@pytest.mark.parametrize(
    ("arch", "settings", "cause"),
    [
        ("qwen3_5", {}, "has linear_attention layers, whose state would run"),
        ("llama4_text", {}, "has chunked_attention layers"),
        ("gpt_oss", {"num_key_value_heads": 2, "num_local_experts": 4}, "takes sinks"),
        ("bloom", {}, "cannot be replaced"),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "no causal language model"),
        ("modernbert-decoder", {}, "not one list beside its embedding"),
        ("gemma2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gemma2", {"hidden_size": "wide"}, "cannot read it as gemma2"),
        ("own", {"auto_map": {"AutoConfig": "own.Config"}}, "(auto_map) is never run"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "mixes tokens in some other way"),
        ("hyperclovax", {"logits_scaling": 2.0}, "more than its head gives (see logits_scaling)"),
    ],
)
def test_what_cannot_be_exact_is_refused_before_any_weights(tmp_path, arch, settings, cause):
    assert cause in refused(config_only(tmp_path, arch, **settings))


def test_weights_outside_the_trunk_are_refused_by_name(tmp_path, monkeypatch):
    def with_more(text, build=family_check.their_skeleton):
        lm = build(text)
        lm.before_head = torch.nn.Linear(4, 4, bias=False)
        return lm

    monkeypatch.setattr(family_check, "their_skeleton", with_more)
    assert "before_head.weight outside its blocks" in refused(config_only(tmp_path, "olmo2"))


def test_the_check_finds_linear_attention_that_nothing_names(tmp_path, monkeypatch):
    monkeypatch.setattr("infra.hf.family_config._check_supported", lambda outer, text: None)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 2}
    kinds = ["full_attention", "linear_attention"]
    folder = config_only(tmp_path, "qwen3_5_text", layer_types=kinds, **heads)
    assert "mixes tokens in some other way" in refused(folder)


def test_the_check_finds_a_window_that_the_pool_forgets_however_long(tmp_path, monkeypatch):
    folder = config_only(tmp_path, "olmo3", **MIXED | {"sliding_window": 4096})
    monkeypatch.setattr(family_model, "_new_pool", lambda plug, config, *args: plug(*args))
    assert "with a KV cache" in refused(folder)
    family_check._checked_config.cache_clear()


def test_a_checkpoints_own_code_is_not_run_nor_exported(family, tmp_path, capsys):
    folder = shutil.copytree(family("phi3"), tmp_path / "own")
    (folder / "own.py").write_text("raise SystemExit")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=code, _attn_implementation="own")
    out = exported(load_lm(str(folder), CPU, False), folder, tmp_path / "out")
    assert "(auto_map) is not run" in capsys.readouterr().err
    assert "auto_map" not in (out / "config.json").read_text()


def test_no_position_passes_a_limit_beyond_which_it_would_be_wrong(family, tmp_path, capsys):
    folder = shutil.copytree(family("phi3"), tmp_path / "long")
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    edit_json(folder / "config.json", rope_parameters=rope, original_max_position_embeddings=30)
    model = load_lm(str(folder), CPU, False)
    assert "limited to 30 positions" in capsys.readouterr().err
    samples = [Sample([1] * 20, [2] * n) for n in (10, 12)]
    assert_near(infer(model, samples[:1], 99).logp, their_logp(load(folder), samples[:1]))
    with pytest.raises(UsageError, match="has to read 31 tokens"):
        infer(model, samples[1:], 99)


def test_tensors_that_do_not_fit_are_refused(family, tmp_path):
    folder = shutil.copytree(family("mixtral"), tmp_path / "model")
    stored = load_file(family("mixtral") / "model.safetensors")
    expert = "model.layers.1.block_sparse_moe.experts.3."
    for changes, cause in [
        ({f"{expert}w1.weight": None}, "do not fit together"),
        ({f"{expert}w2.weight": None}, "has shape"),
        ({"model.norm.weight": None}, "lack norm.weight"),
        ({"model.extra.weight": torch.ones(1)}, "no place for model.extra"),
    ]:
        tensors = {key: x for key, x in (stored | changes).items() if x is not None}
        save_file(tensors, folder / "model.safetensors")
        assert cause in refused(folder)


def test_the_retired_cache_which_has_one_window_for_all_layers_is_refused(family):
    model = load_lm(str(family("olmo3")), CPU, False)
    model.new_cache = model.new_cache
    with pytest.raises(UsageError, match="plug in a `new_pool`"):
        generate(model, [[1]], Sampling())
