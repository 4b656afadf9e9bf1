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
