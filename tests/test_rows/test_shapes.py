import json

import pytest

from infra.errors import UsageError
from infra.rows.shapes import Row, parse, rename, reward_columns, standardise, template_inputs


def turn(role, content):
    return {"role": role, "content": content}


S, U, U2 = turn("system", "Be brief."), turn("user", "1+1?"), turn("user", "Sure?")
A, B, A2 = turn("assistant", "2"), turn("assistant", "3"), turn("assistant", "Yes.")
HUMAN, GPT = {"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "2"}
HH = "\n\nHuman: 1+1?\n\nAssistant:"


def read(raw, kind):
    return parse(standardise(raw), kind)


PAIRS = [
    ({"prompt": "1+1=", "chosen": "2", "rejected": "3"}, "1+1=", ["2", "3"]),
    ({"prompt": [U], "chosen": [A], "rejected": [B]}, [U], [[A], [B]]),
    ({"prompt": "1+1?", "chosen": [A], "rejected": [B]}, [U], [[A], [B]]),
    ({"chosen": "1+1=2", "rejected": "1+1=3"}, "1+1=", ["2", "3"]),
    ({"chosen": [U, A], "rejected": [U, B]}, [U], [[A], [B]]),
    ({"chosen": [U, A, U2, A2], "rejected": [U, A, U2, B]}, [U, A, U2], [[A2], [B]]),
    ({"chosen": [U, A, U2, A2], "rejected": [U, A, U, B]}, [U], [[A, U2, A2], [A, U, B]]),
    ({"chosen": [U, A, U2, A2], "rejected": [U, B, U2, A2]}, [U], [[A, U2, A2], [B, U2, A2]]),
    ({"prompt": "1+1?", "chosen": [U, A], "rejected": [U, B]}, [U], [[A], [B]]),
    ({"prompt": [U], "chosen": [U, A], "rejected": [U, B]}, [U], [[A], [B]]),
    (
        {"prompt": "1+1?", "chosen": [U, A, U2, A2], "rejected": [U, A, U2, B]},
        [U, A, U2],
        [[A2], [B]],
    ),
    ({"system": "Be brief.", "chosen": [U, A], "rejected": [U, B]}, [S, U], [[A], [B]]),
    ({"chosen": HH + " so 2", "rejected": HH + " so 3"}, HH, [" so 2", " so 3"]),
    ({"chosen": f"{HH} 2{HH} a", "rejected": f"{HH} 2{HH} b"}, f"{HH} 2{HH}", [" a", " b"]),
    ({"chosen": f"{HH} 2{HH} a", "rejected": f"{HH} 3{HH} a"}, HH, [f" 2{HH} a", f" 3{HH} a"]),
    ({"instruction": "1+1?", "input": "", "chosen": "2", "rejected": "3"}, [U], ["2", "3"]),
    ({"conversations": [HUMAN], "chosen": GPT, "rejected": B}, [U], [[A], [B]]),
    ({"src": ["1+1?"], "tgt": [], "response": ["2", "3"], "sort": [1, 0]}, [U], ["2", "3"]),
    ({"src": ["1+1?"], "tgt": [], "response": ["3", "2"], "sort": [0, 1]}, [U], ["2", "3"]),
    ({"instruction": "1+1?", "output_1": "3", "output_2": "2", "preference": 2}, [U], ["2", "3"]),
]


@pytest.mark.parametrize("raw, prompt, responses", PAIRS)
def test_a_pair_serves_every_script(raw, prompt, responses):
    assert read(raw, "pairs") == read(raw, "labelled") == Row(prompt, responses, [1, 0])
    assert read(raw, "demonstrations") == Row(prompt, responses[:1])
    assert read(raw, "prompts") == Row(prompt)


@pytest.mark.parametrize(
    "chosen, rejected, prompt",
    [
        ("no", "no way", ""),
        ("x ", "y", ""),
        ("It is blue", "It is black", "It is"),
        ("Say yes", "Say yes", "Say"),
        ("a, b", "a, b, c", "a,"),
        ("", "x", ""),
    ],
)
def test_an_implicit_prompt_ends_between_words_and_rebuilds_each_side(chosen, rejected, prompt):
    row = read({"chosen": chosen, "rejected": rejected}, "pairs")
    assert row.prompt == prompt
    assert [prompt + response for response in row.responses] == [chosen, rejected]


@pytest.mark.parametrize(
    "raw, prompt, response",
    [
        ({"text": "1+1=2"}, "", "1+1=2"),
        ({"text": "Dull.", "label": 0}, "", "Dull."),
        ({"prompt": "1+1=", "completion": "2"}, "1+1=", "2"),
        ({"prompt": [U], "completion": [A, U2, A2]}, [U], [A, U2, A2]),
        ({"prompt": [U, A], "completion": [U2, A2]}, [U, A, U2], [A2]),
        ({"messages": [S, U, A, U2, A2, U]}, [S, U], [A, U2, A2]),
        ({"conversations": [HUMAN, GPT], "system": "Be brief."}, [S, U], [A]),
        ({"instruction": "Add.", "input": "1+1", "output": "2"}, [turn("user", "Add.\n1+1")], "2"),
        (
            {"instruction": "Sure?", "output": "Yes.", "history": [["1+1?", "2"]]},
            [U, A, U2],
            "Yes.",
        ),
        ({"question": "1+1?", "answer": "#### 2"}, [U], "#### 2"),
        ({"src": "1+1?", "tgt": "2"}, "1+1?", "2"),
        ({"src": ["1+1?", "Sure?"], "tgt": ["2", "Yes."]}, [U, A, U2], "Yes."),
        ({"prompt": [U], "completion": "c", "messages": [U, A], "answer": "a"}, [U], "c"),
        ({"messages": [U, A], "chosen": [U, A2], "rejected": [U, B]}, [U], [A]),
        ({"prompt": "p", "answer": "a", "chosen": "c", "rejected": "r"}, "p", "c"),
    ],
)
def test_demonstrations(raw, prompt, response):
    assert read(raw, "demonstrations") == Row(prompt, [response])


@pytest.mark.parametrize(
    "raw, prompt, answer",
    [
        ({"text": "1+1="}, "1+1=", None),
        ({"prompt": "1+1="}, "1+1=", None),
        ({"messages": [U, A, U2, A2]}, [U, A, U2], None),
        ({"prompt": "1+1?", "messages": [S, U, A]}, [S, U], None),
        ({"prompt": [U], "completion": [A]}, [U], "2"),
        ({"instruction": "1+1?", "output": "2"}, [U], "2"),
        ({"problem": "1+1?", "solution": "long", "answer": "2"}, [U], "2"),
        ({"problem": "1+1?", "solution": "long", "ground_truth": "2"}, [U], "long"),
        ({"prompt": [U], "reward_model": {"style": "rule", "ground_truth": 2}}, [U], "2"),
        ({"src": "1+1?", "tgt": "2"}, "1+1?", "2"),
        ({"src": ["1+1?", "Sure?"], "tgt": ["2"]}, [U, A, U2], None),
        ({"prompt": "1+1=", "completions": ["2"], "labels": [True]}, "1+1=", None),
    ],
)
def test_prompts_and_their_answers(raw, prompt, answer):
    assert read(raw, "prompts") == Row(prompt)
    row = reward_columns(raw, prompt)
    assert (row["prompt"], row.get("answer")) == (prompt, answer)


@pytest.mark.parametrize(
    "raw, row",
    [
        ({"prompt": "1+1=", "completion": "3", "label": False}, Row("1+1=", ["3"], [0])),
        ({"messages": [U, A, U2, A2], "label": "TRUE"}, Row([U, A, U2], [[A2]], [1])),
        ({"instruction": "1+1?", "output": "3", "kto_tag": "0"}, Row([U], ["3"], [0])),
        ({"text": "Fine.", "label": 0.75}, Row("", ["Fine."], [0.75])),
        (
            {"prompt": "p", "completions": ["a", "b"], "labels": [True, False]},
            Row("p", [], [1, 0], ["a", "b"]),
        ),
    ],
)
def test_labelled_rows(raw, row):
    assert read(raw, "labelled") == row


@pytest.mark.parametrize(
    "rates",
    [
        {"win_rates": [0.75, 0.25]},
        {"win_rates": "[0.75, 0.25]"},
        {"chosen_win_rate": "0.75"},
        {"output_1": "b", "output_2": "a", "preference": 2, "win_rate_1": 0.25, "win_rate_2": 0.75},
    ],
)
def test_win_rates_are_a_pairs_labels(rates):
    raw = {"prompt": "p", "chosen": "a", "rejected": "b", **rates}
    assert read(raw, "pairs").labels == [0.75, 0.25]


@pytest.mark.parametrize(
    "raw",
    [
        {" Messages": [{"Role": "USER", "Content": "1+1?"}, {"FROM": "GPT", "Value": "2"}]},
        {"messages": [{**U, "name": None}, A], "completion": None, "label": float("nan")},
        {"messages": [turn("user", [{"type": "text", "text": t} for t in ("1+", "1?")]), A]},
        {"messages": [U, turn("assistant", 2)]},
        {"messages": [U, turn("assistant", 2.0)]},
        {"messages": json.dumps([U, A])},
        {"prompt": repr([U]), "completion": json.dumps([A])},
    ],
)
def test_a_row_as_people_save_it_reads_like_a_clean_one(raw):
    assert read(raw, "demonstrations") == Row([U], [[A]])


def test_json_that_is_not_a_chat_stays_text():
    text = '[{"role": "admin", "content": "x"}]'
    assert read({"prompt": "p", "completion": text}, "demonstrations").responses == [text]


def test_tool_calls_and_template_variables_are_kept():
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    raw = {"messages": [U, call], "tools": '[{"name": "add"}]', "chat_template_kwargs": {"x": 0}}
    assert read(raw, "demonstrations").responses == [[{**call, "content": ""}]]
    assert template_inputs(raw) == ([{"name": "add"}], {"x": 0})


def test_only_standard_names_are_lower_cased():
    assert standardise({"PROMPT": "p", "Level": 3, "note": None}) == {"prompt": "p", "Level": 3}


def test_rename_copies_swaps_and_hides_columns():
    raw = {"Chosen": "a", "rejected": "b", "label": "x", "prompt": "p"}
    names = {"chosen": "rejected", "rejected": "chosen", "label": "", "prompt": "absent"}
    assert rename(raw, names) == {"chosen": "b", "rejected": "a", "prompt": "p"}


@pytest.mark.parametrize(
    "raw, kind, message",
    [
        ({"foo": 1, "bar": 2}, "prompts", "columns are: foo, bar; .*--columns prompt=NAME$"),
        ({"prompt": "p"}, "demonstrations", "ppo.py and grpo.py"),
        ({"prompt": "p", "completion": "c"}, "pairs", "`chosen` and `rejected`.*sft.py"),
        ({"prompt": "p", "completion": "c", "label": True}, "pairs", "rm.py"),
        ({"prompt": "p", "completion": "c"}, "labelled", "sft.py"),
        ({"prompt": "p", "completion": "c", "label": 5}, "labelled", "`label` has 5"),
        ({"prompt": "p", "completions": ["a"], "labels": [1, 0]}, "labelled", "1 `completions`"),
        ({"messages": [turn("robot", "x")]}, "prompts", "unknown role 'robot'"),
        ({"messages": [turn("user", [{"type": "image"}])]}, "prompts", "not text"),
        ({"messages": ["hello"]}, "prompts", "where a message should be"),
        ({"messages": []}, "prompts", "no messages"),
        ({"messages": [A]}, "prompts", "only assistant turns"),
        ({"chosen": [U, A], "rejected": [U2, B]}, "pairs", "share no prompt"),
        ({"src": "p", "response": ["a", "b"], "sort": [1, 1]}, "pairs", "unequal numbers"),
        ({"src": ["a", "b", "c"], "tgt": ["x"]}, "prompts", "3 turns and `tgt` 1"),
        ({"prompt": "a", "Prompt": "b"}, "prompts", "two columns are named `prompt`"),
    ],
)
def test_a_row_that_does_not_fit_says_why(raw, kind, message):
    with pytest.raises(UsageError, match=message):
        read(raw, kind)
