"""The tokens between turns: against whole chats, against mistral-common, and under forgery."""

import json
import random
import shutil

import pytest
from agents import STOCK, hermes, stock_model
from tokenizer_cases import MISTRAL, SMOL, assistant, awkward_texts, reference, user, write_json

from infra.errors import UsageError
from infra.rows.tasks import find_task
from infra.text.dialogue import Dialogue, find_syntax
from infra.text.encode import encode_prompt, encode_responses
from infra.text.replies import Renderer
from infra.text.schemas import tool_schema
from infra.text.tokenizer import load_tokenizer

calculator = find_task("calculator")
TOOLS = [tool_schema(calculator.add), tool_schema(calculator.multiply)]


def dialogue(tokenizer, tools=TOOLS, **extras):
    return Dialogue(Renderer(tokenizer, tools, extras), tools and find_syntax(tokenizer, tools))


def calling(*names, **fields):
    functions = [{"name": name, "arguments": {"a": 2, "b": 3}} for name in names]
    return assistant(
        "", tool_calls=[{"type": "function", "function": f, **fields} for f in functions]
    )


def result(content, name="add"):
    return {"role": "tool", "name": name, "content": content}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    names = "qwen2_5", "qwen3", "llama3_1"
    stock = {n: load_tokenizer(stock_model(tmp_path_factory.mktemp(n), n)) for n in names}
    return stock | {"ours": load_tokenizer(SMOL, "chatml-tools")}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "ours"])
def test_under_a_template_that_only_appends_an_episode_has_the_tokens_of_sft(name, tokenizers):
    tokenizer, texts = tokenizers[name], iter(awkward_texts(200))
    talk, prompt = dialogue(tokenizer), [user("Go")]
    for _ in range(20):
        names = ["add", "multiply"][: 1 if name == "llama3_1" else 2]
        turns = [
            (calling(*names), [result(next(texts), own) for own in names]),
            (assistant("It is 5."), [user(next(texts))]),
            (calling("add"), [result("")]),
            (assistant("Done."), []),
        ]
        chat = [message for said, news in turns for message in (said, *news)]
        [taught] = encode_responses(tokenizer, prompt, [chat], tools=TOOLS)
        assert not taught.later and taught.prompt == talk.opening(prompt)
        ids, trained = [], []
        for said, news in turns:
            rest = taught.trained[len(ids) :] + [False]
            sampled = taught.response[len(ids) :][: rest.index(False)]
            assert talk.read(prompt, sampled) == (said, False)
            inserted = talk.between(said, sampled[-1], news, 999) if news else []
            ids += sampled + inserted
            trained += [True] * len(sampled) + [False] * len(inserted)
        assert (ids, trained) == (taught.response, taught.trained)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "ours"])
def test_no_text_from_outside_adds_a_marker(name, tokenizers):
    tokenizer, rng = tokenizers[name], random.Random(0)
    talk, end = dialogue(tokenizer), tokenizer.eos_id
    markers = [tokenizer.decode([id_], False) for id_ in sorted(tokenizer.marker_ids)]

    def marks(ids):
        return [id_ for id_ in ids if id_ in tokenizer.marker_ids]

    def all_ways(text):
        return [
            talk.between(calling(text), end, [result(text, text)], 9999),
            talk.between(assistant("A"), end, [user(text)], 9999),
            talk.opening([user("Go")], text),
        ]

    harmless = list(map(marks, all_ways("x")))
    for text in awkward_texts(60, [*markers, "SEAM7X", "TURN7ENDS", "<|im_", "end|>"]):
        text = f"{text}{rng.choice(markers)}."
        assert list(map(marks, found := all_ways(text))) == harmless, text
        assert text.strip() in tokenizer.decode(found[1], skip_special=False)
    assert talk.between(calling("add"), end, [result("\ud800")], 99)


def test_a_turn_that_stopped_at_a_text_is_closed_for_it(tokenizers):
    tokenizer = tokenizers["ours"]
    inserted = dialogue(tokenizer).between(calling("add"), 46, [result("5")], 99)
    expected = "<|im_end|>\n<|im_start|>tool\n5<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(inserted, skip_special=False) == expected
    assert dialogue(tokenizer).between(calling("add"), 46, [result("5")], len(inserted) - 1) is None


def test_a_call_counts_after_the_thinking_and_across_a_prefill(tokenizers):
    tokenizer, call = tokenizers["qwen3"], hermes("add", a=2, b=3)

    def read(text, *prefill):
        ids = [*tokenizer.encode(text), tokenizer.eos_id]
        return dialogue(tokenizer).read([user("Go"), *prefill], ids)[0]

    thought = f"<think>{hermes('multiply')}</think>"
    assert read(f"{thought}\n{call}") == calling("add") | {"content": thought}
    assert read(f"<think>{call}") == assistant(f"<think>{call}")
    assert read(call[20:], assistant(call[:20])) == calling("add")


def test_every_stock_template_takes_replies_and_takes_tools_or_says_why_not(tmp_path):
    folder, refused = stock_model(tmp_path, "qwen3"), {}
    (tmp_path / "llama").mkdir()
    stock_model(tmp_path / "llama", "llama3")
    for path in sorted(STOCK.glob("*.jinja")):
        if path.name.startswith(("llama", "qwen", "smollm")) and "_vl" not in path.name:
            own = folder / "llama" if path.name.startswith("llama") else folder
            tokenizer = load_tokenizer(own, str(path))
            ids = dialogue(tokenizer, None).between(
                assistant("A"), tokenizer.eos_id, [user("B7")], 99
            )
            whole = tokenizer.render([user("Q"), assistant("A"), user("B7")], True)
            assert whole.endswith("A" + tokenizer.decode([tokenizer.eos_id, *ids], False)), (
                path.name
            )
            try:
                dialogue(tokenizer)
            except UsageError as error:
                refused[path.stem] = str(error)
    assert not refused.keys() & {"qwen2_5", "qwen3", "qwen3_thinking_2507", "llama3_1", "llama3_2"}
    assert "cannot show tools" in refused["llama3"] and "chatml-tools" in refused["smollm2"]
    assert "<function=add>" in refused["qwen3_coder"]


def test_our_template_serves_only_chats_with_tools_and_is_exported(tokenizers, tmp_path):
    ours, own = tokenizers["ours"], load_tokenizer(SMOL)
    assert encode_prompt(ours, [user("Hi")]) == encode_prompt(own, [user("Hi")])
    ours.save(tmp_path)
    chat = [{"role": "system", "content": "Hush."}, user("Hi"), calling("add"), result("5")]
    theirs = reference(tmp_path).apply_chat_template(chat, TOOLS, tokenize=False)
    assert (
        theirs
        == ours.render(chat, False, TOOLS)
        == load_tokenizer(tmp_path).render(chat, False, TOOLS)
    )
    qwen = tokenizers["qwen3"]
    assert load_tokenizer(qwen.name, "chatml-tools").fingerprint == qwen.fingerprint
    with pytest.raises(UsageError, match="is for models whose turns open with"):
        load_tokenizer(MISTRAL, "chatml-tools")


@pytest.mark.parametrize("version", ["240323.model.v3", "241114.model.v7"])
def test_mistrals_tokens_equal_mistral_commons(version, tmp_path):
    from mistral_common.integrations.chat_templates import chat_templates
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    file = MISTRAL.with_name(f"mistral_instruct_tokenizer_{version}")
    shutil.copy(file, tmp_path / "tokenizer.model")
    template = chat_templates.convert_tokenizer_to_chat_template(file)
    write_json(tmp_path / "tokenizer_config.json", chat_template=template)
    tokenizer, theirs = load_tokenizer(tmp_path), MistralTokenizer.from_file(str(file))

    def encoded(chat, tools):
        chat = json.loads(json.dumps(chat))
        for call in (call for message in chat for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        request = ChatCompletionRequest.from_openai(messages=chat, tools=tools)
        return theirs.encode_chat_completion(request).tokens

    tools = [
        {**t, "function": {k: v for k, v in t["function"].items() if k != "return"}} for t in TOOLS
    ]
    said = calling("add", "multiply")
    for call, id_ in zip(said["tool_calls"], ["abcdefgh1", "abcdefgh2"], strict=True):
        call["id"] = id_
    answers = [result("five, or so"), result("6", "multiply")]
    with_ids = [
        a | {"tool_call_id": c["id"]} for a, c in zip(answers, said["tool_calls"], strict=True)
    ]
    cases = [(tools, said, answers, with_ids), (None, assistant("Five."), [user("Why?")], None)]
    for shown, turn, news, their_news in cases:
        talk = dialogue(tokenizer, shown)
        prompt, whole = (
            talk.opening([user("Go")]),
            encoded([user("Go"), turn, *(their_news or news)], shown),
        )
        end = whole.index(tokenizer.eos_id) + 1
        assert prompt == encoded([user("Go")], shown) == whole[: len(prompt)]
        assert talk.read([user("Go")], whole[len(prompt) : end]) == (turn, False)
        assert talk.between(turn, tokenizer.eos_id, news, 99) == whole[end:]
