"""Write a model in Hugging Face's format, so that transformers 4 and 5 load it as it is."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from infra.hf_config import raw_config, rope_parameters
from infra.hub import ModelFiles
from model import Transformer

_SHARD_BYTES = 5 * 10**9
# An earlier export's single file would hide this one's shards.
_STALE = ("model*.safetensors*", "pytorch_model*.bin*", "generation_config.json")
# These describe the source's files or code, not ours.
_SOURCE_ONLY = ("_name_or_path", "auto_map", "transformers_version", "transformers_weights")
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")


class _Tokenizer(Protocol):
    @property
    def eos_id(self) -> int: ...
    @property
    def stop_ids(self) -> Collection[int]: ...
    def save(self, folder: Path, distinct_pad: bool) -> int | None: ...


def export(model: Transformer, source: str, tokenizer: _Tokenizer, folder: Path) -> None:
    """Write `model`, which was loaded from `source`, into `folder`.

    A model with a language head becomes a causal LM, and loses any value head beside it.
    One without becomes a sequence classifier with one label.
    """
    is_lm = model.lm_head is not None
    raw = raw_config(source)
    generation = ModelFiles(source).read_json("generation_config.json") or {}
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in _STALE:
        for path in folder.glob(pattern):
            path.unlink()

    # transformers scores the last token that is not the pad, so a pad equal to eos would skip eos.
    pad_id = tokenizer.save(folder, distinct_pad=not is_lm)
    vocab_size = max(model.config.vocab_size, (pad_id or 0) + 1)
    if is_lm and vocab_size > model.config.vocab_size:  # another row would be another logit
        pad_id, vocab_size = None, model.config.vocab_size
    stops = list(dict.fromkeys([tokenizer.eos_id, *tokenizer.stop_ids]))
    ids = {"eos_token_id": stops if len(stops) > 1 else stops[0], "pad_token_id": pad_id}

    _write_json(folder / "config.json", _config(model, raw) | ids | {"vocab_size": vocab_size})
    if is_lm:
        generation = {"bos_token_id": raw.get("bos_token_id")} | generation | ids
        _write_json(folder / "generation_config.json", generation)
    _write_weights(_tensors(model, vocab_size), folder)


def _config(model: Transformer, raw: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in raw.items() if key not in _SOURCE_ONLY + _LABEL_KEYS}
    head = "SequenceClassification" if model.lm_head is None else "CausalLM"
    config["architectures"] = [f"{raw['model_type'].capitalize()}For{head}"]
    config["tie_word_embeddings"] = model.config.tied
    if model.lm_head is None:  # the default is two labels
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}

    # Both versions' forms: each silently falls back on defaults where it misses its own.
    rope = rope_parameters(raw)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return config | {
        "dtype": "float32",
        "rope_parameters": rope,
        "torch_dtype": "float32",
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _tensors(model: Transformer, vocab_size: int) -> dict[str, Tensor]:
    """By Hugging Face's names, and still on the model's device."""
    state = model.state_dict()
    lm_head, score = state.pop("lm_head.weight", None), state.pop("score.weight", None)
    if new_rows := vocab_size - model.config.vocab_size:
        state["embed_tokens.weight"] = F.pad(
            state["embed_tokens.weight"].cpu(), (0, 0, 0, new_rows)
        )
    tensors = {f"model.{key}": tensor for key, tensor in state.items()}
    if lm_head is None:
        tensors["score.weight"] = score
    elif not model.config.tied:
        tensors["lm_head.weight"] = lm_head
    return tensors


def _write_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    sizes = {key: tensor.numel() * torch.float32.itemsize for key, tensor in tensors.items()}
    shards: list[list[str]] = []
    for key, size in sizes.items():
        if not shards or sum(sizes[held] for held in shards[-1]) + size > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(key)

    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards, start=1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"model{part}.safetensors"
        save_file(  # only one shard at a time is copied to the host
            {key: tensors[key].to("cpu", torch.float32).contiguous() for key in keys},
            path,
            metadata={"format": "pt"},
        )
        shutil.copymode(folder / "config.json", path)  # safetensors leaves it private to its owner
        weight_map |= dict.fromkeys(keys, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
