"""16-bit products: small updates show, the export is what was evaluated, and float16 is scaled."""

import json
import math

import pytest
import torch
from launcher import weights
from probes import assert_same_gradient, gradients, load, logprobs
from runs import result
from safetensors.torch import load_file, save_file
from scripts import evaluations, run, steps, write_lines
from tiny import IM_END, make_model

import infra.accel.loss_scale
from data import Sample, pack
from infra.accel.compute import Compute
from infra.accel.lora import Lora
from infra.accel.loss_scale import LossScale
from infra.accel.rounding_cells import spread_in_cells
from infra.errors import UsageError
from infra.hf.weights import load_lm
from infra.optim import OptimArgs, Optimizer

CPU = torch.device("cpu")
HALVES = ["bfloat16", "float16"]
SAMPLES = [Sample([1, 2, 3], [4, 5, 6]), Sample([1, 2, 3], [7, 8]), Sample([9], [3] * 20)]


def stored_in_bfloat16(folder, **config):
    file = make_model(folder, hidden_size=64, **config) / "model.safetensors"
    save_file({k: x.bfloat16() for k, x in load_file(file).items()}, file, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stored_in_bfloat16(tmp_path_factory.mktemp("half"), arch="qwen2")


# Cells


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_stays_in_its_cell_and_the_others_stay_put(dtype):
    grid = torch.arange(-(2**15), 2**15).short().view(dtype).float().view(256, 256)
    start = torch.cat([grid, grid * (1 + 2**-13)]).nan_to_num(0.0, math.inf, -math.inf)
    moved = start.clone()
    spread_in_cells("a", moved, dtype, CPU)
    assert torch.equal(moved.to(dtype).view(torch.int16), start.to(dtype).view(torch.int16))
    movable = (start == start.to(dtype)) & (start != 0) & start.isfinite()
    assert torch.equal(moved[~movable], start[~movable])
    assert (moved != start)[movable].float().mean() > 0.99


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("step", [3e-6, -3e-6])
def test_on_average_the_rounded_weights_follow_a_step_far_below_a_unit(dtype, step):
    start = (torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)) / 10).to(dtype)
    master = start.float()
    spread_in_cells("a", master, dtype, CPU)
    assert ((master + step).to(dtype).double() - start).mean() == pytest.approx(step, rel=0.08)


@pytest.mark.parametrize("dtype", HALVES)
def test_only_trained_matrices_move_and_step_0_is_the_reference_to_the_bit(model, dtype):
    compute = Compute(dtype=dtype)
    policy, reference = (load_lm(str(model), compute, trained) for trained in (True, False))
    stored = {
        k.removeprefix("model."): x for k, x in load_file(model / "model.safetensors").items()
    }
    for name, p in policy.named_parameters():
        assert torch.equal(p.cpu(), stored[name].float()) == (p.ndim == 1), name
    with torch.no_grad():
        batch = pack(SAMPLES, policy.device)
        assert torch.equal(policy(batch).logp, reference(batch).logp)

    exact = load_lm(str(model), Compute(dtype="float32"), True)
    assert all(torch.equal(p.cpu(), stored[name].float()) for name, p in exact.named_parameters())
    adapted = [
        load_lm(str(model), Compute(dtype=x), True, lora=Lora(2, 4.0)) for x in (dtype, "float32")
    ]
    for p, q in zip(*(each.parameters() for each in adapted), strict=True):
        assert torch.equal(p, q.to(p.dtype))


@pytest.fixture
def sft(model, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": " there, you"}])

    def sft(name, flags):
        files = "--model", model, "--data", data, "--eval-data", data, "--out-dir", tmp_path / name
        run("sft", *files, "--steps 10 --batch-size 1", flags)
        return tmp_path / name, [line["eval/loss"] for line in evaluations(tmp_path / name)]

    return sft


def test_16_bit_products_gain_what_float32_gains_from_small_steps(sft):
    gains = {}
    for dtype in ("float32", *HALVES):
        _, (before, after) = sft(dtype, f"--lr 1e-5 --dtype {dtype}")
        gains[dtype] = before - after
    assert gains["float32"] > 0.1
    assert gains == pytest.approx(dict.fromkeys(gains, gains["float32"]), rel=0.1)


# Exports


@pytest.mark.parametrize("dtype", HALVES)
def test_the_export_is_the_model_that_was_evaluated(sft, dtype):
    folder, (_, reported) = sft("run", f"--lr 1e-5 --dtype {dtype}")
    tensors = load_file(folder / "final/model.safetensors")
    assert all(
        x.dtype == getattr(torch, dtype if x.ndim == 2 else "float32") for x in tensors.values()
    )
    logp, _ = logprobs(load(folder / "final"), b"Hi", [*b" there, you", IM_END])
    assert -logp.mean().item() == pytest.approx(reported, abs=0.02)
    _, (again,) = sft("again", f"--model {folder}/final --dtype {dtype} --steps 0")
    assert again == reported

    sft("run", f"--lr 1e-5 --dtype {dtype} --resume --export-dtype float32")
    for name, x in load_file(folder / "final/model.safetensors").items():
        assert x.dtype == torch.float32 and torch.equal(x.to(tensors[name].dtype), tensors[name])
        assert torch.equal(x, tensors[name].float()) == (x.ndim == 1)


@pytest.mark.parametrize(
    ("script", "flags", "rounded"),
    [
        ("rm", "", ("embed_tokens.weight", "_proj.weight")),
        ("sft", "--lora-rank 2", ("embed_tokens.weight", "lm_head.weight")),
    ],
)
def test_scalar_heads_and_merged_adapters_stay_float32(jobs, script, flags, rounded):
    final = jobs.alone(script, "mistral", f"--dtype float16 {flags}") / "final"
    for name, x in load_file(final / "model.safetensors").items():
        assert x.dtype == (torch.float16 if name.endswith(rounded) else torch.float32), name


# float16


@pytest.mark.parametrize(
    ("has_bfloat16", "weights", "expected"),
    [(True, "float32", "bfloat16"), (False, "float32", "float16"), (False, "bfloat16", "bfloat16")],
)
def test_a_card_without_bfloat16_takes_float16(monkeypatch, has_bfloat16, weights, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert Compute(param_dtype=weights).torch_dtype == getattr(torch, expected)
    with pytest.raises(UsageError, match="needs --dtype bfloat16"):
        Compute(dtype="float16", param_dtype="bfloat16")


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        ({}, {}),
        ({"activation_checkpointing": True}, {}),
        ({}, {"lora": Lora(2, 4.0), "int8": True}),
    ],
)
def test_small_gradients_survive_and_other_terms_of_a_loss_keep_their_size(model, options, loading):
    def gradient(dtype, scaled=True):
        policy = load_lm(str(model), Compute(dtype=dtype, **options), True, **loading)
        for _ in range(2 * scaled):  # a second optimiser must not scale it again
            Optimizer(policy, OptimArgs(), 1)
        policy.add_scalar_head()
        for _ in range(2):
            logp, entropy, value = policy(pack(SAMPLES, policy.device))
            penalty = sum(p.square().sum() for p in policy.parameters() if p.requires_grad)
            (1e-6 * ((value - logp + entropy).mean() + penalty / 20)).backward()
        return gradients(policy)

    exact = gradient("float32")
    assert_same_gradient(gradient("float16"), exact, 0.02)
    with pytest.raises(AssertionError):
        assert_same_gradient(gradient("float16", scaled=False), exact, 0.02)


def test_an_overflow_skips_the_step_and_lowers_the_scale_which_later_grows(model, capsys):
    policy = load_lm(str(model), Compute(dtype="float16"), True)
    optimizer, start = Optimizer(policy, OptimArgs(1e-4), 99), policy.norm.weight.clone()

    def step(size):
        (size * policy(pack(SAMPLES, policy.device)).logp.mean()).backward()
        return optimizer.step()

    optimizer.load_state_dict({"steps": 0, "skips": 0, "loss_scale": {"value": 2.0**12}})
    scales = []
    while not math.isfinite((stats := step(100))["grad_norm"]):
        scales.append(stats["loss_scale"])
        assert torch.equal(policy.norm.weight, start)
    assert len(scales) > 1 and scales == [2 ** (12 - i) for i in range(len(scales))]
    assert "The loss scale is halved" in capsys.readouterr().err
    assert not torch.equal(policy.norm.weight, start)
    with pytest.raises(UsageError, match="--dtype float32"):
        for _ in range(10):
            step(math.nan)

    scale = LossScale()
    for _ in range(250):
        scale.update(True)
    assert scale == LossScale(4096, 50)


def test_a_reward_model_that_overflows_float16_names_the_cure(jobs, capsys):
    file = make_model(jobs.folder / "large", "reward") / "model.safetensors"
    save_file({k: x * 1000 if "mlp" in k else x for k, x in load_file(file).items()}, file)
    with pytest.raises(SystemExit, match="2"):
        jobs.alone("ppo", "mistral", f"--dtype float16 --reward {file.parent}")
    assert "needs --dtype float32" in capsys.readouterr().err


def test_a_float16_run_resumes_with_its_scale(train, monkeypatch):
    monkeypatch.setattr(infra.accel.loss_scale, "_GROW_AFTER", 2)
    flags = "--dtype float16 --device cpu --resume --steps"
    whole = train("dpo", "whole", f"{flags} 5")
    train("dpo", "cut", f"{flags} 3")
    assert result(train("dpo", "cut", f"{flags} 5")) == result(whole)
    assert [line["loss_scale"] for line in steps(whole)] == [1024, 1024, 2048, 2048, 4096]
    state = json.loads((whole / "checkpoints/step-000005/state.json").read_text())
    assert state["optimizer"]["loss_scale"] == {"value": 4096, "clean_steps": 1}


# Ranks


def start_too_high(rank):
    LossScale.__init__.__defaults__ = 2.0**19, 0


@pytest.mark.parametrize("layout", ["", "--tp 2", "--replicate 2"])
def test_ranks_have_the_cells_and_the_float16_gradient_of_one_process(jobs, layout):
    if not (folder := jobs.folder / "half").exists():
        stored_in_bfloat16(folder, tie_word_embeddings=True)
    flags = "--dtype float16 --lr 0 --export-dtype float32"
    job, out = jobs.on(2, "sft", "half", f"{flags} {layout}")
    alone = jobs.alone("sft", "half", flags)
    job.succeeded()
    torch.testing.assert_close(weights(out), weights(alone), atol=0, rtol=0)
    for ours, theirs in zip(steps(out), steps(alone), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.01)


def test_ranks_skip_the_same_steps_even_if_only_one_has_rows(jobs):
    flags = "--dtype float16 --batch-size 1 --steps 8"
    job, out = jobs.on(2, "sft", "mistral", flags, prepare=start_too_high)
    job.succeeded()
    first, *_, last = steps(out)
    assert first["grad_norm"] is None and first["loss_scale"] == 2**19 > last["loss_scale"]
    assert last["grad_norm"] > 0


# The sampler against the trainer


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_the_gap_to_the_sampler_is_logged_from_the_first_optimiser_step_alone(jobs, script):
    flags = "--group-size 2 --update-epochs 2 --dtype"
    exact, rounded = (
        steps(jobs.alone(script, "mistral", f"{flags} {x}")) for x in ("float32", "bfloat16")
    )
    assert all(abs(line["sampler_kl"]) < 1e-9 < 1e-4 < line["approx_kl"] for line in exact)
    assert all(1e-7 < line["sampler_kl"] < 0.01 for line in rounded)
