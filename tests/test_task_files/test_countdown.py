import random
import re
import time
from fractions import Fraction

import pytest

from tasks import countdown


@pytest.fixture(scope="module")
def splits():
    return {split: countdown.rows(split) for split in ("train", "eval")}


def test_no_problem_occurs_twice_within_or_across_splits(splits):
    rows = splits["train"] + splits["eval"]
    assert len({(*sorted(row["nums"]), row["target"]) for row in rows}) == len(rows)
    assert len(splits["train"]) > len(splits["eval"]) > 0


def test_rows_neither_read_nor_move_the_global_generator(splits):
    random.seed(123)
    state = random.getstate()
    assert countdown.rows("eval") == splits["eval"]
    assert random.getstate() == state


def test_every_solution_is_right_by_python_and_by_the_reward(splits):
    for row in splits["train"] + splits["eval"]:
        exact = re.sub(r"\d+", r"Fraction(\g<0>)", row["solution"])
        assert eval(exact, {"Fraction": Fraction}) == row["target"]
        answer = [{"role": "assistant", "content": f"<answer>{row['solution']}</answer>"}]
        assert countdown.reward([answer], [row["nums"]], [row["target"]]) == [1]


@pytest.mark.parametrize(
    ("text", "right", "well_formed"),
    [
        ("<answer>8 / (3 - 8 / 3)</answer>", 1, 1),  # 23.99999999999999 in floats
        ("So <answer>\n8/(3-8/3) = 24\n</answer>.", 1, 1),
        ("<answer>1</answer> no, <answer>8/(3-8/3)</answer>", 1, 1),
        ("<answer>8/(3-8/3)</answer> no, <answer>8+8+3+3</answer>", 0, 1),
        ("<answer>8+8+3+3 = 24</answer>", 0, 1),
        ("8/(3-8/3)</answer>", 0, 0),
        ("<answer>8/(3-8/3)", 0, 0),
        ("<answer>8 * 3</answer>", 0, 0),
        ("<answer>8 * 3 + 8 - 8 + 3 - 3</answer>", 0, 0),
        ("<answer>24</answer>", 0, 0),
        ("<answer>8 * 8 / (3 - 3)</answer>", 0, 0),
        ("<answer>8 * 3 + 3 // 8</answer>", 0, 0),
        ("<answer>8 ** 8 ** 3 ** 3</answer>", 0, 0),
        ("<answer>8(3)(8)(3)</answer>", 0, 0),
        ("<answer>8 8 3 3</answer>", 0, 0),
        ("<answer>8 * 3 # 8 3</answer>", 0, 0),
        ("<answer>exit(8+8+3+3)</answer>", 0, 0),
        ("<answer></answer>", 0, 0),
    ],
)
def test_an_answer_is_exact_arithmetic_on_each_number_once(text, right, well_formed):
    assert countdown.reward([text], [[3, 8, 3, 8]], [24]) == [right]
    assert countdown.well_formed([text], [[3, 8, 3, 8]]) == [well_formed]


@pytest.mark.parametrize("unit", ["(", "-", "9", "<answer>", "</answer>", "1+", "\0"])
@pytest.mark.parametrize("count", [190, 100_000])
def test_long_or_deep_text_scores_zero_quickly(unit, count):
    start = time.process_time()
    assert countdown.reward([f"<answer>{unit * count}1+2</answer>"], [[1, 2]], [7]) == [0]
    assert time.process_time() - start < 0.5


def test_prepare_writes_a_prompt_only_where_there_is_none():
    [message] = countdown.prepare({"nums": [44, 19, 35], "target": 98})["prompt"]
    assert "98" in message["content"] and "44, 19, 35" in message["content"]
    own = {"prompt": "Go", "nums": [1, 2], "target": 3}
    assert countdown.prepare(own) == own
