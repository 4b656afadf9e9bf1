import random
import time

import pytest

from tasks import gsm8k


@pytest.mark.parametrize(
    ("text", "strict", "flexible"),
    [
        ("#### 1200", 1, 1),
        ("####1200", 1, 1),
        ("#####   1200", 1, 1),
        ("#### 7 #### 1,200", 1, 1),
        ("#### 1200.", 1, 1),
        ("#### 1200.00", 1, 1),
        ("#### 1,200" + " and so on" * 40, 1, 1),
        ("#### 1200 #### done", 1, 1),
        ("#### 1200 for 3 hens", 1, 0),
        ("#### 1200 #### 7", 0, 0),
        ("#### 1200.5", 0, 0),
        ("#### 1200.0000000000000000001", 0, 0),
        ("#### 12000", 0, 0),
        ("#### -1200", 0, 0),
        ("#### .1200", 0, 0),
        ("### 1200", 0, 1),
        ("It is 1200", 0, 1),
        ("It is $1,200.", 0, 1),
        ("It is...1200", 0, 1),
        ("pages 10-1200", 0, 1),
        ("#### ,.-", 0, 0),
        ("", 0, 0),
    ],
)
def test_the_last_number_counts_in_strings_and_chats(text, strict, flexible):
    completions = [text, [{"role": "assistant", "content": text}]]
    assert gsm8k.reward(completions, ["1200"] * 2) == [strict] * 2
    assert gsm8k.flexible(completions, ["1200"] * 2) == [flexible] * 2


@pytest.mark.parametrize(
    "text",
    ["$18", r"\$18.00", "$18$", "€ 18", "**18**", "18%", "18/day", "18, I think", "18 (2 * 9)"]
    + ["18 - a guess", "18\n- 5 hens", "18/5 #### 18"],
)
def test_money_and_units_leave_a_number_as_it_is(text):
    assert gsm8k.reward([f"#### {text}"] * 2, ["18", "-18"]) == [1, 0]


@pytest.mark.parametrize("text", ["-$18", "$-18", "−18"])
def test_a_minus_may_stand_on_either_side_of_a_currency(text):
    assert gsm8k.reward([f"#### {text}"] * 2, ["18", "-18"]) == [0, 1]


@pytest.mark.parametrize(
    "text",
    ["18/5", "18 / 5", "$18/5", "18 1/2", "18½", "18-20", "18 + 5", "18*(2+3)", "18^{2}", "18:30"]
    + ["18e3", "18 000", "18, 19", "1,8", "18.0.1", r"18 \times 2", "--18", "18 #### 18/5"],
)
def test_the_start_of_a_fraction_a_range_or_a_sum_is_no_answer(text):
    assert gsm8k.reward([f"#### {text}"], ["18"]) == [0]


def test_any_amount_as_python_prints_it_matches_itself_alone():
    rng = random.Random(0)
    for _ in range(500):
        n = rng.choice([-1, 1]) * rng.randrange(10 ** rng.randint(1, 9))
        amount = rng.choice(["", "$"]) + format(n, rng.choice(["", ",", ".2f", ",.1f"]))
        texts = [f"#### {amount}{rng.choice(['', '.', ' hens'])}"] * 2 + [f"#### {amount}/7"]
        assert gsm8k.reward(texts, [n, n + 1, n]) == [1, 0, 0]


@pytest.mark.parametrize("rule", [gsm8k.reward, gsm8k.flexible])
@pytest.mark.parametrize(
    "answer", [-1200, -1200.0, "-1200", " -1,200.\n", "2*600=<<2*600=1200>>1200\n#### -1,200"]
)
def test_the_answer_is_a_bare_number_or_a_worked_solution(rule, answer):
    assert rule(["#### -1200", "#### 1200"], [answer] * 2) == [1, 0]


def test_zero_is_an_answer_and_nothing_is_not():
    assert gsm8k.reward(["#### 0"] * 3, [0, None, ""]) == [1, None, None]


def test_an_answer_that_no_response_could_match_is_refused():
    with pytest.raises(ValueError, match="Paris"):
        gsm8k.reward(["Paris"], ["Paris"])


@pytest.mark.parametrize("unit", ["#", "9", "1,", "1.", "-", " ", "#### ", "#### 1"])
def test_long_repetitive_text_is_scored_quickly(unit):
    text, start = "#### " + unit * 200_000, time.process_time()
    assert gsm8k.reward([text], ["7"]) == gsm8k.flexible([text], ["7"]) == [0]
    assert time.process_time() - start < 1


def test_prepare_adds_the_format_to_questions_only():
    row = {"question": "Twice 600?", "answer": "#### 1200"}
    prepared = gsm8k.prepare(row)
    assert prepared["question"].startswith("Twice 600?") and "#### number" in prepared["question"]
    assert prepared["answer"] == "#### 1200" and row["question"] == "Twice 600?"
    assert gsm8k.prepare({"src": "1+1?", "tgt": "2"}) == {"src": "1+1?", "tgt": "2"}
