"""The reasoning_gym task, against the library itself."""

import inspect
import json

import pytest
import reasoning_gym
from scripts import evaluations, read_lines, run

from infra.errors import UsageError
from infra.rows.tasks import find_task
from tasks import reasoning_gym_ as gym


def rows(spec, split="train"):
    return list(find_task(f"reasoning_gym={spec}").rows(split))


def question(row):
    return row["prompt"][0]["content"].rpartition("\n\n")[0]


def scores(row, *answers, rule=gym.reward):
    entry = json.loads(json.dumps(row["gym_entry"]))  # as the token cache gives it back
    return rule([f"<answer>{answer}</answer>" for answer in answers], [entry] * len(answers))


def test_rows_are_the_librarys_entries_with_its_options():
    config = {"max_terms": 3, "allow_parentheses": False, "operators": ("+", "*"), "seed": 7}
    entries = reasoning_gym.create_dataset("basic_arithmetic", size=40, **config)
    theirs = [(entry["question"], entry["answer"]) for entry in entries]
    made = rows("basic_arithmetic,max_terms=3,operators=+,*,allow_parentheses=false,seed=7,size=20")
    assert [(question(r), r["answer"]) for r in made] == [theirs[r["gym_entry"][1]] for r in made]
    assert len(made) == 20


def test_dates_and_choices_can_be_options():
    assert rows("time_intervals,min_date=2001-01-01,task_types=date,size=1")
    [row] = rows("word_sorting,transformation=uppercase,size=1")
    assert row["answer"].isupper()


def test_no_held_out_question_is_trained_on_whatever_the_seeds(capsys):
    small = "products,max_terms=2,max_digits=1,size=150,eval_size=30"  # 100 questions exist
    train = [question(row) for row in rows(f"{small},seed=1")]
    held = [question(row) for row in rows(small, "eval")]
    assert len(set(train + held)) == len(train) + len(held) and len(train) > 5 * len(held) > 25
    assert f"only {len(train)} distinct train rows" in capsys.readouterr().err


def test_only_full_marks_for_the_last_answer_pass():
    [row] = rows("gcd,size=1")
    right = row["answer"]
    answers = f" {right}\n", f"{right}0", f"{right}</answer><answer>x", f"x<answer>{right}", ""
    assert scores(row, *answers) == [1, 0, 0, 1, 0]
    assert scores(row, f"{right}0", rule=gym.partial) == [len(right) / (len(right) + 1)]
    texts = [f"It is {right}.", f"It is -{right}.", f"{right}, or 0", f"<answer>0</answer>{right}"]
    assert gym.flexible(texts, [row["gym_entry"]] * 4) == [1, 0, 0, 0]
    assert gym.reward(texts[:2], [row["gym_entry"], None]) == [0, None]


def test_no_scorer_runs_an_answer_and_each_passes_its_own(tmp_path):
    """For every scorer whose file so much as mentions a way to run text."""
    files = {name: inspect.getmodule(kind) for name, (kind, _) in gym.DATASETS.items()}
    words = "eval(", "parse_expr(", "sympify("
    risky = [name for name in files if any(w in inspect.getsource(files[name]) for w in words)]
    assert {"n_queens", "countdown", "simple_integration", "number_sorting"} <= set(risky)
    for name in risky:
        [row] = rows(f"{name},size=1")
        path = "+".join(f"chr({byte})" for byte in bytes(tmp_path / name))
        codes = f"open('{tmp_path / name}', 'w')", f"exec(repr(open({path}, chr(119))))"
        assert scores(row, *codes) == [0, 0], name
        assert row["answer"] is None or scores(row, row["answer"]) == [1], name
    assert not list(tmp_path.iterdir())


def test_a_guarded_scorer_still_takes_other_right_answers():
    for name, other in [
        ("simple_integration", lambda answer: f"sin(0) + 1.5 + {answer}"),
        ("countdown", lambda answer: f"({answer})"),
        ("puzzle24", lambda answer: f"({answer})"),
        ("number_sorting", lambda answer: answer.replace("'", "")),
    ]:
        [row] = rows(f"{name},size=1")
        assert scores(row, other(row["answer"])) == [1], name


def test_every_solution_of_n_queens_scores_as_in_the_library():
    [row] = rows("n_queens,n=5,min_remove=5,max_remove=5,size=1")
    config = {"n": 5, "min_remove": 5, "max_remove": 5, "seed": row["gym_entry"][1]}
    boards = reasoning_gym.create_dataset("n_queens", **config)[0]["metadata"]["valid_answers"]
    assert scores(row, *boards) == [1] * 10
    assert scores(row, [line.split() for line in boards[0].splitlines()], rule=gym.partial) == [0.5]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("game_of_life_halting", "maybe"),
        ("complex_arithmetic", "nan"),
        ("puzzle24", "4*6*1*1"),
        ("prime_factorization", "a word"),  # on which its scorer raises
    ],
)
def test_what_a_scorer_gets_wrong_scores_0(name, wrong):
    [row] = rows(f"{name},size=1")
    assert scores(row, wrong, row["answer"]) == [0, 1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "name a generator"),
        ("chain_sun", "choose from chain_sum"),
        ("composite", "each as a source"),
        ("gcd,max_vale=9", "no option max_vale; choose from .*max_value"),
        ("gcd,max_value=1.5", "max_value must be of type int"),
        ("gcd,max_value=9,max_value=8", "twice"),
        ("gcd,min_value=9,max_value=2", "max_value must be > min_value"),
        ("gcd,size=0", "size must be"),
        ("chain_sum,allow_negation=maybe", "true or false"),
    ],
)
def test_wrong_names_and_options_are_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        rows(spec)


def test_two_generators_train_together_under_one_reward(tiny_lm, tmp_path):
    data = [f"reasoning_gym={name},size=2,eval_size=2" for name in ("gcd", "lcm")]
    small = "--steps 1 --batch-size 2 --group-size 2 --max-new-tokens 2"
    run("grpo", "--model", tiny_lm, "--data", *data, small, "--out-dir", tmp_path / "run")
    assert evaluations(tmp_path / "run")[-1]["eval/rows"] == 4
    assert "eval/reward/reasoning_gym" in evaluations(tmp_path / "run")[-1]
    samples = str(read_lines(tmp_path / "run" / "samples.jsonl"))
    assert "Greatest Common" in samples and "Least Common" in samples


def test_sft_trains_on_the_reference_answers(tiny_lm, tmp_path, capsys):
    spec = "reasoning_gym=gcd,size=2,eval_size=0"
    run("sft", "--model", tiny_lm, "--data", spec, "--steps 1 --batch-size 2 --out-dir", tmp_path)
    printed = "".join(capsys.readouterr())
    assert any(f"⟦<answer>{row['answer']}</answer>" in printed for row in rows("gcd,size=2"))


@pytest.mark.parametrize(
    ("name", "key"),
    [("graph_color", "possible_answer"), ("rubiks_cube", "example_correct_answer")],
)
def test_a_generator_without_a_reference_answer_still_scores(name, key):
    [row] = rows(f"{name},size=1")
    right = reasoning_gym.create_dataset(name, seed=row["gym_entry"][1])[0]["metadata"][key]
    text = right if isinstance(right, str) else json.dumps(right)
    assert row["answer"] is None and scores(row, text, "{}") == [1, 0]


def test_a_tower_of_powers_is_stopped(monkeypatch, capsys):
    monkeypatch.setattr(gym, "_SECONDS_TO_SCORE", 0.3)
    [row] = rows("countdown,size=1")
    assert scores(row, "9**9**9**9") == [0] and "took over" in capsys.readouterr().err
