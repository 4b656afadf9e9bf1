"""Hugging Face's config.json -> `model.Config`, with transformers' defaults for absent keys."""

import math
from typing import Any

from infra.errors import UsageError
from infra.hf.adapter import base_of, find_adapter
from infra.hf.family_check import checked_config
from infra.storage.model_files import ModelFiles
from model import Config, Rope

_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


class _Refused(Exception):
    """A cause and its fix; `read_config` adds the file's name."""


def read_config(name: str) -> Config:
    """The architecture of the model in a folder, at a URL or on the hub."""
    raw = raw_config(name)
    try:
        if not is_native(raw):
            return checked_config(raw)
        _check_supported(raw)
        return _config(_DEFAULTS[raw["model_type"]] | raw)
    except (_Refused, UsageError) as error:
        raise UsageError(f"{base_of(name)}/config.json: {error}") from error.__cause__


def is_native(raw: dict[str, Any]) -> bool:
    """Whether model.py has the architecture. Other families' blocks come from transformers."""
    return raw.get("model_type") in list(_DEFAULTS)


def raw_config(name: str) -> dict[str, Any]:
    """config.json as it is written. An adapter's is that of its base."""
    raw = ModelFiles(base_of(name)).read_json("config.json")
    if raw is None:
        raise UsageError(f"{name} has no config.json; give a model in Hugging Face's format")
    return raw


def scores_at_end_token(name: str) -> bool:
    """Whether a reward model is our export, which was trained to be read at the end token.

    A model that transformers has trained on from one keeps some of its keys, but not all.
    """
    if adapter := find_adapter(name):
        return adapter.is_ours
    raw = raw_config(name)
    if not is_native(raw):
        return raw.keys() >= {"score_at", "torch_dtype", "dtype"}
    marked = "score_at" in raw or "transformers_version" not in raw  # as it first was
    return marked and raw.keys() >= {"torch_dtype", "dtype", "rope_theta", "rope_parameters"}


def rope_parameters(raw: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings in transformers 5's form, whichever version wrote them."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise _Refused(f"the RoPE settings {given} are not one flat object; correct them")
    kind = given.get("rope_type", given.get("type", "default"))
    rope = {"rope_type": kind, "rope_theta": raw.get("rope_theta", 10000.0)} | given
    if kind in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        longest = (_DEFAULTS[raw["model_type"]] | raw)["max_position_embeddings"]
        rope[key] = raw.get(key) or rope.get(key) or longest
    return rope


def _check_supported(raw: dict[str, Any]) -> None:
    activation = raw.get("hidden_act", "silu")
    if raw.get("quantization_config"):
        raise _Refused("it has a quantization_config; use the model's unquantised release")
    if activation not in ("silu", "swish"):
        raise _Refused(f"hidden_act {activation!r} is not supported; use a model with silu")
    if len(set(raw.get("layer_types") or [])) > 1:
        raise _Refused("mixed layer_types are not supported; use a model whose layers are alike")


def _config(raw: dict[str, Any]) -> Config:
    hidden_size, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads = _size(raw, "num_key_value_heads", heads)
    head_dim = _size(raw, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise _Refused(f"num_key_value_heads {kv_heads} does not divide {heads} heads; correct it")
    if head_dim % 2:
        raise _Refused(f"head_dim {head_dim} is odd, but RoPE turns pairs; make it even")
    kind = raw["model_type"]  # each type ignores the others' keys
    return Config(
        vocab_size=_size(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(raw, "intermediate_size"),
        num_layers=_size(raw, "num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=_size(raw, "max_position_embeddings"),
        norm_eps=_number(raw, "rms_norm_eps", 1e-6),
        rope=_rope(raw),
        window=_window(raw),
        attention_bias=kind in ("llama", "qwen3") and bool(raw.get("attention_bias")),
        mlp_bias=kind == "llama" and bool(raw.get("mlp_bias")),
        tied=bool(raw.get("tie_word_embeddings")),
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
    )


def _window(raw: dict[str, Any]) -> int | None:
    if raw["model_type"] == "llama":
        return None
    slides = raw["sliding_window"] is not None
    if raw["model_type"] != "mistral":
        slides = _qwen_slides(raw, slides and bool(raw.get("use_sliding_window")))
    return _size(raw, "sliding_window") if slides else None


def _qwen_slides(raw: dict[str, Any], has_window: bool) -> bool:
    """Qwen's window is for the layers that `layer_types` names, else from `max_window_layers`."""
    if raw.get("layer_types"):
        kind = raw["layer_types"][0]  # they are all alike
        if kind != "full_attention" and not (kind == "sliding_attention" and has_window):
            raise _Refused(
                f"layer_types holds {kind!r}; make it full_attention, or sliding_attention with "
                "use_sliding_window and a sliding_window"
            )
        return kind == "sliding_attention"
    first = raw["max_window_layers"]
    if has_window and first != 0 and _size(raw, "max_window_layers") < raw["num_hidden_layers"]:
        raise _Refused(
            f"max_window_layers {first} gives only some layers a window, which is not supported; "
            "set use_sliding_window to false, which changes nothing for texts within the window"
        )
    return has_window and first == 0


def _rope(raw: dict[str, Any]) -> Rope:
    rope = rope_parameters(raw)
    kind, theta = rope["rope_type"], _number(rope, "rope_theta")
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise _Refused(f"rope_type {kind!r} is not supported; use default, linear, llama3 or yarn")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise _Refused("partial_rotary_factor is not supported; use a model that turns whole heads")
    if kind == "default":
        return Rope(kind, theta)
    if kind == "linear":
        return Rope(kind, theta, _number(rope, "factor"))
    original = _size(rope, "original_max_position_embeddings")
    if kind == "llama3":
        slow, fast = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        return Rope(kind, theta, _number(rope, "factor"), original, slow, fast)

    factor = _number(rope, "factor", _size(raw, "max_position_embeddings") / original)
    stretch = 0.1 * math.log(max(factor, 1))
    scale = 1 + stretch
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = _number(rope, "mscale"), _number(rope, "mscale_all_dim")
        scale = (1 + above * stretch) / (1 + below * stretch)
    slow, fast = _number(rope, "beta_slow", 1.0), _number(rope, "beta_fast", 32.0)
    truncate, scale = bool(rope.get("truncate", True)), _number(rope, "attention_factor", scale)
    return Rope(kind, theta, factor, original, slow, fast, truncate, scale)


def _number(raw: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise _Refused(f"{key} is missing; add it")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _Refused(f"{key} is {value!r}; make it a positive number")
    return float(value)


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = _number(raw, key, default)
    if not value.is_integer():
        raise _Refused(f"{key} is {value}; make it a whole number")
    return int(value)
