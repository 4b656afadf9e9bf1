"""Masks, calls, parts and pairs as other trainers write them, and columns that go unread."""

import json
import random
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infra.errors import UsageError
from infra.rows.shapes import Row, parse, rename, reward_columns, standardise, template_inputs
from infra.rows.tables import parquet_rows
from infra.text.chat import ChatTemplate


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name="add", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *keys):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


U, U2 = turn("user", "1+1?"), turn("user", "Sure?")
A, B, A2 = turn("assistant", "2"), turn("assistant", "3"), turn("assistant", "Yes.")
CALL, RESULT = turn("assistant", "", tool_calls=[call(a=1)]), turn("tool", "2")
BARE = {"name": "add", "arguments": {"a": 1}}
PREFILL = turn("assistant", "<work>")
HH = "\n\nHuman: 1+1?\n\nAssistant:"


def read(raw, kind="demonstrations", **names):
    return parse(standardise(rename(raw, names)), kind)


def replies(*messages):
    return read({"messages": [U, *messages]}).responses[0]


def render(source, messages, tools=None):
    return ChatTemplate(source, "a test", datetime.now()).render(messages, {"tools": tools})


def through_parquet(table, folder):
    pq.write_table(table, folder / "rows.parquet")
    with open(folder / "rows.parquet", "rb") as stream:
        return [row for _, row in parquet_rows("rows.parquet", stream)]


MASKS = "weight loss_weight loss loss_scale loss_mask step_loss_mask train training trainable"


@pytest.mark.parametrize("key", [*MASKS.split(), "Weight", "masked"])
def test_a_masked_reply_is_context_and_no_mask_reaches_the_template(key):
    for values in [(0, 1), (False, True), (0.0, 1.0), ("0", "1"), ("False", "true")]:
        off, on = values[::-1] if key == "masked" else values
        row = read({"messages": [U, B | {key: off}, U2 | {key: off}, A | {key: on}]})
        assert (row.responses, row.notes) == ([[B | {"train": False}, U2, A]], [])


def test_masked_replies_at_the_end_are_cut_and_a_row_of_them_is_left_out():
    assert replies(A, U2, B | {"weight": 0}) == [A]
    assert "only masked" in read({"messages": [U, A | {"weight": 0}]}).left_out
    pair = {"prompt": [U], "chosen": [A], "rejected": [B | {"loss": False}]}
    assert "only masked" in read(pair, "pairs").left_out
    assert not read(pair, "prompts").left_out


def test_weights_that_cannot_be_honoured_are_counted():
    assert "weight 1" in read({"messages": [U, A | {"weight": 0.5}]}).notes[0]
    assert "replies alone" in read({"messages": [U, A, U2 | {"weight": 1}, A2]}).notes[0]


@pytest.mark.parametrize(
    "message",
    [
        CALL,
        turn(
            "assistant", None, tool_calls=[call() | {"function": BARE | {"arguments": '{"a":1}'}}]
        ),
        turn("assistant", None, tool_calls=json.dumps([call(a=1)])),
        turn("assistant", "", tool_calls=[json.dumps(call(a=1))]),
        turn("assistant", "", tool_calls=[{"function": json.dumps(BARE)}], function_call=None),
        turn("assistant", None, function_call=BARE | {"arguments": '{"a": 1}'}),
        {"from": "function_call", "value": json.dumps(BARE)},
        {"from": "function_call", "value": json.dumps([BARE])},
        turn("tool_call", json.dumps({"name": "add", "parameters": {"a": 1}})),
        turn("tool_call", BARE),
        turn("assistant", [{"type": "tool_call", "value": json.dumps(BARE)}]),
        turn("assistant", [{"type": "tool_use", "name": "add", "input": {"a": 1}}]),
    ],
)
def test_a_call_has_one_form(message):
    assert replies(message) == [CALL]


def test_a_replys_text_and_its_calls_are_one_turn():
    swift = turn("tool_call", json.dumps(BARE))
    merged = A | {"tool_calls": [call(a=1)] * 2}
    assert replies(A, swift, swift, turn("tool_response", "2"), A2) == [merged, RESULT, A2]
    thought = {"from": "function_call", "value": f"<think>x</think>\n{json.dumps(BARE)}"}
    assert replies(thought) == [CALL | {"content": "<think>x</think>"}]


@pytest.mark.parametrize("text", ["add(a=1)", "[add(a=1)]", "[1]", "<call>add</call>"])
def test_a_call_in_another_syntax_stays_text(text):
    assert replies({"from": "function_call", "value": text}) == [turn("assistant", text)]


@pytest.mark.parametrize("nothing", [None, [], "", "[]", "null"])
def test_no_calls_leave_no_key(nothing):
    assert replies(A | {"tool_calls": nothing}) == [A]


def test_bare_calls_and_tools_print_as_given_and_serve_either_kind_of_template():
    messages = replies(turn("assistant", "", tool_calls=[BARE | {"arguments": '{"a": 1}'}]))
    schema = tool("add", "a")["function"]
    tools, _ = template_inputs({"tools": json.dumps([schema])})
    for item, given in [("messages[0].tool_calls[0]", BARE), ("tools[0]", schema)]:
        for asked in (item, f"{item}.function"):
            assert render(f"{{{{ {asked} | tojson }}}}", messages, tools) == json.dumps(given)


@pytest.mark.parametrize("result", [{"é": None}, [1, 2], ["a", "b"], [{"type": "fish"}], [], 2.5])
def test_a_result_that_is_no_text_is_written_as_json_once(result):
    messages = replies(CALL, turn("tool", result), A)
    for source in ("{{ '' + messages[1].content }}", "{{ messages[1].content | tojson }}"):
        assert render(source, messages) == json.dumps(result, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        ["2"],
        [{"type": "text", "value": "2"}],
        [{"type": "text", "content": "2", "text": None}],
        [{"type": "output_text", "text": "2"}],
        [{"text": "2"}],
    ],
)
def test_a_text_in_a_list_or_a_part_is_that_text(content):
    assert (
        replies(turn("assistant", content)) == replies({"role": "model", "parts": content}) == [A]
    )
    if content != [{"text": "2"}]:  # with no `type`, that is what the tool found
        assert replies(CALL, turn("tool", content), A)[1] == RESULT
    assert read({"prompt": content, "completion": content}) == Row("2", ["2"])
    assert read({"question": content, "answer": content}) == Row([turn("user", "2")], ["2"])
    assert read({"text": content}) == Row("", ["2"])


def test_reasoning_is_never_taken_for_the_answer():
    parts = [{"type": "reasoning", "value": "Count."}, {"type": "text", "value": "2"}]
    assert replies(turn("assistant", parts)) == [A | {"reasoning_content": "Count."}]
    assert replies(A | {"thinking": "Count."})[0]["reasoning_content"] == "Count."


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_in_a_list_is_its_text(key):
    for pieces in ["Count."], ["Co", "unt."], [{"type": "reasoning_text", "text": "Count."}]:
        [reply] = replies(A | {key: pieces})
        assert reply["reasoning_content"] == reply[key] == "Count."


def test_a_refusal_is_the_reply_beside_an_empty_content_too():
    for empty in None, "", []:
        assert replies(turn("assistant", empty, refusal="No."))[0]["content"] == "No."


@pytest.mark.parametrize(
    "raw, prompt, responses",
    [
        ({"messages": [U, A], "rejected_response": "3"}, [U], [[A], [B]]),
        ({"messages": [U, A], "rejected_messages": [U, B], "answer": "x"}, [U], [[A], [B]]),
        ({"messages": [U], "response": "2", "rejected_response": "3"}, [U], ["2", "3"]),
        ({"query": "1+1?", "response": "2", "rejected_response": "3"}, [U], ["2", "3"]),
        ({"prompt": "p", "chosen_response": "2", "rejected_response": "3"}, "p", ["2", "3"]),
        ({"chosen_messages": [U, A], "rejected_messages": [U, B]}, [U], [[A], [B]]),
        ({"chosen": [U, A], "rejected": "3"}, [U], [[A], [B]]),
        ({"prompt": [U, A], "chosen": [U, A], "rejected": [U, B]}, [U], [[A], [B]]),
    ],
)
def test_pairs_with_other_names_for_their_sides(raw, prompt, responses):
    expected = {"pairs": responses, "labelled": responses, "demonstrations": responses[:1]}
    for kind, wanted in (expected | {"prompts": []}).items():
        row = read(raw, kind)
        assert (row.prompt, row.responses, row.notes) == (prompt, wanted, [])


def test_a_rejected_response_replaces_all_after_the_last_user_message():
    raw = {"messages": [U, B, U2, CALL, RESULT, A], "rejected_response": [B]}
    expected = Row([U, B, U2], [[CALL, RESULT, A], [B]], [1, 0])
    assert read(raw, "pairs") == expected
    assert read(raw, "pairs", chosen="messages", rejected="rejected_response") == expected


def test_a_prompt_keeps_its_prefill_and_a_chat_loses_its_reply():
    for more in ({}, {"answer": "2"}, {"completion": "2"}, {"chosen": "2", "rejected": "3"}):
        row = read({"prompt": [U, PREFILL], **more}, "prompts")
        assert row.prompt == [U, PREFILL] and "continued" in row.notes[0]
    assert read({"prompt": [U, A]}, "prompts", messages="prompt", prompt="").prompt == [U]
    assert read({"messages": [U, A]}, "prompts", prompt="messages").prompt == [U]
    assert read({"prompt": [U, A], "completion": "2"}, "prompts").prompt == [U]
    assert len(read({"messages": [U, PREFILL | {"prefix": True}]}, "prompts").prompt) == 2
    assert "tool call" in read({"prompt": [U, CALL]}, "prompts").notes[0]


def test_a_whole_chat_that_repeats_the_prefill_has_it_once():
    whole = turn("assistant", "<work>2")
    assert read({"prompt": [U, PREFILL], "completion": [U, whole]}) == Row([U], [[whole]])


def test_a_chat_with_no_reply_is_left_out_and_an_unanswered_end_is_counted():
    assert "no reply" in read({"messages": [U]}).left_out
    assert "no reply" in read({"messages": [U], "label": True}, "labelled").left_out
    assert read({"messages": [U]}, "prompts") == Row([U])
    assert read({"messages": [U, A, U2]}).notes == ["cut after their last reply"]
    pair = {"prompt": [U], "chosen": [CALL, RESULT], "rejected": [B]}
    assert read(pair, "pairs").notes == read(pair).notes == ["cut after their last reply"]


@pytest.mark.parametrize(
    "message, cause",
    [
        (A | {"weight": "heavy"}, "use 0 or 1"),
        (A | {"weight": -1}, "use 0 or 1"),
        (A | {"mask": 1}, "neither way"),
        (A | {"loss_mask": [0, 1]}, "only in part"),
        (turn("assistant", [{"text": "a", "loss_weight": 0}, {"text": "b"}]), "only in part"),
        (turn("assistant", [{"type": "image", "value": "a.png"}]), "not text"),
        (A | {"tool_calls": [{"arguments": {}}]}, "where a tool call should be"),
        (A | {"tool_calls": [BARE | {"arguments": '{"a": '}]}, "as an object"),
        (A | {"tool_calls": [BARE | {"arguments": "{'a': {1}}"}]}, "as an object"),
        (A | {"tool_calls": [BARE | {"arguments": '{"a": "\\ud83d"}'}]}, "lone surrogate"),
        (A | {"tool_calls": [7]}, "JSON object"),
    ],
)
def test_a_message_that_cannot_be_read_says_why(message, cause):
    with pytest.raises(UsageError, match=cause):
        replies(message)


def test_several_texts_are_not_joined_into_one():
    with pytest.raises(UsageError, match="`completion` should be one text"):
        read({"prompt": "p", "completion": ["2", "3"]})


def test_parquets_padding_goes_but_for_the_columns_of_reward_functions(tmp_path):
    rows = [
        {
            "messages": [U, CALL | {"tool_calls": [call(name, **{key: "x"})]}, A],
            "tools": [tool(name, key)],
            "chat_template_kwargs": {"style": {key: 1}},
            "extra": {key: 1},
        }
        for name, key in [("add", "a"), ("look", "q")]
    ]
    for row, saved in zip(rows, through_parquet(pa.Table.from_pylist(rows), tmp_path), strict=True):
        stored = json.loads(json.dumps(standardise(saved)))  # as the cache keeps it for `augment`
        assert (read(stored), template_inputs(stored)) == (read(row), template_inputs(row))
        assert reward_columns(stored, "")["extra"] == {"a": None, "q": None} | row["extra"]


def test_a_null_that_was_written_as_json_stays(tmp_path):
    message = CALL | {"tool_calls": [call(a=None)]}
    messages = pa.array([[json.dumps(U), json.dumps(message)]], pa.list_(pa.string()))
    table = pa.table({"messages": messages.cast(pa.list_(pa.json_()))})
    table = table.append_column("system", pa.array(['"Be brief."'], pa.json_()))
    (saved,) = through_parquet(table, tmp_path)
    assert read(saved) == Row([turn("system", "Be brief."), U], [[message]])


@pytest.mark.parametrize("name", ["Prompt Text", "userPrompt", "Questions", "context", "a_query"])
@pytest.mark.parametrize("kind", ["pairs", "labelled", "demonstrations", "prompts"])
def test_a_pair_beside_a_column_that_looks_like_its_prompt_is_refused(name, kind):
    raw = {name: "1+1?", "chosen": "It is 2", "rejected": "It is 3"}
    with pytest.raises(UsageError, match=f"`{name}` looks like one; --columns '?prompt={name}"):
        read(raw, kind)
    named, hidden = read(raw, kind, prompt=name), read(raw, kind, **{name.lower(): ""})
    assert (named.prompt, hidden.prompt, named.notes + hidden.notes) == ("1+1?", "It is", [])


PAIR, DEMO = {"prompt": "p", "chosen": "a", "rejected": "b"}, {"prompt": "p", "completion": "c"}


@pytest.mark.parametrize(
    "raw, kind, advice",
    [
        ({"Frage": "1+1?", "chosen": "Es ist 2", "rejected": "Es ist 3"}, "pairs", "as `Frage`"),
        ({"text": "1+1?", "chosen": "2", "rejected": "3"}, "pairs", "as `text`"),
        ({"chosen": "2", "rejected": "3"}, "pairs", "prompt=NAME"),
        (PAIR | {"Win Rate": 0.7}, "pairs", "'chosen_win_rate=Win Rate'"),
        (PAIR | {"win_rate_1": 0.7}, "pairs", "chosen_win_rate=win_rate_1"),
        (PAIR | {"margin": 2}, "labelled", "margin="),
        (PAIR | {"system_prompt": "Be brief."}, "prompts", "system=system_prompt"),
        (DEMO | {"Complex_CoT": "Count."}, "demonstrations", "Complex_CoT="),
        (DEMO | {"input": "1+1"}, "demonstrations", "`input`"),
        (DEMO | {"documents": [{"title": "t", "text": "x"}]}, "prompts", "documents="),
        (DEMO | {"images": ["a.png"]}, "demonstrations", "images="),
        ({"instruction": "Add.", "context": "1+1", "response": "2"}, "prompts", "input=context"),
        ({"text": "1+1?", "response": "2"}, "demonstrations", "completion=response"),
    ],
)
def test_a_column_that_looks_meant_but_is_not_read_is_counted(raw, kind, advice):
    (note,) = read(raw, kind).notes
    assert advice in note and "--columns" in note


@pytest.mark.parametrize(
    "raw",
    [
        {"prompt": "1+1?", "chosen": [U, A], "rejected": [U, B], "messages": [U, A], "id": "x"},
        {"chosen": f"{HH} 2", "rejected": f"{HH} 3", "prompt_id": "x"},
        {"Prompt Text": "1+1=", "chosen": "1+1=2", "rejected": "1+1=3"},
        {"instruction": "Add.", "input": "1+1", "output": "2", "input_length": 3, "context": ""},
        {"problem": "1+1?", "messages": [U, A], "answer": "2", "source": "x"},
        {"src": ["1+1?"], "tgt": [], "response": ["2", "3"], "sort": [1, 0]},
        {"prompt": "p", "completion": "c", "completions": ["x", "y"], "labels": [1, 0]},
    ],
)
def test_common_data_sets_get_no_note(raw):
    assert read(raw).notes == read(raw, "prompts").notes == []


def test_a_rejected_win_rate_alone_gives_the_chosen_one():
    assert read(PAIR | {"rejected_win_rate": 0.25}, "pairs").labels == [0.75, 0.25]


def random_chat(rng):
    def text():
        return "".join(rng.choices(["a", " ", "\n", "é", '"', "{", "[", "]", "\\", "null"], k=5))

    chat = []
    for _ in range(rng.randint(1, 3)):
        chat.append(turn("user", text()))
        for _ in range(rng.randrange(3)):
            calls = [call(rng.choice("fg"), **{rng.choice("xyz"): text()}) for _ in range(2)]
            result = json.dumps({rng.choice("uv"): text()}, ensure_ascii=False)
            chat += [CALL | {"tool_calls": calls[rng.randrange(2) :]}, turn("tool", result)]
        chat.append(turn("assistant", text(), **{"train": False} if rng.random() < 0.3 else {}))
    return [*chat[:-1], turn("assistant", text())]


def respelt(message, rng):
    """The messages with which another trainer would say the same."""
    role, content = message["role"], message["content"]
    if calls := message.get("tool_calls"):
        bare = [one["function"] for one in calls]
        texts = [{"function": one | {"arguments": json.dumps(one["arguments"])}} for one in bare]
        return rng.choice(
            [
                [turn(role, None, tool_calls=rng.choice([texts, json.dumps(texts)]))],
                [{"from": "function_call", "value": json.dumps(bare)}],
                [turn("tool_call", json.dumps(one)) for one in bare],
                [turn(role, [{"type": "tool_call", "value": json.dumps(one)} for one in bare])],
            ]
        )
    if role == "tool":
        role = rng.choice(["tool", "observation", "tool_response", "function"])
        return [turn(role, rng.choice([content, json.loads(content)]))]
    mask = {rng.choice(MASKS.split()): message.get("train", 1)} if role == "assistant" else {}
    key = rng.choice(["text", "value", "content"])
    parts = [{"type": "text", key: piece} for piece in (content[:2], content[2:])]
    sharegpt = {"from": "human" if role == "user" else "GPT", "value": content}
    return [rng.choice([sharegpt, turn(role, parts), turn(role, [content])]) | mask]


def test_random_chats_read_alike_in_every_spelling_and_through_parquet(tmp_path):
    rng = random.Random(0)
    chats = [random_chat(rng) for _ in range(300)]
    table = pa.Table.from_pylist([{"messages": chat} for chat in chats])
    for chat, saved in zip(chats, through_parquet(table, tmp_path), strict=True):
        messages = [new for message in chat for new in respelt(message, rng)]
        cell = rng.choice([messages, json.dumps(messages), list(map(json.dumps, messages))])
        for raw in ({rng.choice(["messages", "Conversations"]): cell}, saved):
            row = read(raw)
            assert (row, row.notes) == (Row(chat[:1], [chat[1:]]), [])


def test_any_row_is_read_or_refused_with_a_cause():
    rng = random.Random(0)
    keys = "role content tool_calls function name arguments type text weight parts masked".split()
    atoms = [None, 0, 1.5, True, "", "a", "{}", "[", "user", "assistant", "tool", "tool_call"]
    atoms += ["text", "reasoning", U, A, CALL, BARE, [U, A], [U], json.dumps(BARE)]
    names = "messages prompt completion chosen rejected rejected_response tools functions".split()
    names += "history system context response label text".split()

    def value(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(atoms)
        if rng.random() < 0.5:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([{}, U, A, CALL]) | {k: value(depth - 1) for k in rng.sample(keys, 2)}

    rows_read = 0
    for _ in range(6000):
        raw = {name: value(3) for name in rng.sample(names, rng.randint(1, 3))}
        try:
            read(raw, rng.choice(["prompts", "demonstrations", "pairs", "labelled"]))
            template_inputs(standardise(raw))
            rows_read += 1
        except UsageError:
            pass
    assert rows_read > 200
