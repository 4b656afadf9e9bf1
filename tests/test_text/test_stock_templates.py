"""Released chat templates, as the trl package ships them, against transformers."""

import importlib.util
import json
import random
import re
from itertools import count, groupby
from pathlib import Path

import pytest
import tokenizers
from tiny import edit_json, make_tokenizer
from tokenizer_cases import assistant, reference, user, write_bpe

from infra.errors import UsageError
from infra.text.encode import encode_prompt, encode_responses
from infra.text.tokenizer import load_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
FAMILIES = ("llama", "mistral", "qwen", "deepseek_r1", "smollm")
STOCK = sorted(path for path in FOLDER.glob("*.jinja") if path.name.startswith(FAMILIES))
MARKERS = ["<|eot_id|>", "<｜end▁of▁sentence｜>", "<｜Assistant｜>", "[INST]", "[/INST]"]
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TIDE = {"name": "tide", "description": "Look up the tide.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIDE}]


@pytest.fixture(scope="module", params=["with its markers", "without"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "without":
        return write_bpe(folder, "mistral")
    raw = tokenizers.Tokenizer.from_file(str(make_tokenizer(folder) / "tokenizer.json"))
    raw.add_special_tokens(MARKERS)
    raw.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>")
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    return reference(folder)


def random_chat(rng):
    """Every piece has a word of its own, which says whose it is: `user3`, `said4`, `thought5`."""
    numbers, has_tools, thinks = count(10), rng.random() < 0.4, rng.random() < 0.6

    def text(kind):
        before, after = (
            rng.choice(["", "", " ", "\n", "*"]),
            rng.choice(["", ".", " é\n", '\n"a" ']),
        )
        return f"{before}{kind}{next(numbers)}{after}"

    def reply(content, **fields):
        style = rng.choice(["none", "field", "tags", "spaced tags"]) if thinks else "none"
        if style == "field":
            fields["reasoning_content"] = text("thought")
        elif style != "none":
            gap = "\n" * (style == "spaced tags")
            content = f"<think>{gap}{text('thought')}{gap}</think>{gap * 2}{content}"
        return assistant(content, **fields, **({"train": False} if rng.random() < 0.15 else {}))

    def call():
        function = {"name": "tide", "arguments": {"port": f"port{next(numbers)}"}}
        return {"type": "function", "id": f"abcdef{next(numbers):03}", "function": function}

    chat = [{"role": "system", "content": text("system")}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        chat.append(user(text("user")))
        while has_tools and rng.random() < 0.45:
            calls = [call() for _ in range(rng.choice([1, 1, 2]))]
            chat.append(reply(rng.choice(["", text("said")]), tool_calls=calls))
            chat += [
                {"role": "tool", "content": text("tool"), "tool_call_id": c["id"]} for c in calls
            ]
        chat.append(reply(text("said")))
    chat[-1].pop("train", None)
    return chat, TOOLS if has_tools else None, rng.choice([{}, {}, {"enable_thinking": False}])


def words(value, kinds="user|tool|system|said|thought|port"):
    return set(re.findall(rf"(?:{kinds})\d\d+", str(value)))


def as_r1_takes_it(message):
    """It writes calls only where the content is null, and their arguments are text."""
    calls = [
        c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}}
        for c in message.get("tool_calls", ())
    ]
    return message | {"content": None, "tool_calls": calls} if calls else message


def trained_spans(sample):
    """The ids before each stretch of trained tokens, and the stretch."""
    for part in sample.parts:
        ids, at = part.prompt + part.response, len(part.prompt)
        for on, run in groupby(part.trained or [True] * len(part.response)):
            start, at = at, at + len(list(run))
            if on:
                yield ids[:start], ids[start:at]


def check(ours, theirs, path, chat, tools, extras):
    """Whether the template takes the chat. If it does, so must we, and rightly."""
    given = list(map(as_r1_takes_it, chat)) if "deepseek_r1" in path.name else chat

    def render(end, opened):
        options = {"chat_template": path.read_text("utf-8"), "tokenize": False, **extras}
        return theirs.apply_chat_template(
            given[:end], tools, add_generation_prompt=opened, **options
        )

    def as_decoded(text):
        return ours.decode(ours.encode(text, add_special=False), False)

    replies = [i for i, m in enumerate(chat) if m["role"] == "assistant"]
    trained = [i for i in replies if "train" not in chat[i]]
    try:
        renderings = [(render(i, True), render(i + 1, False)) for i in trained]
    except Exception:
        return False
    notes, first = set(), replies[0]
    arguments = (ours, chat[:first], [chat[first:]], True, tools, extras, notes)
    if any(
        words(chat[i], "port") - words(r, "port") for i, r in zip(trained, renderings, strict=True)
    ):
        with pytest.raises(UsageError, match="writes no tool calls"):
            encode_responses(*arguments)
        return False

    [sample] = encode_responses(*arguments)
    for i, (prompt, finished), (before, span) in zip(
        trained, renderings, trained_spans(sample), strict=True
    ):
        context, whole = ours.decode(before, False), ours.decode(before + span, False)
        reply = whole[len(context) :]
        if prompt.rstrip().endswith("<think>") and not words(chat[i], "thought"):
            body = ours.decode(before + span[:-1], False)
            assert as_decoded(finished).startswith(body) or "tool_calls" in chat[i]
            assert context.startswith(as_decoded(prompt).rstrip().removesuffix("<think>").rstrip())
        else:  # a token may hold blank space from both sides, as with transformers
            assert whole.startswith(as_decoded(prompt))
            assert context == as_decoded(prompt) or as_decoded(prompt)[len(context) :].isspace()
            assert encode_prompt(ours, chat[:i], tools, extras) == ours.encode(prompt, False)
        assert span[-1] in ours.stop_ids
        assert not set(span[:-1]) & set(ours.stop_ids) or given[i]["content"] is None
        assert words(reply) <= words(chat[i])
        assert not re.search("<think>\\s*<think>", whole) and reply.count("</think>") <= 1
        assert not re.search("assistant|Assistant|INST|im_start", reply)
        for kind, name in ("said", "an assistant's text"), ("thought", "reasoning"), ("port", "?"):
            if words(chat[i], kind) - words(reply, kind):
                assert f"kept without {name}, which the chat template leaves out" in notes
                assert "tool_calls" in chat[i] or kind == "thought"
                assert not words(chat[i], kind) & words(finished, kind) or prompt.endswith(
                    "</think>\n\n"
                )
    return True


@pytest.mark.parametrize("path", STOCK, ids=lambda path: path.stem)
def test_each_reply_follows_its_generation_prompt(folder, theirs, path):
    ours, rng = load_tokenizer(folder, str(path)), random.Random(f"{path.stem} {theirs.eos_token}")
    taken = (check(ours, theirs, path, *random_chat(rng)) for _ in range(100))
    assert len(list(zip(range(6), filter(None, taken), strict=False))) == 6


def test_every_family_has_templates():
    assert all(any(path.name.startswith(family) for path in STOCK) for family in FAMILIES)
