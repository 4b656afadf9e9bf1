"""Tiny random models, saved by transformers, with a byte-level tokenizer and a ChatML template."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# A byte's token id is its value; the special tokens follow.
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 259
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def make_model(folder, kind="lm", arch="llama", seed=0, **config_overrides) -> Path:
    """Save a causal LM (`kind="lm"`) or a one-label classifier (`"reward"`) in `folder`."""
    import transformers  # slow to import, and not every test needs it

    transformers.logging.disable_progress_bar()
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": IM_END,
        "pad_token_id": {"lm": IM_END, "reward": END_OF_TEXT}[kind],
    }
    if kind == "reward" and "id2label" not in config_overrides:
        settings["num_labels"] = 1
    config = transformers.AutoConfig.for_model(arch, **settings | config_overrides)
    head = "CausalLM" if kind == "lm" else "SequenceClassification"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        # The usual start (small weights, zero biases, unit norms) would hide most mistakes.
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2, generator=generator)
    model.save_pretrained(folder)
    make_tokenizer(folder, pad="<|im_end|>" if kind == "lm" else "<|endoftext|>")
    return Path(folder)


def make_tokenizer(folder, pad="<|im_end|>") -> Path:
    """Write tokenizer.json and tokenizer_config.json, which holds the chat template."""
    # Byte-level BPE spells a printable byte as itself, and the others as characters from 256 on.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocab = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": pad,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder


def edit_json(path, drop=(), **changes):
    """Change a JSON file's top-level keys in place."""
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))
