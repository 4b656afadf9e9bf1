from datetime import datetime

import pytest
from tiny import edit_json, make_tokenizer
from tokenizer_cases import assistant, reference, user

from infra.errors import UsageError
from infra.text.tokenizer import load_tokenizer


def with_template(folder, template, /, **options):
    edit_json(make_tokenizer(folder) / "tokenizer_config.json", chat_template=template)
    return load_tokenizer(folder, **options)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% if m %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}\n",
        "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        "{{ tools | tojson(separators=(',', ':')) }}",
        "{{ bos_token }}{{ eos_token }}{{ enable_thinking }}{{ add_generation_prompt }}",
        "{{ 'tool_calls' in messages[1] }}{{ documents }}{{ dict(a=1) }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}"
        "{% endfor %}{{ ns.n }}",
    ],
)
def test_rendering_equals_transformers(tmp_path, template):
    chat = [user("a < b"), assistant("é", tool_calls=None)]
    options = {"add_generation_prompt": True, "tools": [{"z": "<é>", "a": 1}], "enable_thinking": 0}
    ours = with_template(tmp_path, template).render(chat, **options)
    assert ours == reference(tmp_path).apply_chat_template(chat, tokenize=False, **options)


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(content='changed') }}",
        "{{ dict.update(tools[0], a=2) }}",
        "{{ namespace(__html__=1) }}",
        "{% include 'tokenizer.json' %}",
    ],
)
def test_a_template_reaches_no_internals_and_changes_no_input(tmp_path, template):
    chat, tools = [user("hi")], [{"a": 1}]
    with pytest.raises(UsageError, match="chat template"):
        with_template(tmp_path, template).render(chat, True, tools)
    assert (chat, tools) == ([user("hi")], [{"a": 1}])


def test_template_errors_carry_their_cause(tmp_path):
    with pytest.raises(UsageError, match="Roles must alternate"):
        with_template(tmp_path, "{{ raise_exception('Roles must alternate') }}").render([], True)
    tokenizer = with_template(tmp_path, "\n{% if %}")
    assert tokenizer.encode("a") == [97]
    with pytest.raises(UsageError, match="not valid Jinja .line 2"):
        tokenizer.render([user("hi")], True)
    for malformed in (7, [{"name": "default"}]):
        with pytest.raises(UsageError, match="chat template"):
            with_template(tmp_path, malformed)


def test_the_date_is_fixed(tmp_path):
    tokenizer = with_template(tmp_path, "{{ strftime_now('%d %Y') }}", now=datetime(2001, 2, 3))
    assert tokenizer.render([], False) == "03 2001"


def test_the_flag_beats_the_jinja_file_which_beats_the_config(tmp_path):
    named = [{"name": "rag", "template": "other"}, {"name": "default", "template": "config"}]
    assert with_template(tmp_path, named).render([], False) == "config"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert load_tokenizer(tmp_path).render([], False) == "file"
    (tmp_path / "mine").write_text("flag")
    assert load_tokenizer(tmp_path, str(tmp_path / "mine")).render([], False) == "flag"


@pytest.mark.parametrize("as_files", [False, True])
def test_named_templates_are_chosen_as_transformers_chooses_and_all_exported(tmp_path, as_files):
    source, out, chat = tmp_path / "source", tmp_path / "out", [user("hi")]
    named = {"default": "plain\n\n", "tool_use": "with tools", "rag": "with documents"}
    with_template(source, [{"name": name, "template": text} for name, text in named.items()])
    if as_files:
        reference(source).save_pretrained(source)
        assert (source / "additional_chat_templates/rag.jinja").exists()
    ours, theirs = load_tokenizer(source), reference(source)
    for tools in None, [], [{"name": "add"}]:
        assert ours.render(chat, True, tools) == theirs.apply_chat_template(
            chat, tools, tokenize=False
        )
    ours.save(out)
    assert reference(out).chat_template == named
    ours.save(out, distinct_pad=True)
    assert reference(out).chat_template.keys() == named.keys()

    (tmp_path / "mine").write_text("mine")
    (ours := load_tokenizer(source, str(tmp_path / "mine"))).save(out)
    assert ours.render(chat, True, [{"name": "add"}]) == "mine"
    assert reference(out).chat_template == {"default": "mine", "rag": named["rag"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_files_byte_order_mark_stays_out_of_prompts(tmp_path, encoding):
    with_template(tmp_path, None)
    (tmp_path / "mine").write_bytes("é\r\n{{ messages[0].content }}".encode(encoding))
    assert load_tokenizer(tmp_path, str(tmp_path / "mine")).render([user("hi")], False) == "é\nhi"


def test_a_missing_or_broken_template_names_the_flag(tmp_path):
    with pytest.raises(UsageError, match="no chat template.*--chat-template"):
        with_template(tmp_path, None).render([user("hi")], True)
    with pytest.raises(UsageError, match="no chat template"):
        load_tokenizer(tmp_path, "always")
    with pytest.raises(UsageError, match="--chat-template alway cannot be read"):
        load_tokenizer(tmp_path, "alway")
    (tmp_path / "mine").write_text("{% if %}")
    with pytest.raises(UsageError, match="mine is not valid Jinja"):
        load_tokenizer(tmp_path, str(tmp_path / "mine"))


def test_none_joins_contents_and_ends_assistant_turns(tmp_path):
    tokenizer = with_template(tmp_path, "unused", chat_template="none")
    assert tokenizer.render([user("1+1="), assistant("2"), user("?")], True) == "1+1=2<|im_end|>?"


def test_the_system_prompt_goes_only_to_chats_without_one(tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"
    tokenizer = with_template(tmp_path, template, system_prompt="ours")
    assert tokenizer.render([user("a")], False) == "system:ours user:a "
    assert tokenizer.render([{"role": "system", "content": "own"}], False) == "system:own "
