import json
import shutil
from datetime import datetime

import pytest
import sentencepiece
import tokenizers
from tiny import END_OF_TEXT, IM_END, edit_json, make_tokenizer
from tokenizer_cases import (
    MISTRAL,
    SMOL,
    TEMPLATES,
    assistant,
    awkward_texts,
    mistral,
    reference,
    smol,
    unmarked,
    user,
    write_bpe,
    write_json,
    write_words,
)

from infra.errors import UsageError
from infra.text.tokenizer import load_tokenizer


def sentencepiece_folder(folder, **config):
    shutil.copy(MISTRAL, folder / "tokenizer.model")
    write_json(folder / "tokenizer_config.json", **config)
    return folder


def test_smollm2_ids_and_text_equal_transformers():
    theirs = reference(SMOL)
    for text in awkward_texts(500, ["<|im_end|>", "<|endoftext|>"]):
        ids = smol().encode(text)
        assert ids == theirs.encode(text)
        for skip in (True, False):
            assert smol().decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)


def test_mistral_ids_and_text_equal_sentencepiece():
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(MISTRAL))
    for text in ["", *awkward_texts(500)]:
        ids = theirs.encode(text, add_bos=True)
        assert mistral().encode(text) == mistral().encode_spans(text)[0] == ids
        assert mistral().encode(text, add_special=False) == ids[1:]
        assert mistral().decode(ids) == theirs.decode(ids) == text
        assert mistral().decode(ids[:-1]) == theirs.decode(ids[:-1])  # perhaps half a character


@pytest.mark.parametrize(("legacy", "word"), [(False, "world"), (True, "▁world")])
def test_sentencepiece_adds_a_space_after_special_tokens_only_if_legacy(tmp_path, legacy, word):
    piece = sentencepiece.SentencePieceProcessor(model_file=str(MISTRAL)).piece_to_id
    tokenizer = load_tokenizer(sentencepiece_folder(tmp_path, legacy=legacy))
    assert tokenizer.encode("Hello</s>world") == [1, piece("▁Hello"), 2, piece(word)]


def test_sentencepiece_matches_added_tokens_and_obeys_add_bos_token(tmp_path):
    added = {
        "32000": {"content": "<|end|>", "special": True, "lstrip": True, "rstrip": True},
        "32001": {"content": "<think>", "special": False},
    }
    folder = sentencepiece_folder(tmp_path, added_tokens_decoder=added, add_bos_token=False)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<think> <|end|>\n<think>") == [32001, 32000, 32001]
    assert tokenizer.decode([32001, 32000]) == "<think>"
    assert tokenizer.vocab_size == 32002


def test_older_files_give_added_and_special_tokens(tmp_path):
    sentencepiece_folder(tmp_path, eos_token="</s>")
    write_json(tmp_path / "added_tokens.json", **{"<|im_end|>": 32000})
    write_json(tmp_path / "special_tokens_map.json", eos_token={"content": "<|im_end|>"})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.eos_id, tokenizer.encode("<|im_end|>")) == (32000, [1, 32000])


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("style", ["llama2", "mistral", "llama3"])
@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_class_spaces_equal_transformers(tmp_path, model_type, style, config):
    write_bpe(tmp_path, style, tokenizer_class="LlamaTokenizer", **config)
    write_json(tmp_path / "config.json", model_type=model_type)
    ours, theirs = load_tokenizer(tmp_path), reference(tmp_path)
    for text in awkward_texts(100, ["</s>"] * 3):
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("post", ["<s> $A", "<s> $A </s>", "$A </s>", None])
def test_one_bos_if_the_post_processor_adds_it_and_never_an_eos(tmp_path, post):
    tokenizer = load_tokenizer(write_bpe(tmp_path, "llama3", post=post, add_bos_token=False))
    bos = "<s>" if post and "<s>" in post else ""
    assert tokenizer.decode(tokenizer.encode("a"), False) == bos + "a"
    assert tokenizer.decode(tokenizer.encode("<s>a"), False) == "<s>a"
    assert tokenizer.decode(tokenizer.encode("a", add_special=False), False) == "a"


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    path = str(make_tokenizer(tmp_path) / "tokenizer.json")
    raw = tokenizers.Tokenizer.from_file(path)
    raw.enable_truncation(2)
    raw.enable_padding(length=8)
    raw.save(path)
    assert load_tokenizer(path).encode("abcd") == list(b"abcd")


def test_ids_with_no_token_are_skipped():
    for tokenizer in (smol(), mistral()):
        assert tokenizer.decode([-1, *tokenizer.encode("hi"), tokenizer.vocab_size, 2**40]) == "hi"


def test_stop_ids_are_the_union_with_the_templates_end_of_turn(tmp_path):
    folder, model = make_tokenizer(tmp_path / "tokenizer"), tmp_path
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    write_json(model / "config.json", eos_token_id=7)
    write_json(model / "generation_config.json", eos_token_id=[7, 9])
    assert load_tokenizer(folder, model=model).stop_ids == (END_OF_TEXT, 7, 9, IM_END)
    assert load_tokenizer(folder, "none").stop_ids == (END_OF_TEXT,)
    assert load_tokenizer(folder).eos_id == END_OF_TEXT
    assert load_tokenizer(folder, "always").eos_id == IM_END


def test_stop_ids_flag_overrides_and_the_taught_token_is_among_them(tmp_path):
    make_tokenizer(tmp_path)
    tokenizer = load_tokenizer(tmp_path, stop_ids=[10, 11])
    assert (tokenizer.stop_ids, tokenizer.eos_id) == ((10, 11), 10)
    assert load_tokenizer(tmp_path, stop_ids=[10, IM_END]).eos_id == IM_END
    for bad in (-1, 259):
        with pytest.raises(UsageError, match=f"--stop-ids {bad} .* 0 to 258"):
            load_tokenizer(tmp_path, stop_ids=[bad])


def test_fingerprint_follows_what_changes_ids_and_nothing_else(tmp_path):
    folder, copy = make_tokenizer(tmp_path / "a"), make_tokenizer(tmp_path / "b")
    (dated := tmp_path / "dated.jinja").write_text("{{ strftime_now('%d') }}")
    one, two = datetime(2025, 1, 1), datetime(2025, 1, 2)
    assert load_tokenizer(folder, now=one).fingerprint == load_tokenizer(copy, now=two).fingerprint
    later = one.replace(hour=5)
    assert len({load_tokenizer(folder, str(dated), now=t).fingerprint for t in (one, later)}) == 1
    variants = [
        load_tokenizer(folder),
        load_tokenizer(folder, "always"),
        load_tokenizer(folder, "none"),
        load_tokenizer(folder, "none", system_prompt="Be brief."),
        load_tokenizer(folder, stop_ids=[10]),
        load_tokenizer(folder, str(dated), now=one),
        load_tokenizer(folder, str(dated), now=two),
        load_tokenizer(write_words(tmp_path / "c", "xy")),
        load_tokenizer(write_words(tmp_path / "d", "yx")),
    ]
    assert len({tokenizer.fingerprint for tokenizer in variants}) == len(variants)


def test_same_vocabulary_allows_extra_tokens_but_no_reordering(tmp_path):
    base = load_tokenizer(write_words(tmp_path / "a", "xy"))
    larger = load_tokenizer(write_words(tmp_path / "b", "xy", ["<eos>", "<pad>"]))
    assert base.same_vocabulary(larger) and not larger.same_vocabulary(base)
    assert not base.same_vocabulary(load_tokenizer(write_words(tmp_path / "c", "yx")))


def test_save_copies_unchanged_files_even_if_the_source_is_gone(tmp_path):
    source, out = make_tokenizer(tmp_path / "source"), tmp_path / "out"
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    tokenizer = load_tokenizer(source)
    shutil.rmtree(source)
    out.mkdir()
    (out / "chat_template.jinja").write_text("stale")
    assert tokenizer.save(out) == IM_END
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("kind", ["smol", "llama", "mistral", "new pad"])
def test_transformers_loads_a_saved_tokenizer_with_its_template_and_pad(tmp_path, kind):
    style = "qwen" if kind == "smol" else "mistral"
    (template := tmp_path / "mine.jinja").write_text(unmarked(TEMPLATES[style]))
    name = {"smol": SMOL, "new pad": write_bpe(tmp_path / "bpe", "llama3")}.get(kind, MISTRAL)
    ours, out = load_tokenizer(name, str(template)), tmp_path / "out"
    pad = ours.save(out, distinct_pad=True)
    write_json(out / "config.json", model_type="mistral" if kind == "mistral" else "llama")
    theirs, again = reference(out), load_tokenizer(out)

    chat = [user("Hi"), assistant("Yes 🦩"), user("And?"), assistant("No")]
    ids = ours.encode(ours.render(chat, False).rstrip(), add_special=False)  # ends at its score
    assert theirs.apply_chat_template(chat)["input_ids"] == ids
    assert theirs.pad_token_id == pad and pad not in (*ours.stop_ids, *ids)
    assert (pad == ours.vocab_size) == (kind == "new pad")
    assert theirs.eos_token_id == ours.eos_id
    assert ours.same_vocabulary(again) and again.save(tmp_path / "again", True) == pad
    for text in awkward_texts(100, ["</s>"]):
        assert again.encode(text) == ours.encode(text)
        # transformers' conversion of a sentencepiece file differs from sentencepiece on these.
        if not (name == MISTRAL and (text.startswith(" ") or "  " in text)):
            assert theirs.encode(text) == ours.encode(text)


@pytest.mark.parametrize("kind", ["TokenizersBackend", "LlamaTokenizer", "GPT2Tokenizer"])
def test_what_transformers_5_saved_is_exported_in_terms_that_4_has_too(tmp_path, kind):
    style = "llama2" if kind == "LlamaTokenizer" else "llama3"
    extra = {"tokenizer_class": kind, "extra_special_tokens": ["<tool>"]}
    theirs, source, out = (
        reference(write_bpe(tmp_path, style, **extra)),
        tmp_path / "5",
        tmp_path / "out",
    )
    theirs.save_pretrained(source)
    load_tokenizer(source).save(out)
    config = json.loads((out / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"  # 4 runs tokenizer.json as it is
    assert (
        config["additional_special_tokens"] == ["<tool>"] and "extra_special_tokens" not in config
    )
    readers = (
        load_tokenizer(out),
        reference(out),
        tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")),
    )
    for text in awkward_texts(100, ["</s>", "<tool>"]):
        ours, again, raw = (reader.encode(text) for reader in readers)
        assert ours == again == raw.ids == theirs.encode(text)


def test_distinct_pad_is_not_a_token_that_text_uses(tmp_path):
    special = ["<eos>", "<unk>", "<turn>", "SAT"]
    folder = write_words(tmp_path / "a", "xy", special, pad_token="<eos>", chat_template="<turn>")
    assert load_tokenizer(folder).save(tmp_path / "out", distinct_pad=True) == 6
    folder = write_words(tmp_path / "b", "xy", ["<eos>", "[PAD]", "<other>"])
    assert load_tokenizer(folder).save(tmp_path / "out", distinct_pad=True) == 3


def test_save_names_the_end_token_that_training_taught(tmp_path):
    load_tokenizer(make_tokenizer(tmp_path / "a"), stop_ids=[END_OF_TEXT]).save(tmp_path / "b")
    assert reference(tmp_path / "b").eos_token_id == END_OF_TEXT


def test_bad_files_and_text_are_usage_errors(tmp_path):
    with pytest.raises(UsageError, match="neither tokenizer.json nor tokenizer.model"):
        load_tokenizer(tmp_path)
    with pytest.raises(UsageError, match="no such tokenizer file"):
        load_tokenizer(tmp_path / "tokenizer.json")
    for filename in ("tokenizer.model", "tokenizer.json"):
        (tmp_path / filename).write_text("IQ== 0\n")
        with pytest.raises(UsageError, match=f"its {filename} .* cannot be read"):
            load_tokenizer(tmp_path)
    with pytest.raises(UsageError, match="no end token.*--stop-ids"):
        load_tokenizer(write_words(tmp_path, "xy", eos_token=None))
    with pytest.raises(UsageError, match="cannot tokenise 'x z'"):
        load_tokenizer(write_words(tmp_path, "xy")).encode("x z")
    for tokenizer in (smol(), mistral()):
        with pytest.raises(UsageError, match="not valid Unicode"):
            tokenizer.encode("half an emoji \ud83d")
