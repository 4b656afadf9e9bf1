"""Real processes over gloo give the run of a single process, whatever their layout."""

import functools
import gc
import importlib
import json
import subprocess
import sys

import pytest
import torch
from launcher import assert_same_run, spawn, weights
from probes import traced
from runs import before_call
from scripts import ROOT, read_lines, run, steps, words
from tiny import VOCAB_SIZE
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import data
import model
from generate import KVPool, Sampling, generate
from infra.accel import compute, host, quantize
from infra.accel.compute import Compute
from infra.dist import dtensors, fsdp, rank_batches, ranks
from infra.errors import UsageError
from infra.hf.weights import load_lm
from infra.inputs import Inputs
from infra.optim import OptimArgs, Optimizer
from infra.record import checkpoint
from kernels.int8 import torch_int8
from kernels.logprobs import torch_logprobs

LAYOUTS = {
    "fsdp": (2, ""),
    "tp": (2, "--tp 2"),
    "sequence": (2, "--tp 2 --sequence-parallel"),
    "2x2": (4, "--tp 2 --sequence-parallel"),
    "replicated": (4, "--replicate 2"),
}
JOBS = {
    "dpo": ("llama", "--sft-coeff 0.1 --weight-decay 0.1"),
    "ppo": (
        "qwen2",
        "--minibatch-size 3 --update-epochs 1 --entropy-coeff 0.1 --kl-target 0.1 --kl-horizon 9"
        " --normalize-reward --temperature 0.8",
    ),
    "grpo": ("qwen3", "--group-size 3 --minibatch-size 9 --ratio sequence --clip 0.02"),
}


def with_int8(*flags):
    """Where torch cannot shard int8 weights that case is skipped, and a plain one runs."""
    old = torch.__version__ < "2.13"
    skip = pytest.mark.skipif(old, reason="sharding int8 weights needs torch 2.13")
    cases = [pytest.param(flag, marks=skip, id=flag.split()[1]) for flag in flags]
    return pytest.mark.parametrize("int8", cases + [pytest.param("", id="plain")] * old)


def recording_training_passes(folder, rank):
    """A line for each: its tokens, and this rank's states between blocks and rows of the head."""
    hidden_states, seen = model.Transformer.hidden_states, {}

    def counted(self, ids, *args):
        seen["tokens"] = len(ids)
        with self.norm.register_forward_pre_hook(lambda _, x: seen.update(states=len(x[0]))):
            return hidden_states(self, ids, *args)

    def head(hidden, weight, *args):
        if torch.is_grad_enabled():
            with (folder / f"{rank}.jsonl").open("a") as file:
                print(json.dumps(seen | {"rows": len(weight)}), file=file)
        return torch_logprobs(hidden, weight, *args)

    model.Transformer.hidden_states, compute.select_logprobs = counted, lambda *_: head


# Each script meets shards and --tp, on two ranks and on four.
MEETINGS = {"dpo": "fsdp tp 2x2", "ppo": "fsdp sequence replicated", "grpo": "fsdp tp 2x2"}


@pytest.mark.parametrize(("script", "layout"), [(s, x) for s in JOBS for x in MEETINGS[s].split()])
def test_every_layout_gives_the_run_of_one_process(jobs, tmp_path, script, layout):
    prepare = functools.partial(recording_training_passes, tmp_path)
    job, _ = jobs.check(*LAYOUTS[layout], script, *JOBS[script], prepare=prepare)
    assert job.outputs[0].count("Trained 2 steps") == 1 and "Warning" not in job.outputs[0]
    assert not any(job.outputs[1:])

    count, tp = LAYOUTS[layout][0], 2 if "--tp" in LAYOUTS[layout][1] else 1
    passes = [read_lines(tmp_path / f"{rank}.jsonl") for rank in range(count)]
    rows = [{line["rows"] for line in own} for own in passes]
    assert rows == ([{130}, {129}] * (count // 2) if tp == 2 else [{VOCAB_SIZE}] * count)
    parts = 2 if "--sequence-parallel" in LAYOUTS[layout][1] else 1
    assert {line["tokens"] / line["states"] for own in passes for line in own} == {parts}
    if count == 2 * tp:  # a step has too few rows to be even on four
        flags = jobs.flags(script, *JOBS[script], tmp_path / "alone")
        half = traced(script, tmp_path, *flags).tokens["update"] / 2
        tokens = [sum(line["tokens"] for line in own) for own in passes]
        assert tokens == pytest.approx([half] * count, rel=1 / 3)  # cut groups repeat prompts


def test_torchrun_itself_trains_from_scratch_with_an_empty_rank(jobs):
    flags, out = "--from-scratch --batch-size 1", jobs.new_folder()
    start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    start += ["--local-addr=127.0.0.1", ROOT / "sft.py"]
    command = start + words(*jobs.flags("sft", "qwen3", flags, out))
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert_same_run(out, jobs.alone("sft", "qwen3", flags), jobs.model("qwen3"), 1e-4)


def test_a_reward_model_with_a_random_head_trains_and_stops_early_together(jobs):
    flags = "--head-init random --steps 9 --eval-every 1 --patience 1 --min-delta 0.1"
    _, out = jobs.check(4, "--replicate 2 --tp 2", "rm", "biased-llama", flags)
    assert 0 < len(steps(out)) < 9


@with_int8("--quantize reference reward")
def test_four_models_on_three_ranks_with_two_prompts(jobs, int8):
    flags = "--batch-size 2 --reward {reward} {score} --critic reward --process-reward {reward}"
    jobs.check(3, "", "ppo", "qwen2", f"{flags} {int8}")


def test_grpo_with_responses_skipped_on_some_ranks_or_on_all(jobs):
    flags = "--kl-coeff 0 --reward {score}:sparse --group-size 2 --minibatch-size 2"
    _, out = jobs.check(2, "--replicate 2", "grpo", "qwen3", flags)
    assert 0 < steps(out)[0]["no_signal"] < 1


@pytest.mark.parametrize("script", ["grpo", "ppo"])
def test_dynamic_sampling_from_an_int8_copy_is_global(jobs, script):
    flags = "--dynamic-sampling --reward {score}:sparse --group-size 3 --batch-size 2 --steps 1"
    _, out = jobs.check(2, "", script, "qwen3", f"{flags} --quantize rollout")
    assert steps(out)[0]["draws"] > 1


@with_int8("--quantize base")
def test_adapters_with_recomputation(jobs, int8):
    flags = f"--lora-rank 3 {int8} --activation-checkpointing --critic policy --update-epochs 1"
    _, out = jobs.check(4, "--tp 2 --sequence-parallel", "ppo", "biased-llama", flags)
    assert any("lora_B" in name and x.any() for name, x in weights(out).items())


@with_int8("--quantize reference reward", "--quantize base --lora-rank 3")
def test_tp_splits_int8_weights_that_have_no_biases(jobs, int8):
    jobs.check(2, "--tp 2", "grpo", "llama", f"--group-size 2 --reward {{reward}} {int8}")


def with_half_of_each_block_and_little_room_on_rank_1(rank):
    def new_pool(policy, tokens, rows):
        block, pool = policy.layers[1], KVPool(policy, tokens, rows)
        assert block.self_attn.k_proj.weight.shape == (8, 32) and policy.config.num_kv_heads == 1
        assert block.mlp.down_proj.weight.shape == (32, 23 - rank)
        pool.capacity = 60 if rank == 1 else pool.capacity
        return pool

    model.Transformer.new_pool, quantize.cpu_int8 = staticmethod(new_pool), torch_int8


def test_tp_samples_from_split_weights_what_one_process_does_even_in_int8(jobs, monkeypatch):
    monkeypatch.setattr(quantize, "cpu_int8", torch_int8)  # which rounds no sums to bfloat16
    flags = "--group-size 3 --quantize rollout"
    prepare = with_half_of_each_block_and_little_room_on_rank_1
    jobs.check(2, "--tp 2", "grpo", "biased-llama", flags, prepare=prepare)


def offload_from_the_cpu(rank):
    host.is_apart_from = lambda device: True


def test_bfloat16_with_8_bit_adam_and_offload_tracks_one_process(jobs):
    flags = "--param-dtype bfloat16 --optim-dtype int8"
    layout = "--tp 2 --offload parameters optimizer"
    jobs.check(4, layout, "sft", "mistral", flags, tolerance=0.1, prepare=offload_from_the_cpu)


def test_a_checkpoint_moves_from_one_rank_to_six_to_three_and_back(jobs):
    flags, out = "--critic policy --normalize-reward --update-epochs 1", jobs.new_folder()
    run("ppo", *jobs.flags("ppo", "llama", f"{flags} --steps 1", out))
    jobs.on(6, "ppo", "llama", f"{flags} --steps 2 --resume --tp 2", out)[0].succeeded()
    jobs.on(3, "ppo", "llama", f"{flags} --steps 3 --resume", out)[0].succeeded()
    run("ppo", *jobs.flags("ppo", "llama", f"{flags} --steps 4 --resume", out))
    unbroken = jobs.alone("ppo", "llama", f"{flags} --steps 4")
    assert_same_run(out, unbroken, jobs.model("llama"))


# torch derives another cut for 259 rows. Of 4, a rank has none, where another's part begins.
TABLES = {f"of {n}": torch.arange(n * 16.0).view(n, 16) + 1 for n in (259, 4)}


def cut_in_two_and_then_in_three(folder):
    ranks.join()
    mesh, tensors = fsdp.make_mesh("cpu", tp=2), {}
    for name, table in TABLES.items():
        with torch.device("meta"):
            network = model.Transformer(model.Config(len(table), 16, 32, 1, 2, 2, 8))
        fsdp.shard(network, mesh).to_empty(device="cpu")
        tensors[name] = network.embed_tokens.weight.detach()
    checkpoint.load_into(folder / "one", tensors)
    for name, x in tensors.items():
        assert torch.equal(dtensors.local(x), dtensors.part_of(TABLES[name], x))
    checkpoint.save(folder / "six", tensors, {})

    thirds = distribute_tensor(torch.zeros(2, 64), mesh["shard"], [Shard(1)])
    with pytest.raises(UsageError, match="32 columns together, but a rank has 2[02] of policy.0"):
        Optimizer(nn.ParameterList([thirds]), OptimArgs(optim_dtype="int8"), 1)
    ranks.leave()


def test_uneven_parts_load_and_save_and_8_bit_state_refuses_them_at_once(tmp_path):
    checkpoint.save(tmp_path / "one", TABLES, {})
    spawn(6, cut_in_two_and_then_in_three, tmp_path).succeeded()
    loaded = {name: torch.zeros_like(table) for name, table in TABLES.items()}
    checkpoint.load_into(tmp_path / "six", loaded)
    torch.testing.assert_close(loaded, TABLES, rtol=0, atol=0)


def with_no_model_left_for_the_policy_to_meet(rank):
    def check():
        assert not [x for x in gc.get_objects() if issubclass(type(x), model.Transformer)]

    before_call(pytest.MonkeyPatch(), Inputs, "load_policy", 1, check)


def test_ranks_cache_a_reference_pass_save_by_the_clock_and_upload(jobs, tmp_path):
    layout = f"--precompute-ref --save-minutes 1e-9 --upload-to {tmp_path}/copy --export-every 1"
    flags = f"{JOBS['dpo'][1]} {layout} --cache-dir {tmp_path}/cache"
    job, out = jobs.on(2, "dpo", "llama", flags, prepare=with_no_model_left_for_the_policy_to_meet)
    job.succeeded()
    expected = steps(jobs.alone("dpo", *JOBS["dpo"]))
    assert [s["loss"] for s in steps(out)] == pytest.approx([s["loss"] for s in expected], 1e-4)
    assert len(list(tmp_path.glob("cache/reference-*"))) == 1
    for kind in ("checkpoints", "exports"):
        assert len(list(tmp_path.glob(f"copy/{kind}/step-*"))) == 2


def as_released(rank):
    for name in ("ppo", "infra.sampler", "infra.stats"):
        module = importlib.import_module(name)
        module.micro_batches, module.infer = data.micro_batches, model.infer
        module.sum_over_ranks = lambda total: total


def test_a_fork_that_does_not_share_its_batches_is_still_right_and_is_told(jobs):
    job, _ = jobs.check(2, "", "ppo", *JOBS["ppo"], prepare=as_released)
    assert job.output.count("import micro_batches and infer from infra.dist.rank_batches") == 1


def test_ranks_draw_other_samples_and_other_noise_for_one_prompt(jobs, tmp_path):
    (tmp_path / "same.jsonl").write_text('{"prompt": "same"}\n' * 4)
    (tmp_path / "noise.py").write_text(
        "import torch\n\ndef reward(prompts, **_):\n    return torch.rand(len(prompts))\n"
    )
    flags = f"--data {tmp_path}/same.jsonl --eval-split 0 --reward {tmp_path}/noise.py"
    job, out = jobs.on(2, "ppo", "qwen2", f"{flags} --batch-size 3 --minibatch-size 1")
    job.succeeded()
    samples = read_lines(out / "samples.jsonl")
    assert (
        len({str(s["response_ids"]) for s in samples}) == len({s["reward"] for s in samples}) == 6
    )


def gradient_of_an_attached_head(folder):
    policy = load_lm(folder, Compute("cpu"), trainable=True)
    torch.manual_seed(0)
    policy.own_proj = nn.Linear(32, 1)  # named like the matrices that are sharded
    policy.values = lambda hidden: policy.own_proj(hidden)[:, 0]
    for batch in rank_batches.micro_batches([data.Sample([i], [2, 3]) for i in range(4)], 2):
        policy(batch).value.square().sum().backward()
    with rank_batches.gathered(policy) as copy:
        assert copy.own_proj is policy.own_proj
    return policy.own_proj.weight.grad


def load_and_decode(folder):
    gradient = gradient_of_an_attached_head(folder)
    alone = load_lm(folder, Compute("cpu"), trainable=False)
    ranks.join()
    ranks.arrange(ranks.ParallelArgs(), torch.device("cpu"), {"offload": (), "quantize": ()})
    spread = load_lm(folder, Compute("cpu"), trainable=False)
    samples = [data.Sample([1, 2], [3, 4, 5]), data.Sample([6], [7])]
    torch.testing.assert_close(
        rank_batches.infer(spread, samples, 9), model.infer(alone, samples, 9)
    )
    held = sum(dtensors.local(p).numel() for p in spread.parameters())
    assert held < 0.52 * sum(p.numel() for p in alone.parameters())

    greedy = functools.partial(generate, prompts=[[1]], sampling=Sampling(5, 0, 0))
    with pytest.raises(UsageError, match="gathered"):
        greedy(spread)
    with rank_batches.gathered(spread) as copy:
        assert greedy(copy)[0].response == greedy(alone)[0].response
    assert all(p.is_meta for p in copy.parameters())
    torch.testing.assert_close(gradient_of_an_attached_head(folder), gradient, rtol=1e-4, atol=1e-4)
    ranks.leave()


def decode_split_and_then_whole(folder):
    greedy = functools.partial(generate, sampling=Sampling(5, 0, 0))
    prompts = [[1], [2, 3]]
    expected = greedy(load_lm(folder, Compute("cpu"), trainable=False), prompts)
    ranks.join()
    ranks.arrange(ranks.ParallelArgs(tp=2), torch.device("cpu"), {})
    spread, rank = load_lm(folder, Compute("cpu"), trainable=False), ranks.world.rank
    with rank_batches.gathered(spread, keep_tp=True) as copy:
        assert [r.response for r in greedy(copy, prompts)] == [r.response for r in expected]
    with rank_batches.gathered(spread) as copy:  # with which each rank can go its own way
        assert greedy(copy, [prompts[rank]])[0].response == expected[rank].response
    ranks.leave()


def test_a_gathered_copy_is_whole_under_tp_unless_asked(jobs):
    spawn(2, decode_split_and_then_whole, str(jobs.model("qwen3"))).succeeded()


def step_too_early(folder):
    ranks.join()
    flags = {"offload": (), "quantize": ()}
    ranks.arrange(ranks.ParallelArgs(replicate=2), torch.device("cpu"), flags)
    policy = load_lm(folder, Compute("cpu"), trainable=True)
    batches = rank_batches.micro_batches([data.Sample([i], [2, 3]) for i in range(4)], 2)
    policy(next(batches)).logp.sum().backward()
    assert policy.embed_tokens.weight.grad is None
    with pytest.raises(UsageError, match="step the optimiser after the loop"):
        Optimizer(policy, OptimArgs(), 1).step()

    offload_from_the_cpu(None)
    policy = load_lm(folder, Compute("cpu", offload=("parameters",)), trainable=True)
    batches = rank_batches.micro_batches([data.Sample([i], [2, 3]) for i in range(4)], 2)
    policy(next(batches)).logp.sum().backward()
    assert dtensors.whole(policy.embed_tokens.weight.grad).any()  # no sum waits on the device
    ranks.leave()


def test_replicas_add_up_gradients_last_unless_offloaded_and_refuse_a_step_before(jobs):
    spawn(2, step_too_early, str(jobs.model("llama"))).succeeded()


def test_a_model_is_sharded_its_decoding_copy_freed_and_an_attached_head_summed(jobs):
    spawn(2, load_and_decode, str(jobs.model("llama"))).succeeded()
