"""The math task: equal and unequal forms, the shapes of public data sets, and the time limit."""

import multiprocessing
import os
import signal
import sys

import pytest
from scripts import ROOT, evaluations, read_lines, run, write_lines

from infra.errors import UsageError
from infra.rows.tasks import builtin_tasks, find_task
from tasks import math_

DAPO = 'What is 2+3?\n\nRemember to put your answer on its own line after "Answer:".'


def score(text, answer, prompt="?", task=math_):
    chat = [{"role": "assistant", "content": text}]
    [result] = task.reward(completions=[chat], answer=[answer], prompts=[prompt])
    return result


@pytest.mark.parametrize(
    ("answer", "equal", "unequal"),
    [
        (r"\frac{1}{2}", ["0.5", "1/2", r"\dfrac12", r"\frac{2}{4}"], ["0.51", "2", r"-\frac12"]),
        (r"2\sqrt{2}", [r"\sqrt{8}", r"\frac{4}{\sqrt2}"], ["2.8", r"2\sqrt3"]),
        ("(x+1)^2", ["x^2+2x+1"], ["x^2+1", "(y+1)^2"]),
        (r"\{1, 2\}", [r"\{2,1\}"], [r"\{1\}", r"\{1,2,3\}"]),
        ("(1, 2)", [r"\left(1,2\right)"], ["(2,1)"]),
        (r"[0, \infty)", [r"[0,+\infty)"], [r"(0,\infty)"]),
        (r"90^\circ", ["90"], ["9"]),
        (r"10,\!000", ["10000", "10^4"], ["10", "10001"]),
        (r"\text{Evelyn}", [r"\text{Evelyn}"], [r"\text{Carla}"]),
        (r"\begin{pmatrix}1\\2\end{pmatrix}", [r"\begin{bmatrix} 1 \\ 2 \end{bmatrix}"], ["1"]),
        ("025", ["25", "x = 25", "25.0"], ["52", "24, 25", r"24 \text{ or } 25", ""]),
        (25, ["025"], ["250"]),
        (0, ["0"], ["1"]),
        (2.5e-05, ["0.000025"], ["2.5"]),
        (r"$\pi$", [r"\pi"], ["3.14"]),
        (["72", "seventy"], ["72"], ["7"]),
        (r"So $x = \boxed{\frac{3}{4}}$, and 5 is too big.", ["0.75"], ["5"]),
        (r"It is $\boxed 2$.", ["2"], ["3"]),
        ("She has 3 + 4 = 7.\n#### 7", ["7"], ["3"]),
    ],
)
def test_equal_forms_pass_and_near_misses_do_not(answer, equal, unequal):
    scores = {text: score(rf"So it is $\boxed{{{text}}}$.", answer) for text in equal + unequal}
    assert scores == dict.fromkeys(equal, 1) | dict.fromkeys(unequal, 0)


@pytest.mark.parametrize(
    ("text", "plain", "dapo"),
    [
        ("It is 5.", 0, 0),
        (r"\boxed{4}, no: \boxed{5}", 1, 1),
        (r"\boxed{5}, or \boxed{4}", 0, 0),
        (r"\boxed{5}, or \boxed{5", 0, 0),
        (r"<think>\boxed{5}</think>No idea.", 0, 0),
        (r"<think>\boxed{5}", 0, 0),
        (r"<think>\boxed{4}</think>\boxed{5}", 1, 1),
        ("Answer: 4\nNo.\n**Answer:** $5$.", 0, 1),
        (r"Answer: \boxed{5}", 1, 1),
        ("\\boxed{5}\nAnswer: 4", 1, 0),
    ],
)
def test_only_the_final_answer_counts(text, plain, dapo):
    chat = [{"role": "user", "content": DAPO}]
    assert (score(text, "5"), score(text, "5", DAPO), score(text, "5", chat)) == (plain, dapo, dapo)


def test_a_row_without_an_answer_gets_no_score(capsys):
    cells = [None, "", r"So it is $\boxed{}$.", "We add them all up and get five"]
    assert [score(r"\boxed{5}", cell) for cell in cells] == [None] * 4
    assert capsys.readouterr().err.count("gets no score") == 2


def test_a_tower_of_powers_is_stopped_and_the_next_answer_is_checked(capsys):
    task = find_task("math,timeout=1")
    texts = [r"\boxed{2}", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{1+1}"]
    assert task.reward(completions=texts, answer=["2"] * 3) == [1, 0, 1]
    assert "took over 1 s" in capsys.readouterr().err


def test_the_child_outlasts_a_request_to_stop_but_its_death_is_no_score():
    assert score(r"\boxed{1}", "1") == 1
    os.kill(math_._checker._child.pid, signal.SIGTERM)
    assert score(r"\boxed{1}", "1") == 1
    math_._checker._child.kill()
    with pytest.raises((RuntimeError, BrokenPipeError)):
        score(r"\boxed{1}", "1")
    assert score(r"\boxed{1}", "1") == 1


def test_a_forked_worker_does_not_share_the_parents_checker():
    assert score(r"\boxed{1}", "1") == 1
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(_checker_after_scoring) != math_._checker._child.pid
    assert score(r"\boxed{2}", "1") == 0


def _checker_after_scoring():
    assert score(r"\boxed{2}", "2") == 1
    return math_._checker._child.pid


def test_an_answer_is_never_run(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    assert {score(rf"\boxed{{{text}}}", "1") for text in (code, rf"\text{{{code}}}")} == {0}
    assert not list(tmp_path.iterdir())


def test_the_rows_of_public_data_sets_are_asked_for_an_answer_and_scored(tiny_lm, tmp_path):
    dapo = {"reward_model": {"ground_truth": "5", "style": "rule"}, "data_source": "math_dapo"}
    chat = [{"role": "user", "content": DAPO}]
    rows = [
        {"problem": "MATH", "level": "Level 1", "solution": r"Add: $\boxed{5}$."},
        {"problem": "MATH-500", "solution": r"$\boxed{5}$", "answer": "5"},
        {"ID": "2024-I-1", "Problem": "AIME", "Solution": "We add.", "Answer": 5},
        {"question": r"AIME, in \boxed{}", "answer": "005"},
        {"prompt": chat, **dapo},
        {"prompt": "What is 2+3?", "source_prompt": chat, "solution": "5", **dapo},
    ]
    (tmp_path / "five.py").write_text(
        "from tasks import math_\n"
        "def reward(answer, **_): return math_.reward([r'\\boxed{5}'] * len(answer), answer)\n"
    )
    data, out = write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    sources = "--data", data, "--eval-data", data, "--task math --reward math", tmp_path / "five.py"
    small = "--steps 0 --max-new-tokens 2 --eval-group-size 1"
    run("grpo", "--model", tiny_lm, *sources, small, "--out-dir", out)
    [line] = evaluations(out)
    assert (line["eval/rows"], line["eval/reward/math"], line["eval/reward/five"]) == (6, 0, 1)
    prompts = [str(sample["prompt"]) for sample in read_lines(out / "samples.jsonl")]
    assert [(p.count("boxed"), p.count("Answer:")) for p in prompts] == [(1, 0)] * 4 + [(0, 1)] * 2


def test_no_task_file_can_hide_a_module_that_python_or_a_task_needs():
    names = {path.stem for path in (ROOT / "tasks").glob("*.py")}
    assert "math" in builtin_tasks()
    assert names.isdisjoint({*sys.stdlib_module_names, "reasoning_gym", "math_verify"})


def test_a_folder_named_math_is_still_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "math").mkdir()
    assert find_task("math") is None and find_task("math=").FILES == math_.FILES


@pytest.mark.parametrize("spec", ["math,timeout=0", "math,timeout=soon", "math,time=1", "math=1"])
def test_wrong_options_are_refused(spec):
    with pytest.raises(UsageError, match="task math: .*timeout"):
        find_task(spec)


@pytest.mark.parametrize(
    ("task", "module", "package"),
    [
        ("math", "math_verify", "math-verify"),
        ("reasoning_gym", "reasoning_gym.factory", "reasoning-gym"),
    ],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, task, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"tasks.{task}_", raising=False)
    with pytest.raises(UsageError, match=f"; run pip install {package}$"):
        find_task(task)
