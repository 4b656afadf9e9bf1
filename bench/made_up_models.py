"""Model folders with a real family's shapes, made with no network."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from infra.hf.model_config import raw_config, read_config
from model import Transformer

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_KEYS = "model_type", *_SIZES.split(), "num_key_value_heads", "tie_word_embeddings"
_MODELS = {
    "toy": ("qwen2", 320, 32, 32, 1, 2, 1, True),
    "llama-3m": ("llama", 320, 256, 768, 4, 4, 2, True),
    "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, True),
    "qwen-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "mistral-7b": ("mistral", 32000, 4096, 14336, 32, 32, 8, False),
    "llama-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "qwen-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
}


def write_model(name: str, folder: Path, whole_vocabulary: bool = False) -> None:
    """A config, and a tokenizer that makes a token of each byte. `name` may be any model's.

    With `whole_vocabulary`, every id of the model has a text.
    """
    known = _MODELS.get(name)
    config: dict[str, Any] = dict(zip(_KEYS, known, strict=True)) if known else raw_config(name)
    config |= {"max_position_embeddings": 2**20, "bos_token_id": None, "eos_token_id": 256}
    texts = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    texts += [f"t{i}" for i in range(len(texts), config["vocab_size"]) if whole_vocabulary]
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(texts)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))


def write_weights(folder: Path, scalar_head: bool, device: torch.device) -> None:
    """Random, in bfloat16. All layers are alike, so torch's format holds only one of them."""
    with torch.device("meta"):
        skeleton = Transformer(read_config(str(folder)), not scalar_head, scalar_head)
    generator, drawn, state = torch.Generator(device).manual_seed(0), {}, {}
    for key, p in skeleton.named_parameters():
        kind = key.split(".", 2)[-1] if key.startswith("layers.") else key
        if kind not in drawn:
            value = torch.empty_like(p, dtype=torch.bfloat16, device=device)
            drawn[kind] = value.normal_(
                key.endswith("norm.weight"), 0.02, generator=generator
            ).cpu()
        state[key if key.startswith(("lm_head", "score")) else f"model.{key}"] = drawn[kind]
    torch.save(state, folder / "pytorch_model.bin")
    config = raw_config(str(folder))
    config = config | {"id2label": {"0": "score"}} if scalar_head else dict(config)
    head = "SequenceClassification" if scalar_head else "CausalLM"
    config["architectures"] = [f"{config['model_type'].capitalize()}For{head}"]
    (folder / "config.json").write_text(json.dumps(config))
