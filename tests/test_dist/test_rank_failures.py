"""However a rank fails, all ranks end, and the cause is printed once."""

import errno
import functools
import os
import signal
import socket
from pathlib import Path

import pytest
import torch
from launcher import assert_same_run, spawn, torchrun
from probes import refusal
from runs import before_call, raising, saved
from scripts import run

from infra.accel import adam, compute, quantize
from infra.dist import ranks
from infra.dist.fsdp import check_flags
from infra.errors import UsageError
from infra.flags import spell
from infra.record import checkpoint, run_folder
from infra.scoring.reward_client import RewardClient
from kernels.select import KernelUnavailable
from model import Transformer

_ACTIONS = {
    "memory": raising(torch.OutOfMemoryError("CUDA out of memory")),
    "bug": raising(ZeroDivisionError("a bug")),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


def in_a_pass(action, victim, rank):
    if rank == victim:
        before_call(pytest.MonkeyPatch(), Transformer, "hidden_states", 3, _ACTIONS[action])


@pytest.mark.parametrize(
    ("action", "victim", "statuses", "message"),
    [
        ("memory", 1, [2, 2], "error: out of memory. Lower --micro-batch-tokens"),
        ("bug", 1, [1, 1], "Rank 1 failed:\nTraceback"),
        ("kill", 0, [-9, 1, 1], "error: a rank has died"),
    ],
)
def test_a_failure_within_a_pass_ends_all_ranks(jobs, action, victim, statuses, message):
    prepare = functools.partial(in_a_pass, action, victim)
    job, _ = jobs.on(len(statuses), "sft", "qwen3", "--steps 9", prepare=prepare)
    assert job.statuses == statuses and job.output.count(message) == 1, job.output
    assert job.output.count("Traceback") == (action == "bug")


def test_a_rank_that_fails_in_decoding_does_not_leave_its_tp_group_waiting(jobs):
    prepare = functools.partial(in_a_pass, "memory", 1)
    job, _ = jobs.on(2, "ppo", "qwen2", "--tp 2", prepare=prepare, seconds=90)
    assert job.statuses == [2, 2] and job.output.count("error: out of memory") == 1, job.output


def test_a_signal_to_one_rank_saves_on_all_and_resumes(jobs):
    prepare = functools.partial(in_a_pass, "term", 1)
    job, out = jobs.on(2, "sft", "qwen3", "--steps 4", prepare=prepare)
    assert job.statuses == [143, 143] and job.output.count("Interrupted.") == 1, job.output
    assert saved(out) in ([1], [2])
    run("sft", *jobs.flags("sft", "qwen3", "--steps 4 --resume", out))
    assert_same_run(out, jobs.alone("sft", "qwen3", "--steps 4"), jobs.model("qwen3"))


def test_a_reward_that_raises_on_one_rank_is_explained_after_a_save(jobs, tmp_path):
    (tmp_path / "fails.py").write_text(
        "import os\n\ndef reward(prompts, trainer_state, **_):\n"
        "    return [1 / (trainer_state.global_step + int(os.environ['RANK']) - 2)] * len(prompts)"
    )
    job, out = jobs.on(2, "ppo", "qwen2", f"--reward {tmp_path}/fails.py --update-epochs 1")
    assert job.statuses == [2, 2] and "Traceback" not in job.output, job.output
    assert job.output.count("error: reward") == 1 and "ZeroDivisionError" in job.outputs[1]
    assert saved(out) == [1] and job.output.count("Step 1 is saved") == 1


def fill_the_disk(suffix, writes):
    """Files of that name open, and take so many writes."""
    real, full = Path.open, raising(OSError(errno.ENOSPC, "No space left"))

    def opened(path, *args, **kwargs):
        file = real(path, *args, **kwargs)
        if path.suffix == suffix:
            before_call(pytest.MonkeyPatch(), file, "write", writes + 1, full)
        return file

    Path.open = opened


def with_no_room_on_rank_1(rank):
    if rank == 1:
        fill_the_disk(".distcp", 2)


def test_a_last_checkpoint_that_fails_on_one_rank_leaves_the_model(jobs):
    job, out = jobs.check(2, "", "sft", "qwen3", prepare=with_no_room_on_rank_1)
    assert job.output.count("No space left): it needs") == 1 and saved(out) == []


def restarted(port, counts, rank):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_RESTART_COUNT=counts[rank])


def meet_and_have_trouble(folder, port):
    ranks.join()
    assert ranks.world.watchdog.all_arrive()  # which an earlier start's count would upset

    adam.compare = raising(KernelUnavailable("everywhere"))
    adam._select("auto", torch.device("cuda"), torch.float32, torch.uint8)
    compute.select_logprobs = lambda *args: args[3]("no head")
    quantize.select_int8 = lambda *args: args[-1]("no int8")

    def on_rank_1():
        if os.environ["RANK"] == "1":
            assert compute.Compute("cpu").fused_logprobs is None
            quantize.checked_product("auto", torch.device("cpu"), torch.float32)
            with pytest.raises(UsageError):
                RewardClient(f"http://127.0.0.1:{port}", 5, tries=2)([])

    ranks.each(on_rank_1)
    fill_the_disk(".json", 0)  # which only rank 0 writes
    with pytest.raises(checkpoint.NotWritten, match="No space left.*make room"):
        checkpoint.save(folder / "step", {"x": torch.ones(1)}, {})
    ranks.leave()


def test_restarted_ranks_meet_in_the_old_store_and_tell_of_their_own_trouble(tmp_path):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for counts in ("00", "01"):  # a node counts only the restarts that its own ranks caused
        prepare = functools.partial(restarted, store.port, counts)
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            job = spawn(2, meet_and_have_trouble, tmp_path, deaf.getsockname()[1], prepare=prepare)
        assert job.succeeded().output.count("slower torch kernels: everywhere") == 1
        assert "Rank 1: reward server" in job.outputs[1] and "try 1 of 2" in job.outputs[1]
        assert job.outputs[1].count("Rank 1, and perhaps others: no ") == 2
        store.add("tickets", 1)  # of a rank that was ended while it waited


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--help", 0, "usage:"),
        ("--data nothing.jsonl", 2, "error: "),
        ("--tp 2 --model {}", 2, "--tp 2 cannot split the 1 key/value heads"),
    ],
)
def test_bad_input_is_reported_once_and_leaves_no_folder(
    jobs, tmp_path, monkeypatch, flags, status, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(
        (jobs.model("qwen3") / "config.json")
        .read_text()
        .replace('"num_key_value_heads": 2', '"num_key_value_heads": 1')
    )
    job = torchrun(2, "sft", "--device cpu --model", jobs.model("qwen3"), flags.format(tmp_path))
    assert job.statuses == [status] * 2 and job.output.count(message) == 1, job.output
    assert "Traceback" not in job.output and not list(tmp_path.glob("runs/*"))


def in_a_folder_of_its_own(parent, rank):
    (parent / str(rank)).mkdir()
    os.chdir(parent / str(rank))
    run_folder._SHARING_SECONDS = 0


def test_nodes_without_a_shared_folder_are_refused(jobs, tmp_path):
    prepare = functools.partial(in_a_folder_of_its_own, tmp_path)
    job, _ = jobs.on(2, "sft", "qwen3", "", "relative", prepare=prepare, per_node=1)
    assert job.statuses == [2, 2] and job.output.count("on a shared file system") == 1, job.output


def with_a_seed_of_its_own(*flags):
    run("sft", *flags, f"--seed {os.environ['RANK']}")


def test_nodes_with_other_flags_are_refused(jobs):
    job = spawn(2, with_a_seed_of_its_own, *jobs.flags("sft", "qwen3", "", jobs.new_folder()))
    assert job.statuses == [2, 2] and job.output.count("--seed differs on ranks 0 and 1") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 2", "--tp 2 needs a multiple of 2 ranks, not 1"),
        ("--tp 2 --replicate 3", "torchrun --nproc-per-node 6"),
        ("--sequence-parallel", "--sequence-parallel needs --tp"),
    ],
)
def test_a_layout_that_one_process_cannot_have_is_refused(capsys, flags, message):
    assert message in refusal(capsys, run, "sft", flags)


@pytest.mark.parametrize(
    "flags", [{"optimizer_in_backward": True}, {"offload": ("idle",)}, {"compile": True, "tp": 2}]
)
def test_options_that_do_not_work_with_sharding_are_refused(flags):
    with pytest.raises(UsageError, match=f"^{spell(next(iter(flags)))}"):
        check_flags({"offload": (), "quantize": ()} | flags)
