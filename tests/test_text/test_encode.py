import random
from itertools import accumulate

import pytest
from tiny import IM_END, edit_json, make_tokenizer
from tokenizer_cases import (
    MISTRAL,
    SMOL,
    TEMPLATES,
    assistant,
    awkward_texts,
    marked,
    mistral,
    reference,
    smol,
    unmarked,
    user,
    write_bpe,
    write_words,
)

from data import Sample
from infra.errors import UsageError
from infra.text.encode import encode_prompt, encode_responses, encode_steps, step_ends
from infra.text.tokenizer import load_tokenizer

# Drops reasoning from every reply but the last, as Qwen3's does.
FORGETFUL = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def bytewise(folder, template=None, **options):
    make_tokenizer(folder)
    if template:
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    return load_tokenizer(folder, **options)


def trained_text(tokenizer, sample):
    flags = sample.trained or [True] * len(sample.response)
    return tokenizer.decode([i for i, f in zip(sample.response, flags, strict=True) if f], False)


def random_chats(count, tools=False):
    rng, texts = random.Random(0), iter(awkward_texts(10 * count))
    for _ in range(count):
        chat = [{"role": "system", "content": next(texts)}] * rng.randint(0, 1)
        for _ in range(rng.randint(1, 3)):
            chat.append(user(next(texts)))
            if tools and rng.random() < 0.3:
                chat.append(assistant("", tool_calls=[{"name": "add", "arguments": {"x": 1}}]))
                chat.append({"role": "tool", "content": "2"})
            chat.append(assistant(next(texts)))
        yield chat


@pytest.mark.parametrize("style", ["smol", "qwen", "llama3", "mistral"])
def test_ids_and_trained_tokens_equal_transformers(tmp_path, style):
    (path := tmp_path / "t.jinja").write_text(unmarked(TEMPLATES.get(style, "")))
    special = ["<s>", "</s>", "<|start|>", "<|end|>", "<|eot_id|>"]
    name = SMOL if style in ("smol", "qwen") else write_bpe(tmp_path, style, special)
    ours, theirs = load_tokenizer(name, "auto" if style == "smol" else str(path)), reference(name)
    if style == "smol":
        turn = (
            "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
        )
        assert turn in theirs.chat_template
        template = theirs.chat_template.replace(
            turn,
            "{% if message.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}"
            "[[{{ message.content }}<|im_end|>]]{{ '\n' }}{% else %}" + turn + "{% endif %}",
        )
    else:
        template = TEMPLATES[style]
    tools = [{"name": "add"}] if style == "qwen" else None
    options = {"chat_template": marked(template), "tools": tools}

    for chat in random_chats(60, tools):
        first = [message["role"] for message in chat].index("assistant")
        [sample] = encode_responses(ours, chat[:first], [chat[first:]], tools=tools)
        expected = theirs.apply_chat_template(chat, return_assistant_tokens_mask=True, **options)
        ids, mask = expected["input_ids"], expected["assistant_masks"]
        if name == SMOL:  # the newline after the last end token
            assert (ids.pop(), mask.pop()) == (198, 0)
        assert sample.prompt + sample.response == ids
        trained = sample.trained or [True] * len(sample.response)
        assert [False] * len(sample.prompt) + trained == mask
        assert (sample.trained is None) == (len(chat) == first + 1)

        for end, continued in ((first, False), (len(chat), True)):
            flags = {"add_generation_prompt": not continued, "continue_final_message": continued}
            expected = theirs.apply_chat_template(chat[:end], **flags, **options)["input_ids"]
            assert encode_prompt(ours, chat[:end], tools) == expected


def test_sentencepiece_trains_exactly_the_replies(tmp_path):
    (path := tmp_path / "t.jinja").write_text(unmarked(TEMPLATES["mistral"]))
    tokenizer = load_tokenizer(MISTRAL, str(path))
    for chat in random_chats(60):
        [sample] = encode_responses(tokenizer, "", [chat])
        replies = "".join(f" {m['content']}</s>" for m in chat if m["role"] == "assistant")
        assert " " + trained_text(tokenizer, sample) == replies
        assert (sample.prompt + sample.response).count(1) == 1


@pytest.mark.parametrize("load", [smol, mistral])
def test_responses_share_a_prompt_and_every_reply_is_wholly_trained(load):
    tokenizer, texts = load(), iter(awkward_texts(900))
    cases = [("A: ", "yes", "no"), ("no", "", " way"), ("x", "🦩", "𓀀")]
    for prompt, *replies in [*cases, *zip(texts, texts, texts, strict=True)]:
        prompt = "Q " + prompt
        samples = encode_responses(tokenizer, prompt, replies)
        assert samples[0].prompt == samples[1].prompt != []
        assert prompt.startswith(tokenizer.decode(samples[0].prompt))
        for sample, reply in zip(samples, replies, strict=True):
            assert sample.prompt + sample.response == [*tokenizer.encode(prompt + reply), 2]
            assert trained_text(tokenizer, sample).endswith(reply.lstrip(" ") + end(tokenizer))


def end(tokenizer):
    return tokenizer.decode([tokenizer.eos_id], False)


def test_the_boundary_moves_back_no_further_than_it_must():
    yes, digit = encode_responses(smol(), "Answer: ", ["yes", "1"])
    assert yes.prompt == digit.prompt == smol().encode("Answer:")
    assert trained_text(smol(), yes) == " yes<|im_end|>"
    assert trained_text(smol(), digit) == " 1<|im_end|>"  # both sides score the same text
    assert encode_responses(smol(), "Answer: ", ["1"])[0].prompt == smol().encode("Answer: ")


def test_an_empty_prompt_is_bos_else_the_shared_first_token_else_the_end_token(tmp_path):
    assert encode_responses(mistral(), "", ["a"]) == [Sample([1], [264, 2])]
    tokenizer = bytewise(tmp_path, chat_template="always")
    assert encode_responses(tokenizer, "", ["ab", "a"]) == [
        Sample([97], [98, IM_END]),
        Sample([97], [IM_END]),
    ]
    assert encode_responses(tokenizer, "", ["a", "b"]) == [
        Sample([IM_END], [97, IM_END]),
        Sample([IM_END], [98, IM_END]),
    ]


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]])
def test_a_string_response_has_exactly_one_end_token(tmp_path, prompt):
    tokenizer = bytewise(tmp_path)
    replies = ["a", "a<|im_end|>", "a<|im_end|><|im_end|>\n"]
    assert [s.response for s in encode_responses(tokenizer, prompt, replies)] == [[97, IM_END]] * 3
    assert encode_responses(tokenizer, prompt, [""])[0].response == [IM_END]
    assert encode_responses(tokenizer, prompt, ["a"], add_eos=False)[0].response == [97]
    with pytest.raises(UsageError, match="response has no tokens"):
        encode_responses(tokenizer, prompt, [""], add_eos=False)


def test_always_makes_a_string_a_users_message(tmp_path):
    auto, always = bytewise(tmp_path), bytewise(tmp_path, chat_template="always")
    assert encode_prompt(auto, "Q") == [81]
    assert encode_prompt(always, "Q") == encode_prompt(auto, [user("Q")])
    assert encode_responses(always, "Q", ["a"]) == encode_responses(auto, [user("Q")], ["a"])


def test_none_keeps_bos_and_trains_the_assistants_turns():
    tokenizer = load_tokenizer(MISTRAL, "none")
    reply = [assistant(" 2"), user("2+2="), assistant("4")]
    [sample] = encode_responses(tokenizer, [user("1+1 is")], [reply])
    assert sample.prompt == encode_prompt(tokenizer, [user("1+1 is")]) == mistral().encode("1+1 is")
    assert trained_text(tokenizer, sample) == "2</s>4</s>"


def test_a_string_response_continues_an_assistants_opening(tmp_path):
    tokenizer, prompt = bytewise(tmp_path), [user("Q"), assistant("So ")]
    expected = Sample(encode_prompt(tokenizer, prompt), [97, IM_END])
    assert encode_responses(tokenizer, prompt, ["a"]) == [expected]


def test_pairs_that_part_at_a_users_turn_train_only_the_assistant(tmp_path):
    tokenizer = bytewise(tmp_path)
    sides = [[user("x"), assistant("1"), user("unanswered")], [user("y"), assistant("2")]]
    samples = encode_responses(tokenizer, [user("Q"), assistant("A")], sides)
    assert tokenizer.decode(samples[0].prompt).endswith("A\nuser\n")
    assert [trained_text(tokenizer, sample) for sample in samples] == ["1<|im_end|>", "2<|im_end|>"]
    assert samples[0].response[-3:] == [10, 49, IM_END]


def test_a_reply_may_quote_the_end_token(tmp_path):
    tokenizer = bytewise(tmp_path)
    reply = [assistant("a<|im_end|>b"), user("Q"), assistant("c<|im_end|>d")]
    [sample] = encode_responses(tokenizer, [user("Q")], [reply])
    assert trained_text(tokenizer, sample) == "a<|im_end|>b<|im_end|>c<|im_end|>d<|im_end|>"


def test_a_template_with_no_end_token_gets_one_after_every_turn(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer = bytewise(tmp_path, template)
    [sample] = encode_responses(tokenizer, "Q", [[assistant("a"), user("Q"), assistant("b")]])
    assert [trained_text(tokenizer, part) for part in sample.parts] == [
        " a<|im_end|>",
        " b<|im_end|>",
    ]
    assert tokenizer.decode(sample.later[0].prompt) == "user: Q\nassistant: a\nuser: Q\nassistant:"
    assert tokenizer.decode(encode_prompt(tokenizer, [user("Q"), assistant("So ")])).endswith("So ")


@pytest.mark.parametrize("first", ["<think>long</think>a", "<|im_end|></think>a"])
def test_a_turn_that_history_rewrites_is_trained_whole_in_a_part_of_its_own(tmp_path, first):
    tokenizer, second = bytewise(tmp_path, FORGETFUL), "<think>y</think>b"
    reply = [assistant(first), user("Q"), assistant(second)]
    [sample] = encode_responses(tokenizer, [user("Q")], [reply])
    texts = [trained_text(tokenizer, part) for part in sample.parts]
    assert texts == [first + "<|im_end|>", second + "<|im_end|>"]
    assert sample.later[0].prompt == encode_prompt(tokenizer, [user("Q"), *reply[:2]])
    assert encode_responses(tokenizer, [user("Q")], [reply], every_turn=False) == [*sample.later]


def test_a_template_that_rewrites_the_prompt_is_followed_unless_the_reply_decides_how(tmp_path):
    tokenizer = bytewise(tmp_path, "{{ messages | length }}" + FORGETFUL)
    expected = Sample(encode_prompt(tokenizer, [user("Q")]), [97, IM_END])
    assert encode_responses(tokenizer, [user("Q")], ["a"]) == [expected]
    tokenizer = bytewise(tmp_path, "{{ messages[-1].content }}" + FORGETFUL)
    with pytest.raises(UsageError, match="rewrites what comes before message 2.*--chat-template"):
        encode_responses(tokenizer, [user("Q")], ["a"])


@pytest.mark.parametrize("name", [SMOL, MISTRAL])
def test_a_reply_takes_no_part_of_a_header_that_is_not_a_special_token(tmp_path, name):
    (path := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    tokenizer = load_tokenizer(name, str(path))
    prompt = encode_prompt(tokenizer, [user("Q")])
    assert (
        tokenizer.encode("<user>Q" + end(tokenizer) + "<assistant><b>", False)[len(prompt) - 1]
        != prompt[-1]
    )
    [sample] = encode_responses(tokenizer, [user("Q")], ["<b>é"])
    assert sample.prompt == prompt and trained_text(tokenizer, sample) == "<b>é" + end(tokenizer)


def test_extras_reach_the_template(tmp_path):
    tokenizer = bytewise(tmp_path, "{{ mood }}" + FORGETFUL)
    assert encode_prompt(tokenizer, [user("Q")], extras={"mood": "a"})[0] == 97
    assert encode_responses(tokenizer, [user("Q")], ["b"], extras={"mood": "a"})[0].prompt[0] == 97
    with pytest.raises(UsageError, match="'messages' cannot be set"):
        encode_prompt(tokenizer, [user("Q")], extras={"messages": []})


def test_rows_with_nothing_to_read_or_train_are_refused():
    for prompt in ("", []):
        with pytest.raises(UsageError, match="the prompt"):
            encode_prompt(smol(), prompt)
    with pytest.raises(UsageError, match="no assistant message"):
        encode_responses(smol(), [user("Q")], [[user("Q")]])
    with pytest.raises(UsageError, match="no steps"):
        encode_steps(smol(), "Q", [])
    with pytest.raises(UsageError, match="step 2 has no token"):
        encode_steps(smol(), "Q", ["a", ""], add_eos=False)


def test_a_step_owns_its_separator_and_the_last_owns_the_end_token(tmp_path):
    sample, ends = encode_steps(bytewise(tmp_path), "Q", ["ab", "c\n\n", "d\n\ne", "f"])
    assert sample == Sample([81], [*b"ab\n\nc\n\nd\n\ne\n\nf", IM_END])
    assert ends == [4, 7, 13, 15]


def test_steps_survive_a_template_that_trims(tmp_path):
    tokenizer = bytewise(tmp_path, FORGETFUL.replace("m.content if", "m.content | trim if"))
    sample, ends = encode_steps(tokenizer, [user("Q")], ["  a", "b "])
    assert (sample.response, ends) == ([*b"a\n\nb", IM_END], [3, 5])


@pytest.mark.parametrize("load", [smol, mistral])
@pytest.mark.parametrize("separator", ["\n\n", " ки", "𓁿"])
def test_sampled_steps_end_where_training_steps_do(load, separator):
    tokenizer, rng = load(), random.Random(0)
    texts = (text for text in awkward_texts(600) if text.strip() and separator not in text)
    for _ in range(60):
        steps = ["x" + next(texts) for _ in range(rng.randint(1, 4))]
        steps[-1] += separator * rng.randint(0, 1)
        sample, ends = encode_steps(tokenizer, "Q:\n", steps, separator, rng.random() < 0.5)
        assert step_ends(tokenizer, sample.response, separator) == ends
        for count, stop in enumerate(ends[:-1], start=1):
            assert tokenizer.decode(sample.response[:stop]).count(separator) == count
            assert tokenizer.decode(sample.response[: stop - 1]).count(separator) == count - 1


@pytest.mark.parametrize("steps", [["1 10", "-1", "SAT"], ["1 10 0", " -1 0", " SAT"]])
def test_word_level_steps_end_at_the_word_zero(tmp_path, steps):
    tokenizer = load_tokenizer(write_words(tmp_path, ["0", "1", "10", "-1"], ["SAT", "<eos>"]))
    sample, ends = encode_steps(tokenizer, "1 0 ", steps, " 0")
    assert (sample, ends) == (Sample([1, 0], [1, 2, 0, 3, 0, 4, 5]), [3, 5, 7])
    assert step_ends(tokenizer, sample.response, " 0") == ends
    assert step_ends(tokenizer, [1, 99, 0, 1, 0, 5], " 0") == [3, 6]  # 99 has no token


def test_step_ends_decodes_each_token_a_bounded_number_of_times(tmp_path, monkeypatch):
    tokenizer, sizes = bytewise(tmp_path), []
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **flags: sizes.append(len(ids)) or decode(ids, **flags)
    )
    steps = [b"\xff" * 1000 + b"\n\n", b"a" * 1000 + b"\n\n", b"b"]  # 0xff is never valid UTF-8
    assert step_ends(tokenizer, list(b"".join(steps))) == list(accumulate(map(len, steps)))
    assert sum(sizes) < 30 * 2000
    assert step_ends(tokenizer, []) == []
