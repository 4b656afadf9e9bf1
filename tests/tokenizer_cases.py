"""Tokenizers, templates and awkward text for the tests of text handling."""

import functools
import importlib.util
import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from infra.text.tokenizer import load_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MISTRAL = Path(importlib.util.find_spec("mistral_common").origin).parent / "data/tokenizer.model.v1"

# [[ and ]] enclose what the assistant writes. transformers is told so; we never are.
TEMPLATES = {
    "mistral": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "[[{{ ' ' + m.content + eos_token }}]]{% else %}{{ ' [INST] ' + m.content + ' [/INST]' }}"
        "{% endif %}{% endfor %}"
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}{{ '<|start|>' + m.role + '<|end|>\n\n' }}"
        "{% if m.role == 'assistant' %}[[{{ m.content | trim }}<|eot_id|>]]"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant<|end|>\n\n' }}{% endif %}"
    ),
    "qwen": (
        "{% if tools %}{{ '<|im_start|>system\n' }}{{ tools | tojson }}{{ '<|im_end|>\n' }}"
        "{% endif %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' %}[[{{ m.content }}{% for call in m.tool_calls %}"
        "<tool_call>{{ call | tojson }}</tool_call>{% endfor %}<|im_end|>]]"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
}

_FRAGMENTS = [
    *("a", "the", "Hello", "world", "1", "2048", "-", ".", ":", "'s", "<", "|>", "[INST]"),
    *(" ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\xa0", "\x00"),
    *("é", "e\u0301", "ﬁ", "日本語", "😀", "🦩", "𓀀", "\u200d", "مرحبا"),
]


def awkward_texts(count, extra=(), seed=0):
    rng = random.Random(seed)
    fragments = [*_FRAGMENTS, *extra]
    return ["".join(rng.choices(fragments, k=rng.randint(1, 10))) for _ in range(count)]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


def marked(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


@functools.cache
def smol():
    return load_tokenizer(SMOL)


@functools.cache
def mistral():
    return load_tokenizer(MISTRAL)


def reference(name):
    from transformers import AutoTokenizer  # slow to import, and not every test needs it

    return AutoTokenizer.from_pretrained(name)


def write_json(path, **items):
    path.write_text(json.dumps(items))


def write_words(folder, words, special=("<eos>",), **config):
    """A word-level tokenizer with no unknown token: ids count `words`, then `special`."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", **{"eos_token": "<eos>"} | config)
    return folder


def write_bpe(folder, style, special=("<s>", "</s>"), post="<s> $A", **config):
    """A small BPE, with spaces as in the tokenizer.json of `llama2`, `mistral` or `llama3`."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=style != "llama3"))
    if style == "llama3":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        trainer = BpeTrainer(vocab_size=400, special_tokens=[f"<0x{i:02X}>" for i in range(256)])
    trainer.show_progress = False
    tokenizer.train_from_iterator([t for t in awkward_texts(300) if t.isascii()], trainer)
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    if style == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if style == "llama2":
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", *special])
    if post:
        ids = [(token, tokenizer.token_to_id(token)) for token in special]
        tokenizer.post_processor = processors.TemplateProcessing(post, special_tokens=ids)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    defaults["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(folder / "tokenizer_config.json", **defaults | config)
    return folder
