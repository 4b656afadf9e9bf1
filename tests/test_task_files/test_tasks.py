"""The sentiment, arithmetic and SAT tasks: their rows, their rewards, and training on SAT lines."""

import itertools
import math
import random
import re

import pytest
import torch
import transformers
from pytest import approx
from scripts import read_lines, run, steps

from tasks import arithmetic, sat, sentiment
from tools import make_sat


@pytest.fixture(scope="module")
def rows():
    """Each task's rows by split, with few SAT problems: solving thousands is slow."""
    problems = sat.problems
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sat, "problems", lambda count, *rest, **more: problems(40, *rest, **more))
        tasks = (sentiment, arithmetic, sat)
        return {task: [task.rows(split) for split in ("train", "eval", "eval")] for task in tasks}


@pytest.mark.parametrize("task", [sentiment, arithmetic, sat])
def test_held_out_prompts_are_fixed_distinct_and_never_trained_on(rows, task):
    prepare = getattr(task, "prepare", dict)
    train, held_out, again = ([str(prepare(row)["prompt"]) for row in own] for own in rows[task])
    assert train and held_out and held_out == again
    assert len(set(held_out)) == len(held_out) and set(train).isdisjoint(held_out)


def chat(text):
    return [{"role": "assistant", "content": text}]


# Sentiment


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("", 0),
        (" on a Tuesday.", 0),
        (" GREAT!", 1),
        (" awful.", -1),
        (" great but boring", 0),
        (" great, great, great", 1),
        (" great, fun and lovely", 2),
        (" bad, dull and ugly", -2),
        (" not very good", -1),
        (" isn't good", -1),
        (" isn’t good", -1),
        (" not bad", 0),
        (" not what we planned, but good", 1),
        (" a funeral badge", 0),
    ],
)
def test_sentiment_counts_each_whole_word_once_and_heeds_negation(text, score):
    assert sentiment.reward(completions=[text, chat(text)], prompts=["", ""]) == [score, score]


def test_sentiments_chosen_endings_score_above_zero_and_its_rejected_ones_below(rows):
    for own in rows[sentiment]:
        assert min(sentiment.reward([row["chosen"] for row in own])) > 0
        assert max(sentiment.reward([row["rejected"] for row in own])) < 0


# Arithmetic


def test_arithmetics_answers_are_right_and_no_pair_of_numbers_is_in_both_splits(rows):
    pairs = []
    for own in rows[arithmetic][:2]:
        pairs.append(set())
        for row in own:
            a, sign, b = re.search(r"(\d+) ([-+]) (\d+)", str(row["prompt"])).groups()
            assert int(row["answer"]) == int(a) + int(sign + b)
            pairs[-1].add(frozenset((a, b)))
    assert pairs[0].isdisjoint(pairs[1])


@pytest.mark.parametrize(
    ("text", "score"),
    [("12", 1), ("5 + 7 = 12.", 1), ("12 or 13", 0), ("112", 0), ("-12", 0), ("12.5", 0), ("", 0)],
)
def test_arithmetic_judges_the_last_number(text, score):
    assert arithmetic.reward(completions=[text, chat(text)], answer=["12", 12]) == [score, score]


# SAT

SATISFIABLE = "1 2 0 -1 2 0 -1 -2 0 [SEP] ( 1 0 2 0 ) ( -1 0 2 0 SAT"
UNSATISFIABLE = "1 2 0 1 -2 0 -1 2 0 -1 -2 0 [SEP] ( 1 0 2 0 ) ( -1 0 2 0 ) UNSAT"


def clauses_of(line):
    parts = f" {line.partition('[SEP]')[0]}".split(" 0")[:-1]
    return [list(map(int, part.split())) for part in parts]


def brute_force(clauses):
    signs = [(v, -v) for v in {abs(x) for clause in clauses for x in clause}]
    choices = map(set, itertools.product(*signs))
    return any(all(not true.isdisjoint(clause) for clause in clauses) for true in choices)


@pytest.mark.parametrize(
    "line",
    [
        SATISFIABLE,
        UNSATISFIABLE,
        "2 0 -2 1 0 [SEP] 2 0 1 0 SAT",
        "1 0 -1 0 2 0 [SEP] 1 0 UNSAT",  # an empty clause ends propagation
        "1 2 3 0 4 5 0 [SEP] ( 4 0 ( 1 0 SAT",  # a short clause weighs more
        "3 1 0 [SEP] ( 3 0 SAT",  # a tie goes to the first seen
    ],
)
def test_dpll_writes_the_worked_traces(line):
    assert sat.solve(clauses_of(line)) == line


def test_problems_are_balanced_3_sat_whose_verdicts_equal_brute_force():
    lines = sat.problems(60, random.Random(0), 5, 8)
    assert sum(line.endswith(" SAT") for line in lines) == 30
    for line in lines:
        clauses = clauses_of(line)
        assert line.endswith(" SAT") == brute_force(clauses)
        assert all(len(set(map(abs, clause))) == 3 for clause in clauses)
        assert set(line.split()) <= set(sat.VOCABULARY)


def test_a_line_splits_after_the_separator_in_either_format():
    row = sat.prepare({"text": SATISFIABLE})
    assert row["prompt"].endswith("[SEP]") and row["prompt"] + row["completion"] == SATISFIABLE
    assert row["answer"] == "SAT" and sat.prepare({"text": UNSATISFIABLE})["answer"] == "UNSAT"
    assert sat.prepare({"text": SATISFIABLE.replace("-", "- ") + " [EOS]"}) == row


def test_steps_are_labelled_right_for_as_long_as_they_follow_the_trace(rows):
    prepared = [sat.prepare(row) for row in rows[sat][0]]
    for row in prepared:
        for count, label in enumerate(row["labels"], start=1):
            so_far = "".join(row["completions"][:count])
            assert label == row["completion"].startswith(so_far)
    assert {row["labels"][-1] for row in prepared} == {True, False}


def test_renaming_is_one_to_one_keeps_signs_and_zeros_and_changes_each_time(rows):
    rng, seen = random.Random(0), set()
    for row in map(sat.prepare, rows[sat][1][:10] * 2):
        new = sat.augment(row, rng)
        line = new["prompt"] + new["completion"]
        assert sat.solve(clauses_of(line)) == line and new["answer"] == row["answer"]
        before, after = (
            " ".join([r["prompt"], r["completion"], *r["completions"]]).split() for r in (row, new)
        )
        names = set()
        for old, renamed in zip(before, after, strict=True):
            if old == "0" or not old[-1].isdigit():
                assert renamed == old
            else:
                assert int(old) * int(renamed) > 0 and renamed in sat.VOCABULARY
                names.add((abs(int(old)), abs(int(renamed))))
        assert len(names) == len({a for a, _ in names}) == len({b for _, b in names})
        seen.add(line)
    assert len(seen) == 20


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("( 1 0 2 0 ) ( -1 0 2 0 SAT", "SAT", 0.88692),
        ("( 21 0 12 0 ) ( -21 0 12 0 SAT", "SAT", 0.88692),
        ("UNSAT", "UNSAT", math.exp(-0.01)),
        ("1 0 UNSAT", "SAT", -1),
        ("1 0 SAT", "UNSAT", -1),
        ("SAT UNSAT", "UNSAT", -1),
        ("1 0", "SAT", -1),
        ("", "SAT", -1),
    ],
)
def test_sat_pays_for_the_first_verdict_less_for_each_token(text, answer, score):
    assert sat.reward(completions=[text], answer=[answer]) == approx([score], abs=1e-5)
    assert sat.accuracy(completions=[text], answer=[answer]) == [score > 0]


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sat")
    make_sat.main(folder, layers=1, heads=1)
    return folder


@pytest.mark.parametrize("line", ["1 99 0 [SEP] SAT", "1 0 SAT", "1 0 [SEP] 1 0"])
def test_a_bad_sat_line_is_refused_by_its_number(new_model, tmp_path, capsys, line):
    data = tmp_path / "lines.txt"
    data.write_text(f"{SATISFIABLE}\n{line}\n")
    with pytest.raises(SystemExit) as stop:
        run(
            "sft",
            "--task sat --from-scratch --model",
            new_model,
            "--data",
            data,
            "--out-dir",
            tmp_path / "out",
        )
    assert stop.value.code == 2
    assert re.search(r"lines\.txt\W+(line |row )?2", capsys.readouterr().err)


def test_sft_rm_and_ppo_train_a_new_model_on_a_file_of_lines(new_model, tmp_path):
    data = tmp_path / "lines.txt"
    data.write_text(f"{SATISFIABLE}\n{UNSATISFIABLE.replace('-', '- ')}\n" * 4)
    sft, rm, ppo = (tmp_path / name for name in ("sft", "rm", "ppo"))
    common = ("--task sat --batch-size 8 --warmup 0 --data", data, "--model")

    run("sft", *common, new_model, "--from-scratch --steps 40 --lr 1e-2 --out-dir", sft)
    assert steps(sft)[-1]["loss"] < steps(sft)[0]["loss"] / 2
    run("rm", *common, sft / "final", "--steps 2 --out-dir", rm)
    assert steps(rm)[0]["loss"] == approx(math.log(2))
    flags = "--steps 1 --max-new-tokens 24 --temperature 1 --log-samples 99 --process-reward"
    run("ppo", *common, sft / "final", flags, rm / "final", "--out-dir", ppo)
    assert math.isfinite(steps(ppo)[0]["process_reward"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(ppo / "final")
    model = transformers.AutoModelForCausalLM.from_pretrained(sft / "final")
    transformers.AutoModelForCausalLM.from_pretrained(ppo / "final")
    transformers.AutoModelForSequenceClassification.from_pretrained(rm / "final")
    samples = read_lines(ppo / "samples.jsonl")
    assert any(s["reward"] > 0 for s in samples) and len({s["prompt"] for s in samples}) > 2
    for s in samples:
        assert tokenizer.encode(s["prompt"]) == s["prompt_ids"]
        tokens = tokenizer.convert_ids_to_tokens(s["response_ids"])
        assert {"SAT", "UNSAT", "[EOS]"}.isdisjoint(tokens[:-1])
        right = "SAT" if brute_force(clauses_of(s["prompt"])) else "UNSAT"
        assert s["reward"] == approx(math.exp(-0.01 * len(tokens)) if tokens[-1] == right else -1)
        logits = model(torch.tensor([s["prompt_ids"] + s["response_ids"]])).logits
        logp = logits[0, len(s["prompt_ids"]) - 1 : -1].log_softmax(-1)
        assert s["logprobs"] == approx(logp[range(len(logp)), s["response_ids"]].tolist(), abs=1e-4)
