"""Rows under templates that rewrite history or leave things out: what is trained, and noted."""

import json

import pytest
import torch
from scripts import flags, run, steps, write_lines
from tiny import CHAT_TEMPLATE, make_tokenizer
from tokenizer_cases import assistant, user

import sft
from infra.errors import UsageError
from infra.rows import examples
from infra.rows.dataset import DataArgs, load_data
from infra.rows.loader import preview
from infra.text.encode import encode_prompt
from infra.text.template_files import parse_variables
from infra.text.tokenizer import load_tokenizer


def chatml(content="{{ m.content }}", opening="", before=""):
    """`|` is the header's start and `$` the end token, as `shown` spells them."""
    return (
        "{% for m in messages %}" + before + "<|im_start|>{{ m.role[0] }}:" + content + "<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>a:" + opening + "{% endif %}"
    )


PLAIN = chatml()
STRIPS = chatml("{{ m.content.split('</think>')[-1] }}")
FORGETS = chatml("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
OPENS = chatml(opening="<think>")
CLOSES = chatml("{{ '</think>' if m.role == 'assistant' }}{{ m.content }}", "<think>")
TWO_ENDS = chatml("{{ m.reasoning_content ~ '<|im_end|>' if m.reasoning_content }}{{ m.content }}")
SWITCH = chatml(opening="{{ '<think></think>' if enable_thinking is false }}")
LAST_SYSTEM = chatml(
    "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
).replace("in messages", "in messages[1:]")
LAST_TOOLS = chatml(before="{{ tools[0].name if m.role == 'user' and loop.revindex < 3 }}")
LEFT_OPEN = PLAIN.replace("<|im_end|>", "{{ '<|im_end|>' if m.role == 'user' or not loop.last }}")
SYSTEM = {"role": "system", "content": "S"}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
TWO = [assistant("<think>x</think>A"), user("R"), assistant("<think>y</think>B")]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_tokenizer("tokenizer")


def tokenizer_for(template, **options):
    with open("t.jinja", "w") as file:
        file.write(template)
    return load_tokenizer("tokenizer", "t.jinja", **options)


def load(tokenizer, rows, kind="demonstrations", **options):
    args = DataArgs((str(write_lines("rows.jsonl", rows)),), cache_dir="cache", **options)
    return load_data(args, tokenizer, kind, seed=0, max_positions=2000)[0]


def shown(example, tokenizer):
    text = preview(example, tokenizer).replace("<|im_start|>", "|").replace("<|im_end|>", "$")
    return [line for line in text.split("\n") if not line.startswith("sample ")]


def chat(*messages, **columns):
    return {"messages": [user("Q"), *messages], **columns}


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (STRIPS, chat(TWO[0]), ["|u:Q$|a:⟦<think>x</think>A$⟧"]),
        (OPENS, chat(TWO[0]), ["|u:Q$|a:<think>⟦x</think>A$⟧"]),
        (OPENS, chat(assistant("x</think>A")), ["|u:Q$|a:<think>⟦x</think>A$⟧"]),
        (OPENS, chat(assistant("A")), ["|u:Q$|a:⟦A$⟧"]),
        (CLOSES, chat(assistant("A")), ["|u:Q$|a:⟦</think>A$⟧"]),
        (TWO_ENDS, chat(assistant("A", reasoning_content="x")), ["|u:Q$|a:⟦x$A$⟧"]),
        (PLAIN, chat(*TWO), ["|u:Q$|a:⟦<think>x</think>A$⟧|u:R$|a:⟦<think>y</think>B$⟧"]),
        (
            FORGETS,
            chat(*TWO),
            ["|u:Q$|a:⟦<think>x</think>A$⟧", "|u:Q$|a:A$|u:R$|a:⟦<think>y</think>B$⟧"],
        ),
        (LAST_SYSTEM, {"messages": [SYSTEM, user("Q"), assistant("A")]}, ["|u:SQ$|a:⟦A$⟧"]),
        (
            LAST_TOOLS,
            chat(assistant("A"), user("R"), assistant("B"), tools=[{"name": "T"}]),
            ["T|u:Q$|a:⟦A$⟧", "|u:Q$|a:A$T|u:R$|a:⟦B$⟧"],
        ),
        (LEFT_OPEN, chat(assistant("A"), user("R"), assistant("B")), ["|u:Q$|a:⟦A$⟧|u:R$|a:⟦B$⟧"]),
        (
            PLAIN,
            chat(assistant("A", weight=0), user("R"), assistant("B")),
            ["|u:Q$|a:A$|u:R$|a:⟦B$⟧"],
        ),
    ],
)
def test_each_reply_is_trained_after_its_own_context(template, row, expected, capsys):
    tokenizer = tokenizer_for(template)
    assert shown(load(tokenizer, [row])[0], tokenizer) == expected
    notes = capsys.readouterr().err
    assert ("1 of 1 rows became several samples" in notes) == (len(expected) > 1)
    assert "without" not in notes


def test_reasoning_that_the_answer_repeats_is_trained_too():
    tokenizer = tokenizer_for(OPENS)
    [row] = load(tokenizer, [chat(assistant("So 7", reasoning_content="7"))])
    assert "".join(shown(row, tokenizer)) == "|u:Q$|a:<think>⟦7</think>So 7$⟧"


def test_a_pair_with_and_without_reasoning_under_an_open_think():
    tokenizer = tokenizer_for(OPENS)
    row = {"prompt": [user("Q")], "chosen": TWO[:1], "rejected": [assistant("B")]}
    lines = shown(load(tokenizer, [row], "pairs")[0], tokenizer)
    assert lines == ["chosen:", "|u:Q$|a:<think>⟦x</think>A$⟧", "rejected:", "|u:Q$|a:⟦B$⟧"]


@pytest.mark.parametrize(
    ("template", "row", "what"),
    [
        (PLAIN, chat(assistant("A", reasoning_content="x")), "reasoning"),
        (PLAIN, chat(assistant("A"), tools=[{"name": "T"}]), "tools"),
        (PLAIN, chat(assistant("A"), chat_template_kwargs={"mood": 1}), "the variable `mood`"),
        (
            STRIPS,
            {"prompt": [user("Q"), *TWO[:2]], "completion": "B"},
            "the reasoning of earlier turns",
        ),
        (
            PLAIN,
            chat(assistant("", tool_calls=[CALL], weight=0), user("R"), assistant("A")),
            "tool calls",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": [SYSTEM, user("Q"), assistant("A")]},
            "a system message",
        ),
    ],
)
def test_what_a_template_leaves_out_is_counted_also_from_the_cache(template, row, what, capsys):
    for _ in range(2):
        assert len(load(tokenizer_for(template), [row, chat(assistant("A"))])) == 2
        [note] = [line for line in capsys.readouterr().err.splitlines() if " rows " in line]
        assert f"1 of 2 rows kept without {what}, which the chat template leaves out" in note


@pytest.mark.parametrize("key", ["tools", "functions", "images", "reasoning_details"])
def test_content_under_another_key_of_a_message_is_counted_unless_read(key, capsys):
    rows = [{"messages": [SYSTEM | {key: "[1]"}, user("Q"), assistant("A")]}]
    load(tokenizer_for("{{ tools or '' }}" + PLAIN), rows)
    assert f"1 of 1 rows kept without a message's `{key}`" in capsys.readouterr().err
    load(tokenizer_for(chatml(before="{{ m.get('" + key + "', '') }}")), rows)
    assert "without" not in capsys.readouterr().err


def test_a_turn_that_plain_text_closes_may_differ_from_the_first_release():
    """That trained all up to the template's last end token, which here follows a line break."""
    phi = PLAIN.replace("<|im_end|>", "<|end|>{{ '\\n' }}")
    phi += "{{ '' if add_generation_prompt else '<|im_end|>' }}"
    assert load(tokenizer_for(phi), [chat(assistant("A"))]).retokenised
    assert not load(tokenizer_for(PLAIN), [chat(assistant("A"))]).retokenised


def test_a_reply_that_the_template_empties_is_never_trained(capsys):
    tokenizer, calls = tokenizer_for(PLAIN), [assistant(None, tool_calls=[CALL])]
    pair = {"prompt": [user("Q")], "chosen": calls, "rejected": [assistant("B")]}
    for row, kind in (chat(*calls), "demonstrations"), (pair, "pairs"):
        with pytest.raises(UsageError, match="line 1: .* writes no tool calls.*Qwen2.5"):
            load(tokenizer, [row], kind)
    rows = [chat(assistant("", reasoning_content="x")), chat(assistant("A")), chat(user("R"))]
    assert len(load(tokenizer, rows)) == 1
    notes = capsys.readouterr().err
    assert "1 of 3 rows dropped as the chat template leaves nothing of a reply" in notes
    assert "1 of 3 rows left out for having no reply" in notes


def test_calls_get_the_ids_that_a_template_demands():
    demand = "{{ raise_exception('9') if id | length != 9 }}[{{ id }}]"
    calls = "{% for id in m.tool_calls | map(attribute='id') %}" + demand + "{% endfor %}"
    results = "{% if m.role == 'tool' %}{% set id = m.tool_call_id %}" + demand + "{% endif %}"
    tokenizer = tokenizer_for(chatml(calls + results))
    answers = [{"role": "tool", "content": "1"}] * 2
    text = tokenizer.render([assistant("", tool_calls=[CALL, CALL]), *answers], False)
    a, b, *answered = (piece[:9] for piece in text.split("[")[1:])
    assert a != b and answered == [a, b]


def test_a_prompt_that_ends_in_a_prefill_is_continued():
    row = {"prompt": [user("Q"), assistant("<think>So")], "answer": "7"}
    for template in PLAIN, OPENS, STRIPS, LEFT_OPEN:
        tokenizer = tokenizer_for(template)
        assert shown(load(tokenizer, [row], "prompts")[0], tokenizer) == ["|u:Q$|a:<think>So"]


def test_the_system_prompt_reaches_a_string_prompt_or_is_counted(capsys):
    tokenizer = tokenizer_for(PLAIN, system_prompt="S")
    rows = load(tokenizer, [{"prompt": "Q", "completion": "A"}, {"text": "Words"}])
    assert [shown(row, tokenizer) for row in rows] == [["|s:S$|u:Q$|a:⟦A$⟧"], ["W⟦ords$⟧"]]
    notes = capsys.readouterr().err
    assert "1 of 2 rows have a string prompt" in notes
    assert "1 of 2 rows are plain text" in notes and "a place for --system-prompt" in notes
    assert encode_prompt(load_tokenizer("tokenizer", "none", "S"), "Q") == [*b"SQ"]


def test_a_system_message_that_the_template_refuses_opens_the_users_turn(capsys):
    tokenizer = tokenizer_for(chatml(before="{{ raise_exception('No') if m.role == 'system' }}"))
    rows = load(
        tokenizer, [{"messages": [SYSTEM, user("Q"), assistant("A")]}, chat(assistant("B"))]
    )
    assert [shown(row, tokenizer) for row in rows] == [["|u:S", "", "Q$|a:⟦A$⟧"], ["|u:Q$|a:⟦B$⟧"]]
    assert "1 of 2 rows have their system text in a user's turn" in capsys.readouterr().err
    with pytest.raises(UsageError, match="line 1: .*TemplateError: No"):
        load(tokenizer, [chat(SYSTEM, assistant("A"))])


def test_control_tokens_in_text_are_counted(capsys):
    rows = [chat(assistant("a<|im_start|>")), chat(assistant("<b>")), {"text": "a<|endoftext|>b"}]
    load(tokenizer_for(PLAIN), rows)
    assert "2 of 3 rows hold the text of the tokenizer's control tokens" in capsys.readouterr().err


def test_new_notes_leave_the_fingerprint_that_checkpoints_hold(monkeypatch):
    tokenizer, rows = tokenizer_for(PLAIN), [chat(assistant("a<|im_start|>"))]
    noted = load(tokenizer, rows).fingerprint
    monkeypatch.setattr(tokenizer, "control_pattern", tokenizer.end_pattern)
    assert load(tokenizer, rows, max_len=1999).fingerprint == noted


def test_variables_apply_to_all_rows_under_a_rows_own(capsys):
    assert parse_variables(["a=false", "b=False", "c=high", "d=[1]", "e="]) == dict(
        a=False, b=False, c="high", d=[1], e=""
    )
    for entries in ["a"], ["a=1", "a=2"], ["messages=1"], ["a-b=1"]:
        with pytest.raises(UsageError, match="variable"):
            parse_variables(entries)
    rows = [{"prompt": [user("Q")]}, chat(chat_template_kwargs={"enable_thinking": True})]
    for variables, first in (
        ({}, "|u:Q$|a:"),
        ({"enable_thinking": False}, "|u:Q$|a:<think></think>"),
    ):
        tokenizer = tokenizer_for(SWITCH, variables=variables)
        found = [shown(row, tokenizer) for row in load(tokenizer, rows, "prompts")]
        assert found == [[first], ["|u:Q$|a:"]]
    assert "no effect" not in capsys.readouterr().err
    tokenizer_for(SWITCH, variables={"enable_thinkng": False})
    assert "enable_thinkng has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("too_long", ["drop", "truncate", "error"])
def test_a_huge_row_never_reaches_the_tokenizer_whole(too_long, monkeypatch, capsys):
    tokenizer = tokenizer_for(PLAIN)
    encode = tokenizer.encode_spans

    def small_only(text, add_special=True):
        assert len(text) < 1 << 20
        return encode(text, add_special)

    monkeypatch.setattr(tokenizer, "encode_spans", small_only)
    rows = [chat(assistant("word " * (1 << 20))), chat(assistant("A"))]
    if too_long == "error":
        with pytest.raises(UsageError, match="line 1: .* characters are over --max-len 2000"):
            load(tokenizer, rows, too_long=too_long)
    else:
        assert len(load(tokenizer, rows, too_long=too_long)) == 1
        assert "1 of 2 rows dropped as too large to tokenise" in capsys.readouterr().err


def test_every_sample_of_a_row_obeys_the_length_limit(monkeypatch):
    tokenizer, rows = tokenizer_for(FORGETS), [chat(*TWO), chat(assistant("A"))]
    assert len(load(tokenizer, rows, max_len=36)) == 2
    assert len(load(tokenizer, rows, max_len=35)) == 1
    cut = load(tokenizer, rows, max_len=30, too_long="truncate")[0]
    assert shown(cut, tokenizer) == [
        "|u:Q$|a:⟦<think>x</think>A$⟧",
        "|u:Q$|a:A$|u:R$|a:⟦<think>y</th⟧",
    ]

    made, encode = [], examples.encode_responses
    monkeypatch.setattr(
        examples, "encode_responses", lambda *a, **k: made.append(encode(*a, **k)) or made[-1]
    )
    assert len(load(tokenizer, [chat(*TWO, *TWO[1:] * 20), *rows], max_len=100)) == 2
    assert max(len(sample.parts) for [sample] in made) == 2  # not the 22 of the row that is dropped


def test_train_on_prompt_trains_a_shared_opening_once():
    tokenizer = tokenizer_for(FORGETS)
    row = load(tokenizer, [chat(*TWO)])[0]
    samples = sft.targets(row, flags("sft", "--train-on-prompt"))
    assert [tokenizer.decode(s.response) for s in samples] == [
        "u:Qa:<think>x</think>A",
        "Au:Ra:<think>y</think>B",
    ]


def test_the_scripts_learn_from_every_sample_as_transformers_scores_it(tiny_lm, tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_lm), tokenizer_for(FORGETS)

    def logp(context, reply):
        before, ids = (tokenizer.encode(text) for text in (context, reply + "<|im_end|>"))
        logits = model(torch.tensor([before + ids])).logits[0, len(before) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids].detach()

    opening = "<|im_start|>u:Q<|im_end|><|im_start|>a:"
    second = opening + "A<|im_end|><|im_start|>u:R<|im_end|><|im_start|>a:"
    chosen = torch.cat([logp(opening, TWO[0]["content"]), logp(second, TWO[2]["content"])])
    row = {"prompt": [user("Q")], "chosen": TWO, "rejected": [assistant("C")]}
    write_lines("pair.jsonl", [row])
    verdicts = [{"prompt": row["prompt"], "completion": TWO, "label": x} for x in (True, False)]
    write_lines("verdicts.jsonl", verdicts)

    def first_step(script, more):
        common = f"--chat-template t.jinja --steps 1 --micro-batch-tokens 40 --out-dir {script}"
        run(script, "--model", tiny_lm, common, more)
        return steps(tmp_path / script)[0], capsys.readouterr().err

    line, printed = first_step("sft", "--data pair.jsonl --batch-size 1")
    assert line["loss"] == pytest.approx(-chosen.mean().item(), abs=1e-4)
    assert "sample 2 of 2:" in printed and "chosen:" not in printed
    line, printed = first_step("dpo", "--data pair.jsonl --batch-size 1")
    gap = chosen.sum() - logp(opening, "C").sum()
    assert line["logp_gap"] == pytest.approx(gap.item(), abs=1e-3)
    assert "sample 2 of 2:" in printed and "chosen:" in printed
    _, printed = first_step("kto", "--data verdicts.jsonl --batch-size 2")
    assert "sample 2 of 2:" in printed
    _, printed = first_step("rm", "--data pair.jsonl --batch-size 1")
    assert f"chosen:\n{second}<think>y</think>B⟦<|im_end|>⟧\nrejected:" in printed


def test_the_flag_for_variables_reaches_the_template(tiny_lm, capsys):
    tokenizer_for("{{ mood | tojson }}" + CHAT_TEMPLATE)
    write_lines("rows.jsonl", [chat(assistant("A"))])
    words = "--data rows.jsonl --steps 1 --out-dir run --chat-template t.jinja"
    run("sft", "--model", tiny_lm, words, "--chat-template-kwargs mood=[false]")
    assert json.dumps([False]) + "<|im_start|>user" in capsys.readouterr().err
