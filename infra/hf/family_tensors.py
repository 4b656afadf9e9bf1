"""A family's tensors between its files and a `FamilyModel`, one at a time.

Files can differ from transformers' modules: they hold each expert apart, and some have older names.
transformers' own tables convert between the two, here first on shapes and later on values.
"""

import copy
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from infra.errors import UsageError
from infra.hf.family_config import FamilyConfig, cause, lm_class, their_config, their_skeleton
from infra.hf.family_model import FamilyModel
from infra.hf.tensor_files import Pending, Stored, Tensors, plain_key, some

_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")  # in a multimodal checkpoint
_CONSTANT = re.compile(r"\.(attn|attention)\.(masked_)?bias$|position_ids$")  # in old files


def family_skeleton(config: FamilyConfig, lm_head: bool) -> FamilyModel:
    return FamilyModel(config, _their_model(config), lm_head)


def from_files(config: FamilyConfig, tensors: Tensors) -> tuple[Tensors, list[str]]:
    """A model's or an adapter's tensors by our names; and those that the text model has no use for.

    A tensor that fits nowhere keeps its name, to be refused.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    lm = _their_model(config)
    wanted, prefix, transforms = (
        lm.state_dict(),
        lm.base_model_prefix,
        get_model_conversion_mapping(lm),
    )
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    renamings: list[Any] = [t for t in transforms if t not in converters]
    spare = list(lm._keys_to_ignore_on_load_unexpected or ())
    found: Tensors = {}
    parts: dict[str, list[tuple[str, Stored]]] = defaultdict(list)
    unused = []
    for plain, x in sorted(tensors.items(), key=lambda item: dot_natural_key(item[0])):
        key = plain if plain.startswith("score.") else plain_key(x.key)
        if in_text := config.multimodal and _TEXT_MODEL.match(key):
            key = key[in_text.end() :]
            key = key if key.startswith("lm_head.") else f"{prefix}.{key}"
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name in wanted and pattern:
            parts[name].append((pattern, x))
        elif name in wanted or key in wanted:
            found[name if name in wanted else key] = x
        elif key.startswith("score.") or (".lora_" in key and (in_text or not config.multimodal)):
            found[key] = x
        elif _CONSTANT.search(key):
            continue
        elif any(re.search(p, key) for p in spare) or (
            config.multimodal and not in_text and not key.startswith(f"{prefix}.layers.")
        ):
            unused.append(x.key)
        else:
            found[key] = x
    for name, sources in parts.items():
        converter = next(c for c in converters if sources[0][0] in c.source_patterns)
        found |= _joined(lm, converter, name, sources)
    return _as_ours(FamilyModel(config, lm), found), unused


def random_tensors(config: FamilyConfig) -> Tensors:
    """The family's own initial weights. Unlike stored ones, all are in host memory at once."""
    text = _text_config(config)
    tensors = {
        key: Stored(Path(), key, tuple(x.shape), "F32", x.detach)
        for key, x in lm_class(text)(text).state_dict().items()
    }
    return _as_ours(family_skeleton(config, True), tensors)


def for_files(model: FamilyModel, tensors: dict[str, Pending]) -> dict[str, Pending]:
    """From our names and shapes to those that `save_pretrained` writes."""
    from transformers.core_model_loading import revert_weight_conversion

    revert = functools.partial(revert_weight_conversion, _their_model(model.config))
    blocks: dict[str, dict[str, Pending]] = defaultdict(dict)
    for key, x in tensors.items():
        if key in model.transposed:
            x = Pending(x.shape[::-1], x.dtype, _then(x.make, torch.t))
        elif shape := model.stacked.get(key):
            x = Pending(
                shape, x.dtype, _then(x.make, functools.partial(torch.reshape, shape=shape))
            )
        blocks[".".join(key.split(".")[:2])][model.their_name(key)] = x

    @functools.lru_cache(maxsize=1)
    def converted(block: str, keys: tuple[str, ...]) -> dict[str, Tensor]:
        return revert({key: blocks[block][key].make() for key in keys})

    stored = {}
    for block, own in blocks.items():
        outlines = {key: _outline(x.shape, x.dtype) for key, x in own.items()}
        results, sources = revert(outlines), {x: key for key, x in outlines.items()}
        renamed = {name: sources[x] for name, x in results.items() if x in sources}
        convert = functools.partial(converted, block, tuple(sorted(own.keys() - renamed.values())))
        for name, x in results.items():
            made = Pending(tuple(x.shape), x.dtype, _then(convert, itemgetter(name)))
            stored[name] = own[renamed[name]] if name in renamed else made
    return stored


def architecture(config: FamilyConfig, is_lm: bool) -> str:
    """The name of transformers' class, which for a classifier may not exist."""
    from transformers.models.auto import modeling_auto

    name = lm_class(_text_config(config)).__name__
    classifier = name.removesuffix("ForCausalLM") + "ForSequenceClassification"
    known = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return name if is_lm else known.get(config.kind, classifier)


def _text_config(config: FamilyConfig) -> Any:
    return their_config(json.loads(config.source) | {"tie_word_embeddings": config.tied})


def _their_model(config: FamilyConfig) -> Any:
    return their_skeleton(_text_config(config))


def _outline(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _then(first: Callable[[], Any], second: Callable[[Any], Tensor]) -> Callable[[], Tensor]:
    return lambda: second(first())


def _joined(lm: Any, converter: Any, name: str, sources: list[tuple[str, Stored]]) -> Tensors:
    """What a converter makes of several tensors, or of one."""

    def convert(read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(converter)
        for pattern, x in sources:
            own.add_tensor(name, x.key, pattern, read(x))
        results = own.convert(name, model=lm, config=lm.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}

    first, values = sources[0][1], functools.partial(convert, lambda x: x.read())
    keys = some(x.key for _, x in sources)
    try:
        outlines = convert(lambda x: _outline(x.shape))
    except Exception as error:  # transformers raises many classes
        raise UsageError(
            f"{first.file}: {keys} do not fit together as {name} ({cause(error)}); "
            "download or copy the model again"
        ) from error
    return {
        key: replace(first, key=keys, shape=tuple(x.shape), read=_then(values, itemgetter(key)))
        for key, x in outlines.items()
    }


def _as_ours(model: FamilyModel, tensors: Tensors) -> Tensors:
    ours = {}
    for theirs, x in tensors.items():
        key = model.our_name(theirs) or model.our_name(f"{model.trunk_path}.{theirs}") or theirs
        if key in model.transposed:
            x = replace(x, shape=x.shape[::-1], read=_then(x.read, torch.t))
        elif x.shape == model.stacked.get(key):
            shape = x.shape[0] * x.shape[1], x.shape[2]
            x = replace(x, shape=shape, read=_then(x.read, lambda x: x.flatten(0, 1)))
        ours[key] = x
    return ours
