"""Any text gives calls or plain content, and a call that was written is the call that is read."""

import json
import random

import pytest

from infra.text.call_syntax import SYNTAXES, read_calls

HERMES, MISTRAL, LLAMA = SYNTAXES.values()
PIECES = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"),
    *('{"name": "f"', ', "arguments": ', ', "parameters": ', '"id": ', "{", "}", "[", "]", "{}"),
    *('"', "\\", "\\ud800", "\n", " ", ",", "f", "null", "NaN", "1e999", "9" * 5000, "[" * 2000),
]


def function(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def written(syntax, calls, rng):
    def dump(value):
        return json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)

    pairs, gap = [call["function"] for call in calls], rng.choice(["", "\n", " "])
    if syntax is HERMES:
        return "\n".join(f"<tool_call>{gap}{dump(pair)}{gap}</tool_call>" for pair in pairs)
    if syntax is LLAMA:
        call = {"name": pairs[0]["name"], "parameters": pairs[0]["arguments"]}
        return rng.choice(["", "<|python_tag|>"]) + dump(call) + gap
    if rng.random() < 0.5:
        return f"[TOOL_CALLS]{gap}{dump(pairs)}"
    return "".join(f"[TOOL_CALLS]{pair['name']}[ARGS]{dump(pair['arguments'])}" for pair in pairs)


def random_calls(syntax, rng):
    def value():
        text = "".join(rng.choices([*PIECES[:-2], "é"], k=3))
        return rng.choice([text, 1.5, -3, None, [text, {"name": "g"}]])

    count = 1 if syntax is LLAMA else rng.randint(1, 3)
    names = rng.choices(["f", "get_2"], k=count)
    return [function(name, {key: value() for key in "ab"[: rng.randint(0, 2)]}) for name in names]


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_written_call_is_read_back_whatever_its_arguments_hold(name):
    rng, syntax = random.Random(0), SYNTAXES[name]
    for _ in range(500):
        calls, content = random_calls(syntax, rng), rng.choice(["", "Let me see."])
        text = content + written(syntax, calls, rng)
        assert read_calls(text, syntax) == (content, calls, False), text


@pytest.mark.parametrize("name", SYNTAXES)
def test_any_text_gives_calls_or_stays_as_it_is(name):
    rng, syntax, kinds = random.Random(1), SYNTAXES[name], set()
    for _ in range(3000):
        text = written(syntax, random_calls(syntax, rng), rng) * (rng.random() < 0.7)
        for _ in range(rng.randint(0, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(PIECES) + text[at + rng.randint(0, 5) :]
        content, calls, malformed = read_calls(text, syntax)
        kinds.add((bool(calls), malformed))
        assert calls or content == text
        for call in json.loads(json.dumps(calls, allow_nan=False)):
            assert [type(x) for x in call["function"].values()] == [str, dict]
    assert kinds == {(True, False), (False, True), (False, False)}


@pytest.mark.parametrize(
    "syntax, text, malformed",
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {}}', True),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', True),
        (HERMES, '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>', True),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', True),
        (HERMES, '<tool_call>{"name": "f"}</tool_call><tool_call>oops</tool_call>', True),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>', True),
        (HERMES, '{"name": "f", "arguments": {}}', False),
        (LLAMA, '{"name": "Ada", "born": 1815}', False),
        (LLAMA, '{"name": "f", "parameters": {}} and then', True),
        (LLAMA, '{"name": "f", "parameters": {"a": ' + "[" * 60 + "]" * 60 + "}}", True),
        (MISTRAL, "[TOOL_CALLS][]", True),
        (MISTRAL, "[TOOL_CALLS]f[ARGS]", True),
    ],
)
def test_what_is_not_quite_a_call_is_content(syntax, text, malformed):
    assert read_calls(text, syntax) == (text, [], malformed)


def test_only_a_proper_id_is_kept():
    text = '[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{}[TOOL_CALLS][{"name": "g", "id": "[INST]abc"}]'
    assert read_calls(text, MISTRAL).calls == [
        function("f", {}) | {"id": "abcDEF123"},
        function("g", {}),
    ]
