# ruff: noqa: F811
"""kto.py: a worked example, TRL's trainer, and all that the other scripts have."""

import json

import pytest
import torch
from probes import assert_matches, assert_same_gradient, load, refusal, traced, turn
from runs import result
from scripts import evaluations, run, steps, write_lines
from test_against_trl import TEXTS, lm, loss_of, one_step, other_lm, trainer_for  # noqa: F401

import kto

VERDICTS = [(p, c, True) for p, c, _ in TEXTS[:2]] + [(f"{p} ", r, False) for p, _, r in TEXTS]
ROWS = {
    "standard": [{"prompt": p, "completion": c, "label": y} for p, c, y in VERDICTS],
    "chat": [
        {"prompt": [turn("user", p)], "completion": [turn("assistant", c)], "label": y}
        for p, c, y in VERDICTS
    ],
}


def test_the_loss_of_a_worked_example():
    good, z = torch.tensor([True, False]), kto.reference_point(torch.tensor([2.0, -1.0]))
    losses = kto.kto_loss(torch.tensor([2.0, 3.0]), good, z, kto.Args())
    assert losses.tolist() == pytest.approx([0.46257, 0.56218], abs=1e-5)
    assert kto.reference_point(torch.tensor([-2.0, 1.0])) == 0


@pytest.mark.parametrize("shape", ROWS)
def test_loss_and_gradient_equal_trls_on_one_micro_batch_whatever_our_split(
    shape, lm, other_lm, tmp_path
):
    flags, points = "--beta 0.3 --good-weight 1.5 --bad-weight 0.7", []
    config = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    for policy, reference in (lm, other_lm), (other_lm, lm):  # z is floored in one of the two
        numbered = [row | {"id": i} for i, row in enumerate(ROWS[shape])]
        trainer = trainer_for(
            "KTO", load(policy), numbered, tmp_path, config, ref_model=load(reference)
        )
        rows = [
            ROWS[shape][i] for i in trainer.train_dataset["id"]
        ]  # TRL shuffles, then mismatches
        flagged = flags, "--ref-model", reference, "--micro-batch-tokens"
        whole, split = (one_step("kto", policy, rows, tmp_path, *flagged, n) for n in (999, 1))
        assert (whole.passes["update"], split.passes["update"]) == (1, len(rows))
        assert_same_gradient(split.gradients[0], whole.gradients[0])
        assert_matches(whole, trainer.model, loss_of(trainer))
        points.append(whole.steps[0]["reference_point"])
    assert min(points) == 0 < max(points)


@pytest.fixture
def source(tiny_lm, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", ROWS["standard"])
    return "--model", tiny_lm, "--data", data, "--eval-data", data, "--lr 1e-3"


def test_the_reference_reads_a_rows_own_response_once(source, tmp_path):
    trace = traced("kto", tmp_path, *source[:4], "--batch-size 5 --steps 3")
    assert trace.passes["frozen"] == 1 + 3 and trace.passes["no_grad"] == 3


@pytest.mark.parametrize("options", ["", "--lora-rank 2"])
def test_it_learns_from_a_loss_of_one_half_and_resumes_exactly(source, tmp_path, options):
    flags = *source, options, "--device cpu --batch-size 2 --resume --out-dir"
    run("kto", *flags, tmp_path / "whole", "--steps 9")
    for count in (4, 9):
        run("kto", *flags, tmp_path / "cut", "--steps", count)
    whole, cut = (result(tmp_path / name) for name in ("whole", "cut"))
    assert all(cut[name] == whole[name] for name in whole if name.startswith("final"))
    assert [x["loss"] for x in steps(tmp_path / "cut")] == [
        x["loss"] for x in steps(tmp_path / "whole")
    ]
    first, last = evaluations(tmp_path / "whole")
    assert first["eval/loss"] == 0.5 and last["eval/loss"] < 0.45
    assert last["eval/reward_good"] > 0 > last["eval/reward_bad"]


def test_two_ranks_give_the_run_of_one(jobs):
    jobs.check(2, "", "kto", "qwen2", "--good-weight 2")


def test_the_default_task_trains_with_no_flags_but_the_size(tiny_lm, tmp_path):
    run("kto", "--steps 2 --max-eval-rows 4 --model", tiny_lm, "--out-dir", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["data"] == ["verdicts"]
    assert steps(tmp_path)[0]["grad_norm"] > 0 and None not in steps(tmp_path)[0].values()


def test_a_batch_of_one_and_pairs_are_refused(source, tmp_path, capsys):
    flags = *source, "--out-dir", tmp_path / "out"
    assert "use 2 or more" in refusal(capsys, run, "kto", *flags, "--batch-size 1")
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert "use dpo.py" in refusal(
        capsys, run, "kto", *flags, "--data", pairs, "--eval-data", pairs
    )
