import errno
import random
import signal
import subprocess
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from runs import before_call, contents, raising, result, saved
from safetensors.torch import load_file, save_file
from scripts import ROOT, steps
from tiny import edit_json

import dpo
import ppo
from bench.kills import outcome
from infra import row_table
from infra.errors import UsageError
from infra.record import checkpoint, checkpoint_parts, terminal
from infra.record.run_folder import RunFolder
from infra.record.saver import Saver
from infra.run import Run
from infra.sampling import Sampler

PPO = "--steps 4 --eval-every 2 --schedule cosine --resume"


def test_killed_runs_of_all_five_scripts_end_bit_identical():
    argv = [sys.executable, "-m", "bench.kills", "--kills", "5", "--seed", "1"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    _, landed, mid_save, different = done.stdout.splitlines()[-1].split()
    assert int(landed) == 5 and int(mid_save) > 0 and int(different) == 0


@pytest.mark.parametrize("script", ["sft", "dpo", "rm"])
def test_resuming_at_an_epochs_end_skips_no_data(train, script):
    whole = train(script, "whole", "--epochs 2")
    assert saved(train(script, "run", "--epochs 1")) == [4]
    assert result(train(script, "run", "--epochs 2 --resume")) == outcome(whole)


@pytest.mark.parametrize("start", ["", "--from-scratch"])
def test_raising_steps_goes_on_with_the_critic_and_the_reference_of_step_0(train, start):
    whole = train("ppo", "whole", f"--steps 3 {start}")
    train("ppo", "run", f"--steps 2 {start}")
    run = train("ppo", "run", f"--steps 3 --resume {start}")
    assert result(run) == outcome(whole)
    assert abs(steps(run)[0]["kl"]) < 1e-5 and abs(steps(run)[2]["kl"]) > 1e-4


def test_resume_with_no_checkpoint_starts_afresh_and_repeats_no_line(train, monkeypatch):
    whole = train("sft", "whole", "--steps 3 --resume")
    before_call(monkeypatch, checkpoint, "save", 1, raising(OSError("gone")))
    with pytest.raises(OSError):
        train("sft", "run", "--steps 3")
    assert outcome(train("sft", "run", "--steps 3 --resume")) == outcome(whole)


def test_an_evaluation_can_grow_into_a_run_that_fails_and_goes_on(train, monkeypatch):
    train("sft", "run", "--steps 0")
    before_call(monkeypatch, RunFolder, "append", 5, raising(OSError(errno.ENOSPC, "full")))
    train.fails("sft", "run", "--steps 3 --resume")
    assert len(steps(train("sft", "run", "--steps 3 --resume"))) == 3


def test_changed_flags_are_named_and_the_run_is_left_alone(train):
    before = contents(train("dpo", "run", "--steps 2"))
    message = train.fails("dpo", "run", "--steps 4 --resume --beta 0.5 --seed 3 --keep 5")
    assert "--beta was 0.1 and is now 0.5" in message and "--seed was 0 and is now 3" in message
    assert "--keep" not in message and "--steps" not in message
    assert "dpo.py wrote it" in train.fails("rm", "run", "--steps 4 --resume")
    assert "past the end" in train.fails("dpo", "run", "--steps 1 --resume")
    assert contents(Path("run")) == before


def test_a_changed_reference_or_changed_data_is_refused(train):
    train("dpo", "run", "--steps 1")
    file = "inputs/base/final/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor * 2 for name, tensor in weights.items()}, file)
    assert "reference model has changed" in train.fails("dpo", "run", "--steps 2 --resume")
    save_file(weights, file)
    data = Path("inputs/pairs.jsonl")
    data.write_text(data.read_text().replace("?", "!"))
    assert "data has changed" in train.fails("dpo", "run", "--steps 2 --resume")


def test_data_may_move_once_a_checkpoint_vouches_for_it(train):
    whole, moved = train("sft", "whole", "--steps 2"), "--steps 2 --resume --data moved.jsonl"
    train("sft", "run", "--steps 1")
    train("sft", "unsaved", "--steps 0")
    rows = Path("inputs/answers.jsonl").read_text()
    Path("moved.jsonl").write_text(rows.replace("+", "-"))
    assert "training data has changed" in train.fails("sft", "run", moved)
    Path("moved.jsonl").write_text(rows)
    assert "--data was" in train.fails("sft", "unsaved", moved)
    assert result(train("sft", "run", moved)) == outcome(whole)


@pytest.mark.parametrize("flag", ["--reward", "--process-reward"])
def test_a_changed_reward_model_is_refused(train, flag):
    file = train("rm", "judge", "--steps 1") / "final/model.safetensors"
    flags = f"{flag} judge/final --resume --steps"
    train("ppo", "run", f"{flags} 1")
    train("ppo", "run", f"{flags} 2")
    save_file({name: tensor * 2 for name, tensor in load_file(file).items()}, file)
    assert "reward model judge/final has changed" in train.fails("ppo", "run", f"{flags} 3")


def test_a_changed_reward_file_is_taken_aloud(train, capsys):
    train("grpo", "run", "--steps 1")
    train("grpo", "run", "--steps 2 --resume")
    assert "has changed" not in capsys.readouterr().err
    with open("inputs/noisy.py", "a") as file:
        file.write("# mended\n")
    assert len(steps(train("grpo", "run", "--steps 3 --resume"))) == 3
    assert "noisy.py has changed" in capsys.readouterr().err


def test_precomputing_the_reference_can_begin_on_resuming(train):
    whole = train("dpo", "whole", "--steps 3")
    train("dpo", "run", "--steps 1")
    run = train("dpo", "run", "--steps 3 --resume --precompute-ref --cache-dir cache")
    assert result(run) == outcome(whole)


@pytest.mark.parametrize("ending", ["SIGTERM", "kill"])
def test_a_reference_pass_that_is_cut_short_keeps_its_rows(train, monkeypatch, ending):
    def known_rows():
        [file] = Path("cache").glob("reference-*")
        return int(load_file(file)["logp"].isfinite().all(dim=1).sum())

    def end():
        if ending == "kill":  # it would leave what is on disk now
            assert known_rows() == 4
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    flags = "--steps 2 --precompute-ref --resume --cache-dir"
    whole = train("dpo", "whole", f"{flags} other")
    monkeypatch.setattr(row_table, "_SAVE_SECONDS", 0 if ending == "kill" else 999)
    before_call(monkeypatch, dpo, "micro_batches", 3, end)
    train.fails("dpo", "run", f"{flags} cache", status=143)
    assert known_rows() == 4
    assert outcome(train("dpo", "run", f"{flags} cache")) == outcome(whole)


@pytest.mark.parametrize(
    ("flags", "step"), [("", 2), ("--eval-every 1 --patience 9 --min-delta 99", 0)]
)
def test_extending_a_run_moves_its_old_end_to_the_exports(train, monkeypatch, flags, step):
    flags += " --resume --upload-to copy"
    old = contents(train("sft", "run", f"--steps 2 {flags}") / "final")
    before_call(monkeypatch, Saver, "save", 1, raising(OSError(errno.ENOSPC, "full")))
    train.fails("sft", "run", f"--steps 3 {flags}")
    for place in (Path("run"), Path("copy")):
        assert not (place / "final").exists() and contents(place / f"exports/step-{step:06}") == old


# Where a signal arrives, at which call, and the step that it leaves saved.
MOMENTS = {
    "rollout": (ppo, "gae", 2, 1),
    "update, before the weights move": (ppo, "policy_loss", 5, 1),
    "update, after they moved": (ppo, "policy_loss", 6, 2),
    "evaluation": (Sampler, "held_out_batches", 2, 2),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_sigterm_and_ctrl_c_save_first_and_lose_nothing(train, monkeypatch, moment):
    whole = train("ppo", "whole", PPO)
    owner, name, call, step = MOMENTS[moment]
    for number in (signal.SIGTERM, signal.SIGINT):
        handler = signal.getsignal(number)
        before_call(monkeypatch, owner, name, call, lambda n=number: signal.raise_signal(n))
        text = train.fails("ppo", number.name, PPO, status=128 + number)
        assert f"Step {step} is saved. To go on: --out-dir {number.name} --resume" in text
        assert saved(Path(number.name)) == [step] and signal.getsignal(number) == handler
        assert outcome(train("ppo", number.name, PPO)) == outcome(whole)


def test_a_second_sigterm_does_not_skip_the_save_but_a_second_ctrl_c_does(train, monkeypatch):
    for number, expected in [(signal.SIGTERM, [1]), (signal.SIGINT, [])]:
        for place in [(ppo, "gae", 2), (Run, "_rescue", 1)]:
            before_call(monkeypatch, *place, lambda n=number: signal.raise_signal(n))
        train.fails("ppo", number.name, PPO, status=128 + number)
        assert saved(Path(number.name)) == expected


@pytest.mark.parametrize("moment", ["rollout", "update, after they moved"])
def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_output(train, monkeypatch, moment):
    def ctrl_c():
        monkeypatch.setattr(terminal.tqdm, "write", raising(BrokenPipeError()))
        signal.raise_signal(signal.SIGINT)

    owner, name, call, step = MOMENTS[moment]
    before_call(monkeypatch, owner, name, call, ctrl_c)
    train.fails("ppo", "run", PPO, status=130)
    assert saved(Path("run")) == [step]


def test_a_reward_that_fails_for_good_saves_first(train):
    with open("inputs/noisy.py", "a") as file:
        file.write(
            "\nimport os\nnoisy = reward\n"
            "def reward(completion_ids, trainer_state, **kwargs):\n"
            "    scores = noisy(completion_ids)\n"
            "    assert not (os.path.exists('down') and trainer_state.global_step == 3), 'down'\n"
            "    return scores\n"
        )
    whole = train("ppo", "whole", PPO)
    Path("down").touch()
    assert "AssertionError: down" in train.fails("ppo", "run", PPO)
    assert saved(Path("run")) == [3]
    Path("down").unlink()
    assert outcome(train("ppo", "run", PPO)) == outcome(whole)


def test_evaluations_and_trackers_take_no_random_numbers_from_training(train, monkeypatch):
    plain = outcome(train("ppo", "plain", "--steps 3"))
    monkeypatch.setattr(terminal.Report, "line", lambda *args, **kwargs: random.random())
    busy = outcome(train("ppo", "busy", "--steps 3 --eval-every 1"))
    assert busy["final/model.safetensors"] == plain["final/model.safetensors"]


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("write", ["checkpoint", "export", "log"])
def test_a_full_disk_gives_one_message_and_leaves_the_checkpoint_whole(train, monkeypatch, write):
    def half_a_line():
        with open("run/metrics.jsonl", "a") as file:
            file.write('{"step": 3, "sec')
        raise OSError(errno.ENOSPC, "No space left on device")

    flags = "--keep 1 --resume" + " --export-every 1" * (write == "export")
    whole = train("sft", "whole", f"--steps 3 {flags}")
    before = contents(train("sft", "run", f"--steps 2 {flags}") / "checkpoints")
    if write == "log":
        before_call(monkeypatch, RunFolder, "append", 2, half_a_line)
    with files_of_at_most(20_000):
        message = train.fails("sft", "run", f"--steps 4 --save-every 1 {flags}")
    assert "disk" in message and "--resume" in message
    assert (
        ("could not be written" in message) == ("make room" in message) == (write == "checkpoint")
    )
    assert contents(Path("run/checkpoints")) == before
    assert result(train("sft", "run", f"--steps 3 {flags}")) == result(whole)


def test_a_save_that_fails_for_another_reason_does_not_blame_the_disk(train, monkeypatch):
    monkeypatch.setattr(torch, "save", raising(PermissionError(errno.EACCES, "not yours")))
    message = train.fails("sft", "run", "--steps 2 --save-every 1")
    assert "not yours" in message and "room" not in message and "MiB" not in message


def test_a_second_ctrl_c_in_the_last_save_still_ends_the_run(train, monkeypatch):
    for call in (1, 2):
        before_call(monkeypatch, torch, "save", call, lambda: signal.raise_signal(signal.SIGINT))
    assert "could not be written" not in train.fails("sft", "run", "--steps 1", status=130)
    assert not Path("run/final").exists()


@pytest.mark.parametrize("folder", ["run", "elsewhere"])
def test_a_failed_last_checkpoint_leaves_the_model_under_its_own_step(train, monkeypatch, folder):
    flags, file = "--resume --upload-to copy", "model.safetensors"
    expected = (train("sft", "whole", "--steps 2") / "final" / file).read_bytes()
    train("sft", "run", f"--steps 1 {flags}")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", raising(OSError(errno.ENOSPC, "full")))
        run = train("sft", "run", f"--steps 2 {flags}")
    said = train.capsys.readouterr()
    assert said.err.count("could not be written") == 1 and "Step 2 has no checkpoint" in said.out
    assert saved(run) == [1] and (run / "final" / file).read_bytes() == expected
    assert "of step 2, is past the end" in train.fails("sft", folder, f"--steps 1 {flags}")
    train("sft", folder, f"--steps 3 {flags}")
    for place in {"copy", folder} - {"elsewhere"}:
        assert Path(place, "exports/step-000002", file).read_bytes() == expected


def test_the_model_outlasts_a_failed_last_checkpoint_and_a_failed_evaluation(train, monkeypatch):
    expected = (train("ppo", "whole", "--steps 1") / "final/model.safetensors").read_bytes()
    monkeypatch.setattr(torch, "save", raising(OSError(errno.ENOSPC, "full")))
    before_call(
        monkeypatch, Sampler, "held_out_batches", 2, raising(UsageError("the judge is away"))
    )
    assert "the judge is away" in train.fails("ppo", "run", "--steps 1")
    assert Path("run/exports/step-000001/model.safetensors").read_bytes() == expected
    assert not Path("run/final").exists()


def test_logs_that_cannot_be_synced_fail_a_checkpoint_and_not_the_export(train, monkeypatch):
    monkeypatch.setattr(RunFolder, "sync_logs", raising(OSError(errno.EDQUOT, "over quota")))
    run = train("sft", "run", "--steps 1")
    assert "over quota" in train.capsys.readouterr().err
    assert saved(run) == [] and (run / "final/model.safetensors").exists()


def test_saving_holds_one_files_tensors_at_a_time_and_loading_two_tensors(tmp_path, monkeypatch):
    """As offloaded state is, these are views, which torch copies as it would a GPU's tensors."""
    slab, copies, peaks = torch.arange(40 * 256.0), [], []
    tensors = {str(i): row for i, row in enumerate(slab.view(40, 256))}
    save, load = torch.save, torch.load

    def held(x):
        copies.append(weakref.ref(x.untyped_storage()))
        peaks.append(sum(copy() is not None for copy in copies))
        return x

    monkeypatch.setattr(checkpoint_parts, "_FILE_BYTES", 4 * 1024)
    monkeypatch.setattr(torch, "save", lambda x, file: save(held(x), file))
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: held(load(*args, **kwargs)))
    checkpoint.save(tmp_path / "step", tensors, {})
    assert max(peaks) == 4 and len(list(tmp_path.glob("step/*.distcp"))) == 10
    loaded = {name: torch.zeros(256) for name in tensors}
    checkpoint.load_into(tmp_path / "step", loaded)
    assert max(peaks[40:]) <= 2 and torch.equal(torch.cat(list(loaded.values())), slab)

    plain = {name: torch.zeros(256) for name in tensors}
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.load(plain, checkpoint_id=tmp_path / "step")
    torch.testing.assert_close(plain, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "size"), [("other", 3), ("x", 4)])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, name, size):
    checkpoint.save(tmp_path / "step", {"x": torch.ones(3)}, {})
    with pytest.raises(UsageError, match=rf"it has no {name} of shape \[{size}\]"):
        checkpoint.load_into(tmp_path / "step", {name: torch.ones(size)})


def test_a_checkpoint_of_a_newer_format_is_refused(train):
    run = train("sft", "run", "--steps 1")
    edit_json(run / "checkpoints/step-000001/state.json", format_version=2)
    assert "format 2, from a newer plainrlhf" in train.fails("sft", "run", "--steps 2 --resume")
