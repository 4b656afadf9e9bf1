"""The config of a family that model.py lacks, read by transformers' own classes.

Classes are looked up by `model_type` alone. So nothing here can run a checkpoint's remote code.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import torch

from infra.errors import UsageError, require
from model import Config

_OTHER_MODEL = "use a model whose layers all have full or sliding-window attention"
# What config.json may not choose. An attention implementation can be a kernel from the hub.
_FORCED = {
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "dtype": "float32",
    "use_cache": False,
    "return_dict": True,
    **dict.fromkeys(["output_attentions", "output_hidden_states", "output_router_logits"], False),
}
_DROPPED = re.compile(r"_?(attn|experts)_implementation.*|torch_dtype|auto_map")


@dataclass(frozen=True, kw_only=True)
class FamilyConfig(Config):
    """Of `Config`, only the sizes and `tied` apply."""

    source: str  # the text model's config, in JSON
    windows: tuple[int | None, ...]  # per layer
    logit_scale: float
    logit_cap: float | None
    limit: str | None  # why no position may pass `max_positions`, if so
    baseline_attention: bool  # the GPU's fast attention cannot serve it
    multimodal: bool = False
    nested: bool = False  # transformers and PEFT load the text model inside the multimodal one

    @property
    def kind(self) -> str:
        return json.loads(self.source)["model_type"]


def family_config(raw: dict[str, Any]) -> FamilyConfig:
    """Refuses what the config alone shows that we cannot run exactly."""
    outer = their_config(raw)
    text = outer.get_text_config() if "text_config" in outer.sub_configs else outer
    _check_supported(outer, text)
    if text is not outer:
        raw = json.loads(text.to_json_string())
        raw.pop("transformers_version", None)  # it would be in a checkpoint's fingerprint
    tied = any(getattr(config, "tie_word_embeddings", False) for config in (outer, text))
    loaded = _causal_lm(outer)
    nested = text is not outer and (loaded is None or loaded.config_class is not type(text))
    return describe(text, source=raw, tied=tied, multimodal=text is not outer, nested=nested)


def their_config(raw: dict[str, Any]) -> Any:
    """transformers' config object."""
    kind: Any = raw.get("model_type")
    require(isinstance(kind, str), "it has no model_type; give a model in Hugging Face's format")
    try:
        import transformers
    except ImportError as error:
        raise _needs_transformers(kind) from error
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        raise _needs_transformers(kind)
    if kind not in transformers.CONFIG_MAPPING:
        remote = "its own code (auto_map) is never run; " if raw.get("auto_map") else ""
        raise UsageError(
            f"model_type {kind!r} is unknown to transformers {transformers.__version__}; "
            f"{remote}upgrade transformers, or use another model"
        )
    settings = json.loads(json.dumps(raw), object_hook=_decoded)
    level = transformers.logging.get_verbosity()
    try:
        transformers.logging.set_verbosity_error()  # it would repeat each warning many times
        return transformers.CONFIG_MAPPING[kind](**settings | _FORCED)
    except Exception as error:  # each family raises what it likes
        raise UsageError(
            f"transformers cannot read it as {kind} ({cause(error)}); correct it"
        ) from error
    finally:
        transformers.logging.set_verbosity(level)


def describe(text: Any, source: dict[str, Any], **known: Any) -> FamilyConfig:
    """What our code needs to know of a text model's config object."""
    hidden_size, heads = text.hidden_size, text.num_attention_heads
    max_positions, limit = _positions(text)
    inner = shared(text, "intermediate_size")
    return FamilyConfig(
        vocab_size=text.vocab_size,
        hidden_size=hidden_size,
        intermediate_size=inner if isinstance(inner, int) else 4 * hidden_size,
        num_layers=text.num_hidden_layers,
        num_heads=heads,
        num_kv_heads=shared(text, "num_key_value_heads") or heads,
        head_dim=shared(text, "head_dim") or hidden_size // heads,
        max_positions=max_positions,
        source=json.dumps(source, sort_keys=True),
        windows=_windows(text),
        logit_scale=(shared(text, "logit_scale") or 1) / (shared(text, "logits_scaling") or 1),
        logit_cap=shared(text, "final_logit_softcapping"),
        limit=limit,
        baseline_attention=bool(shared(text, "attn_logit_softcapping")),
        **known,
    )


def shared(text: Any, key: str) -> Any:
    """A setting of all layers. None if there is none, or if layers have their own."""
    return None if key in _per_layer(text) else getattr(text, key, None)


def lm_class(text: Any) -> Any:
    found = _causal_lm(text)
    require(
        found is not None,
        f"transformers has no causal language model for model_type {text.model_type!r}; "
        "give a decoder",
    )
    return found


def their_skeleton(text: Any) -> Any:
    """transformers' causal LM, with its weights on the meta device, and its constants real."""
    with torch.device("meta"):
        lm = lm_class(text)(text)
    for module in lm.modules():
        for name, x in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(x, device="cpu"))
    lm.initialize_weights()  # as `from_pretrained` fills them
    return lm.eval()


def cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _per_layer(text: Any) -> set[str]:
    return set(text.per_layer_attributes or ())


def _needs_transformers(kind: Any) -> UsageError:
    return UsageError(
        f"model_type {kind!r} needs transformers 5.27 or newer, which only Llama, Mistral and "
        "Qwen do without; pip install 'plainrlhf[transformers]'"
    )


def _decoded(settings: dict[str, Any]) -> Any:
    if "__float__" in settings:  # transformers' way to write infinity
        return float(settings["__float__"])
    return {key: value for key, value in settings.items() if not _DROPPED.fullmatch(key)}


def _causal_lm(config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def _check_supported(outer: Any, text: Any) -> None:
    kind = text.model_type
    quantised = any(shared(config, "quantization_config") for config in (outer, text))
    require(not quantised, "it has a quantization_config; use the model's unquantised release")
    require(not outer.is_encoder_decoder, f"{kind} is an encoder-decoder; give a decoder")
    if others := set(shared(text, "layer_types") or ()) - {"full_attention", "sliding_attention"}:
        why = "which our attention cannot stand in for"
        if any(re.search("linear|mamba|conv|hybrid", other) for other in others):
            why = "whose state would run from one response of a packed batch into the next"
        raise UsageError(f"{kind} has {' and '.join(sorted(others))} layers, {why}; {_OTHER_MODEL}")
    require(bool(shared(text, "num_attention_heads")), f"{kind} has no attention; {_OTHER_MODEL}")
    if uneven := [key for key in _per_layer(text) if re.search("window|softcap|rope", key)]:
        raise UsageError(
            f"per_layer_config sets {min(uneven)}, which is not supported; use another model"
        )
    lm_class(text)


def _windows(text: Any) -> tuple[int | None, ...]:
    window = shared(text, "sliding_window") or None
    kinds = shared(text, "layer_types") or ["sliding_attention"] * text.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _positions(text: Any) -> tuple[int, str | None]:
    """How many there are, and why not more."""
    most, ropes = shared(text, "max_position_embeddings") or 2048, shared(text, "rope_parameters")
    if not ropes:
        return most, "it has no embedding for later ones"
    for rope in [ropes, *(per_kind for per_kind in ropes.values() if isinstance(per_kind, dict))]:
        kind = rope.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            most = rope["original_max_position_embeddings"] if kind == "longrope" else most
            return most, f"beyond them, {kind} RoPE makes a token depend on the rest of its batch"
    return most, None
