"""Edits that a fork makes to what is trained and saved. Each resumes exactly."""

import collections
import dataclasses
import json
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from launcher import assert_same_run, spawn
from runs import SIZES, before_call, result, saved  # noqa: F401
from scripts import ROOT, evaluations, steps, words
from torch import nn

from bench import kills
from infra.accel.compute import Compute
from infra.errors import UsageError
from infra.hf.weights import load_lm
from infra.optim import OptimArgs, Optimizer
from infra.record import checkpoint, script_state
from infra.record.script_state import ScriptState

BOTH = pytest.mark.parametrize("folder", [".", "tests/forks"], ids=["today", "released"])
STEP = "stats.add(**optimizer.step())"
BACKWARD = "(-logp.sum() / tokens).backward()"


def fork(source, before="", given="optimizer", lines=None, to="mine.py"):
    """A copy with `before` just above `run.resumable`, and these of its lines replaced."""
    copy, lines = [], dict(lines or {})
    for line in (ROOT / source).read_text().splitlines():
        code, new = line.strip(), [line.strip()]
        if code.startswith("with run.resumable("):
            new = [*before.splitlines(), code.replace(" optimizer", f" {given}", 1)]
        for old in [old for old in lines if code.startswith(old)]:
            new = lines.pop(old).replace("SAME", code).splitlines()
        copy += [line[: len(line) - len(line.lstrip())] + part for part in new]
    assert not lines, f"{source} has no such lines"
    Path(to).write_text("\n".join(copy) + "\n")
    return Path(to)


def execute(file, *flags):
    with mock.patch.object(sys, "argv", [str(file), *words(*flags)]):
        runpy.run_path(str(file), run_name="__main__")


def start(script, out, flags=""):
    inputs = " ".join(kills.inputs(script, "inputs"))
    execute("mine.py", inputs, SIZES.get(script, "--batch-size 2"), f"--out-dir {out}", flags)
    return Path(out)


def exits(status, script, out, flags=""):
    with pytest.raises(SystemExit) as stop:
        start(script, out, flags)
    assert stop.value.code == status


def assert_resumes_exactly(script):
    whole = start(script, "whole", "--steps 4")
    start(script, "run", "--steps 2")
    assert result(start(script, "run", "--steps 4 --resume")) == result(whole)
    return whole


def sigterm_at(step):
    return f"if run.step == {step - 1} and not args.run.resume: {SIGTERM}"


SIGTERM = f"__import__('signal').raise_signal({int(signal.SIGTERM)})"

# The loop


def test_the_visible_loop_gives_the_run_of_the_released_one(train):
    flags, outcomes = "--steps 5 --eval-every 2 --patience 9", []
    for source in ("sft.py", "tests/forks/sft.py"):
        fork(source)
        outcomes.append(kills.outcome(start("sft", f"run-{len(outcomes)}", flags)))
    assert outcomes[0] == outcomes[1]
    assert [line["step"] for line in evaluations(Path("run-0"))] == [0, 2, 4, 5]


@pytest.mark.parametrize(("instead", "last"), [("continue", 3), ("pass", 3), ("break", 1)])
def test_a_step_that_is_not_logged_still_counts(train, capsys, instead, last):
    fork("sft.py", lines={"run.log(": instead})
    run = start("sft", "run", "--steps 3")
    assert saved(run) == [last] and len(steps(run)) == last
    assert capsys.readouterr().err.count("without run.log") == (instead != "break")


@pytest.mark.parametrize("seed", ["None", "2**32 + 7"])
def test_an_evaluation_inside_a_step_leaves_trainings_generators_alone(train, seed):
    draw = "SAME\nstats.add(draw=torch.rand(()))"
    fork("sft.py", lines={STEP: draw})
    expected = [line["draw"] for line in steps(start("sft", "plain", "--steps 2"))]
    inner = f"with run.evaluation({seed}) as held:\n    held.add(draw=torch.rand(()))\n"
    fork("sft.py", lines={STEP: inner + draw})
    run = start("sft", "run", "--steps 2")
    assert [line["draw"] for line in steps(run)] == expected
    seeded = [torch.rand((), generator=torch.Generator().manual_seed(7)).item()] * 2
    draws = [line["eval/draw"] for line in evaluations(run) if "eval/draw" in line]
    assert draws == (expected if seed == "None" else seeded)


# Other optimisers

SGD = "optimizer = torch.optim.SGD(policy.parameters(), 0.1, momentum=0.9)"
MUON = """hidden = [p for p in policy.layers.parameters() if p.ndim == 2]
muon = torch.optim.Muon(hidden, 0.02)
optimizer = torch.optim.AdamW([p for p in policy.parameters() if p not in set(hidden)])
schedule = torch.optim.lr_scheduler.MultiStepLR(muon, [1, 3], 0.5)"""
MUON_STEP = "muon.step(), optimizer.step(), schedule.step(), policy.zero_grad()"


@BOTH
def test_sgd_resumes_with_its_momentum(train, folder):
    fork(f"{folder}/sft.py", SGD, lines={STEP: "optimizer.step(), optimizer.zero_grad()"})
    assert_resumes_exactly("sft")


def test_weights_that_are_unfrozen_on_the_way_resume(train):
    step = "optimizer.step(), optimizer.zero_grad()\npolicy.layers.requires_grad_(run.step == 0)"
    fork("sft.py", f"{SGD}\npolicy.layers.requires_grad_(False)", lines={STEP: step})
    assert_resumes_exactly("sft")


@BOTH
@pytest.mark.parametrize("given", ["(muon, optimizer, schedule)", "optimizer, m=muon, s=schedule"])
def test_muon_with_adamw_and_a_scheduler_resumes(train, folder, given):
    fork(f"{folder}/sft.py", MUON, given, {STEP: MUON_STEP})
    assert_resumes_exactly("sft")


@BOTH
def test_two_of_our_optimisers_resume(train, folder):
    lines = {
        "critic = ": "critic = "
        + ("setup" if folder == "." else "inputs")
        + ".load_scalar(critic_name)\nglobals()['second'] = Optimizer(critic, args.optim, 99)",
        "stats.add(loss=stats.total(": "SAME\nsecond.step()",
    }
    fork(f"{folder}/ppo.py", given="(optimizer, second)", lines=lines)
    assert_resumes_exactly("ppo")


@pytest.mark.parametrize(("moment", "step"), [("before", 1), ("between", 2)])
def test_a_signal_waits_for_the_step_once_any_optimiser_has_moved(train, moment, step):
    rest = "optimizer.step(), schedule.step(), policy.zero_grad()"
    order = {"before": [sigterm_at(2), "muon.step()"], "between": ["muon.step()", sigterm_at(2)]}
    fork("sft.py", MUON, "optimizer, m=muon, s=schedule", {STEP: "\n".join([*order[moment], rest])})
    whole = start("sft", "whole", "--steps 3 --resume")
    exits(143, "sft", "run", "--steps 3")
    assert saved(Path("run")) == [step]
    assert result(start("sft", "run", "--steps 3 --resume")) == result(whole)


def test_a_forgotten_or_exchanged_optimiser_is_named(train, capsys):
    fork("sft.py", SGD.replace("optimizer", "sgd"), lines={STEP: "sgd.step()\nSAME"})
    start("sft", "run", "--steps 2")
    assert capsys.readouterr().err.count("was not given the SGD") == 1
    fork("sft.py", SGD, lines={STEP: "optimizer.step()"})
    exits(2, "sft", "run", "--steps 3 --resume")
    assert "does not fit what the script gives" in capsys.readouterr().err
    exits(2, "sft", "half", "--dtype float16")
    assert "float16 needs the loss scale" in capsys.readouterr().err


# State

EMA = "ema = __import__('copy').deepcopy(policy).requires_grad_(False)"
AVERAGE = """for mean, p in zip(ema.parameters(), policy.parameters()):
    mean.lerp_(p.detach(), 0.5)
stats.add(ema=weight_sum(ema))"""
SUM = """from infra.dist.dtensors import whole
weight_sum = lambda m: sum(whole(p).sum() for p in m.parameters())
"""


@BOTH
def test_an_ema_a_dict_and_a_list_resume(train, folder):
    before = f"{SUM}{EMA}\nseen, losses = {{}}, []"
    step = f"""SAME\n{AVERAGE}
seen[run.step] = torch.rand(run.step)
losses.append(stats.means()["loss"])
stats.add(seen=sum(x.sum() * k for k, x in seen.items()), losses=sum(losses))"""
    fork(f"{folder}/sft.py", before, "optimizer, ema=ema, seen=seen, losses=losses", {STEP: step})
    assert_resumes_exactly("sft")


@BOTH
@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_a_pending_rollout_resumes(train, folder, script):
    delay = "SAME\nr, pending['r'] = pending['r'] or r, r"
    given = "optimizer, pending=pending"
    fork(f"{folder}/{script}.py", "pending = {'r': None}", given, {"r = rollout(": delay})
    assert_resumes_exactly(script)


@pytest.mark.parametrize(("limit", "step"), [(2**24, 1), (0, 2)], ids=["copied", "too large"])
def test_a_signal_never_saves_half_updated_state(train, monkeypatch, limit, step):
    monkeypatch.setattr(script_state, "_COPY_BYTES", limit)
    lines = {STEP: f"{AVERAGE}\nseen.append(1)\nstats.add(n=len(seen))\n{sigterm_at(2)}\nSAME"}
    fork("sft.py", f"{SUM}{EMA}\nseen = []", "optimizer, ema=ema, seen=seen", lines)
    whole = start("sft", "whole", "--steps 3 --resume")
    exits(143, "sft", "run", "--steps 3")
    assert saved(Path("run")) == [step]
    assert result(start("sft", "run", "--steps 3 --resume")) == result(whole)


def test_what_cannot_be_saved_ends_the_run_as_soon_as_it_appears(train, capsys):
    fork("sft.py", "kept = {}", "optimizer, kept=kept", {STEP: "SAME\nkept['f'] = print"})
    exits(2, "sft", "run", "--steps 9")
    assert "state.kept['f'] is of type builtin_function" in capsys.readouterr().err
    assert len(steps(Path("run"))) == 1


@pytest.fixture
def keeping(tiny_lm):
    policy = load_lm(str(tiny_lm), Compute(device="cpu"), True)
    return lambda **values: ScriptState(policy, Optimizer(policy, OptimArgs(), 1), values)


def carry_over(old, new, folder):
    snapshot = old.snapshot()
    checkpoint.save(folder, old.trained_tensors() | snapshot.tensors, snapshot.json)
    new.load(folder, checkpoint.read_state(folder))


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object = None


def test_values_come_back_with_their_types_and_what_they_shared(keeping, tmp_path):
    shared, zero, inner = [1.5], torch.zeros(2), Box()
    plain = {
        (1, "a"): {2, 3},
        None: collections.deque([(), Box(Box("x"))], maxlen=3),
        "__kind__": [float("inf"), collections.Counter("aab"), shared, shared],
        "inner": Box(4),
    }
    tensors = [torch.tensor([1.0, 2]), torch.tensor([3.0, 4]), torch.ones(0, 2), torch.eye(2) > 0]
    restored, targets = {"stale": 0, "inner": inner}, [zero, zero]
    restored[None] = collections.deque([9], maxlen=3)
    old, new = keeping(a=plain, b=tensors), keeping(a=restored, b=targets)
    carry_over(old, new, tmp_path / "step")
    assert restored == plain and restored[None].maxlen == 3 and restored["inner"] is inner
    assert restored["__kind__"][2] is restored["__kind__"][3]
    assert type(restored["__kind__"][1]) is collections.Counter
    torch.testing.assert_close(targets, tensors, rtol=0, atol=0)


def test_a_released_checkpoints_objects_and_tensors_load(keeping, tmp_path):
    state, table = SimpleNamespace(n=0, more={}, new=1), torch.zeros(2)
    new = keeping(state=state, table=table)
    objects = {"state": {"n": 3, "more": {"a": [1, {"b": None}]}}}
    old = {"optimizer": {"steps": 1, "skips": 0}, "objects": objects}
    checkpoint.save(tmp_path / "step", new.trained_tensors() | {"state.table": table + 1}, old)
    new.load(tmp_path / "step", old)
    assert vars(state) == objects["state"] | {"new": 1} and table.tolist() == [1, 1]


def test_a_checkpoint_can_name_no_class_but_a_dataclass(keeping, tmp_path):
    carry_over(keeping(x=[Box()]), keeping(x=[]), tmp_path / "step")
    text = (tmp_path / "step/state.json").read_text().replace("Box", "Optimizer")
    with pytest.raises(UsageError, match="no dataclass Optimizer"):
        keeping(x=[]).load(tmp_path / "step", json.loads(text))


def test_a_large_module_is_not_copied_between_turns(keeping):
    large = nn.Linear(2100, 2100, bias=False)
    [tensor] = keeping(ema=large).snapshot().tensors.values()
    assert tensor.data_ptr() == large.weight.data_ptr()


def test_what_a_resume_could_not_restore_is_refused(keeping):
    loop = []
    loop.append(loop)
    for value, cause in [
        (0.5, "cannot be restored in place"),
        (lambda: 0, "of type function"),
        (Box(torch.Generator()), r"state\.x\.content is of type Generator"),
        (torch.ones(1, dtype=torch.complex64), "make it dense, and one of"),
        ([torch.optim.SGD(nn.Linear(1, 1).parameters())], "a keyword of its own"),
        (loop, "contains itself"),
    ]:
        with pytest.raises(UsageError, match=cause):
            keeping(x=value)
    state = keeping(x=(later := {}))
    for value in nn.Linear(1, 1), collections.deque(maxlen=3):
        later["new"] = value
        with pytest.raises(UsageError, match=r"create it before run\.resumable"):
            state.snapshot()


# A module of one's own, and torchrun

# A module on the outputs, one that is attached but runs outside too, a bare parameter in each
# micro-batch's loss, and one with a loss that every rank computes alike.
OWN = """own, policy.extra = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
scale, dual = torch.nn.Parameter(torch.ones(())), torch.nn.Parameter(torch.ones(2))
globals().update(own=own, extra=policy.extra, scale=scale, dual=dual)
"""
OWN_LOSS = """guess = own(logp[:, None]) + extra(entropy[:, None]) / 9
((0.1 * guess.square().sum() - scale * logp.sum()) / tokens).backward()"""
OWN_STEP = """dual.square().sum().backward()
weights = [*own.parameters(), *extra.parameters(), scale, dual]
stats.add(**{f"grad_{i}": p.grad for i, p in enumerate(weights)})
stats.add(**{f"weight_{i}": p for i, p in enumerate(weights)})
"""
TRAINERS = {
    "ours": (
        "for name in ('own', 'extra', 'scale', 'dual'): optimizer.add(name, globals()[name], 0.03)",
        "SAME",
    ),
    "torch": (
        SGD.replace(
            "policy.parameters()", "[*policy.parameters(), *own.parameters(), scale, dual]"
        ),
        "optimizer.step(), optimizer.zero_grad()",
    ),
}


@pytest.mark.parametrize("layout", ["", "--tp 2"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_ranks_train_and_resume_a_scripts_own_weights_as_one_process_does(
    jobs, tmp_path, trainer, layout
):
    make, step = TRAINERS[trainer]
    before = f"{SUM}ema = setup.load_policy().requires_grad_(False)\n{OWN}{make}"
    lines = {BACKWARD: OWN_LOSS, STEP: f"{OWN_STEP}{step}\n{AVERAGE}"}
    file = fork("sft.py", before, "optimizer, ema=ema", lines, tmp_path / "mine.py")
    alone, out = tmp_path / "alone", tmp_path / "ranks"
    execute(file, *jobs.flags("sft", "llama", "--steps 3", alone))
    for flags in ("--steps 1", "--steps 3 --resume"):
        spawn(2, execute, file, *jobs.flags("sft", "llama", f"{flags} {layout}", out)).succeeded()
    assert_same_run(out, alone, jobs.model("llama"))


def test_ranks_resume_muon_and_a_pending_rollout(jobs, tmp_path):
    lines = {
        "r = rollout(": "SAME\nr, pending['r'] = pending['r'] or r, r",
        STEP: "for each in optimizer: each.step(), each.zero_grad()",
    }
    before = f"{MUON}\noptimizer, pending = (muon, optimizer), {{'r': None}}"
    file = fork("grpo.py", before, "optimizer, pending=pending", lines, tmp_path / "mine.py")
    for out, flags in ("whole", ""), ("run", "--steps 1"), ("run", "--resume"):
        flags = jobs.flags("grpo", "llama", f"--group-size 2 {flags}", tmp_path / out)
        spawn(2, execute, file, *flags).succeeded()
    assert result(tmp_path / "run") == result(tmp_path / "whole")


def test_a_rank_with_no_rows_need_not_run_a_scripts_own_module(jobs, tmp_path):
    before = "globals()['own'] = torch.nn.Linear(1, 1)\noptimizer.add('own', own)"
    loss = "(sum(own(x[None]).square().sum() for x in logp) - logp.sum()).backward()"
    file = fork("sft.py", before, lines={BACKWARD: loss}, to=tmp_path / "mine.py")
    alone, out = tmp_path / "alone", tmp_path / "ranks"
    execute(file, *jobs.flags("sft", "llama", "--batch-size 1", alone))
    spawn(2, execute, file, *jobs.flags("sft", "llama", "--batch-size 1", out)).succeeded()
    assert_same_run(out, alone, jobs.model("llama"))


def test_an_added_parameter_takes_the_step_of_torchs_adamw():
    ours, theirs = (nn.Parameter(torch.tensor(2.0)) for _ in range(2))
    optimizer = Optimizer(nn.Linear(1, 1), OptimArgs(max_grad_norm=0), 3)
    optimizer.add("x", ours, lr=0.1)
    oracle = torch.optim.AdamW([theirs], 0.1, weight_decay=0)
    for _ in range(3):
        (ours**2 + theirs**2).backward()
        norm, stats = theirs.grad.item(), optimizer.step()
        oracle.step(), oracle.zero_grad()
    assert ours.item() == pytest.approx(theirs.item())
    assert (stats["x_lr"], stats["x_grad_norm"]) == pytest.approx((0.1, norm))
    for name, module in [("x", nn.Linear(1, 1)), ("y", ours), ("z", torch.ones(1))]:
        with pytest.raises(UsageError, match=name):
            optimizer.add(name, module)
