"""Check a Hugging Face checkpoint against its config, and load it into a `Transformer`."""

import hashlib
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from infra.compute import Compute
from infra.errors import UsageError, notify
from infra.hf_config import raw_config, read_config
from infra.hub import ModelFiles
from infra.progress import progress
from infra.urls import redact
from model import Config, Transformer

_EMBEDDING, _LM_HEAD, _SCORE = "embed_tokens.weight", "lm_head.weight", "score.weight"
# What other trainers call the scalar head.
_SCORE_MODULES = ("score", "value_head", "v_head", "v_head.summary")
_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_AGAIN = "download or copy the model again"


@dataclass(frozen=True)
class _Stored:
    """A tensor that is still in its file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]  # may be a view of the memory-mapped file


_Tensors = dict[str, _Stored]  # by `Transformer`'s names


def check_model(
    name: str, head: Literal["lm", "scalar", "any"], from_scratch: bool = False
) -> Config:
    """Refuse all that can be refused without loading the weights. "any" needs neither head."""
    return _checked(name, head, from_scratch)[0]


def has_scalar_head(name: str) -> bool:
    """Whether the checkpoint holds a reward or value head."""
    return _SCORE in _tensors(name)


def load_lm(
    name: str, compute: Compute, trainable: bool, from_scratch: bool = False
) -> Transformer:
    """A policy or a reference model."""
    config, tensors = _checked(name, "lm", from_scratch)
    return _fill(_skeleton(config, lm_head=True), name, tensors, compute, trainable)


def load_scalar(
    name: str,
    compute: Compute,
    trainable: bool,
    new_head_ok: bool = False,
    from_scratch: bool = False,
) -> Transformer:
    """A reward model or a critic. With `new_head_ok`, a model without the head gets a zero one."""
    config, tensors = _checked(name, "any" if new_head_ok else "scalar", from_scratch)
    return _fill(_skeleton(config, lm_head=False), name, tensors, compute, trainable)


def fingerprint(name: str) -> str:
    """A digest of the architecture and of every weight, the same on any machine."""
    digest = hashlib.sha256(json.dumps(raw_config(name), sort_keys=True).encode())
    for key, stored in progress(f"Hashing {redact(name)}", sorted(_tensors(name).items())):
        content = stored.read().contiguous().flatten().view(torch.uint8).numpy()
        checksum = zlib.crc32(content.data)  # a cryptographic hash would hold up a 7B start
        digest.update(f"{key}{stored.shape}{checksum}".encode())
    return digest.hexdigest()[:16]


# What the files hold


def _tensors(name: str) -> _Tensors:
    """Empty if the model has no weights. Never by glob: other formats lie beside the shards."""
    files = ModelFiles(name)
    for single in ("model.safetensors", "pytorch_model.bin"):
        path = files.find(single)
        paths = [path] if path else _shards(files, f"{single}.index.json")
        if paths:
            break
    tensors: _Tensors = {}
    for path in paths:
        for stored in _list_safetensors(path) if path.suffix == ".safetensors" else _list_bin(path):
            key = stored.key.removeprefix("model.")
            module, _, leaf = key.rpartition(".")
            key = f"score.{leaf}" if module in _SCORE_MODULES else key
            if key in tensors:
                raise UsageError(
                    f"{path}: {stored.key} repeats {tensors[key].key} of "
                    f"{tensors[key].file.name}; keep only one of them"
                )
            if not key.endswith("rotary_emb.inv_freq"):  # old files hold this constant
                tensors[key] = stored
    return tensors


def _shards(files: ModelFiles, index_name: str) -> list[Path]:
    index = files.read_json(index_name)
    if index is None:
        return []
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UsageError(f"{files.name}/{index_name} has no weight_map; {_AGAIN}")
    paths = []
    for shard in sorted(set(map(str, weight_map.values()))):
        path = files.find(shard) if Path(shard).name == shard else None  # never outside the folder
        if path is None:
            raise UsageError(f"{files.name} lacks {shard}, which {index_name} lists; {_AGAIN}")
        paths.append(path)
    return paths


def _list_safetensors(path: Path) -> list[_Stored]:
    def read(key: str) -> Tensor:  # a mapping of its own, whose pages are freed with the tensor
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    try:
        with safe_open(path, "pt") as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (no dict)
            return [
                _Stored(path, key, tuple(part.get_shape()), part.get_dtype(), partial(read, key))
                for key, part in headers.items()
            ]
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is truncated or damaged ({error}); {_AGAIN}") from error


def _list_bin(path: Path) -> list[_Stored]:
    try:
        # Files from before torch 1.6 are not zip archives, and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged, or holds objects other than tensors, which could run code; "
            "use the model's safetensors release"
        ) from error
    except Exception as error:  # torch raises many classes for a damaged file
        raise UsageError(f"{path} is truncated or damaged; {_AGAIN}") from error
    if not isinstance(state, dict) or not all(isinstance(x, Tensor) for x in state.values()):
        raise UsageError(f"{path} is not a state dict; save the model with `save_pretrained`")
    return [
        _Stored(path, key, tuple(x.shape), str(x.dtype).removeprefix("torch."), x.detach)
        for key, x in state.items()
    ]


# Whether that fits the config


def _checked(name: str, head: str, from_scratch: bool) -> tuple[Config, _Tensors | None]:
    config = read_config(name)
    if from_scratch:
        return config, None
    tensors = _tensors(name)
    if not tensors:
        raise UsageError(
            f"{name} has no weights (model.safetensors, pytorch_model.bin or an index of shards); "
            "add them, or pass --from-scratch to start from random ones"
        )
    if head == "lm":
        _check_lm_head(name, config, tensors)
        tensors = {key: x for key, x in tensors.items() if not key.startswith("score.")}
    else:
        _check_scalar_head(name, tensors, required=head == "scalar")
    if config.tied and _EMBEDDING not in tensors and _LM_HEAD in tensors:
        tensors[_EMBEDDING] = tensors.pop(_LM_HEAD)
    _check_tensors(name, config, tensors)

    both = head == "lm" and config.tied and _LM_HEAD in tensors
    if both and not torch.equal(tensors[_LM_HEAD].read(), tensors[_EMBEDDING].read()):
        config = replace(config, tied=False)  # as transformers does
    return config, tensors


def _check_lm_head(name: str, config: Config, tensors: _Tensors) -> None:
    # A classifier's config may still say "tied", but its training has forgotten that head.
    classifier = any(x.key == _SCORE for x in tensors.values())
    if _LM_HEAD not in tensors and (classifier or not config.tied):
        raise UsageError(
            f"{name} has no lm_head.weight, so it cannot write text; give a causal language model"
        )


def _check_scalar_head(name: str, tensors: _Tensors, required: bool) -> None:
    if required and _SCORE not in tensors:
        raise UsageError(
            f"{name} has no trained reward head (score.weight), so its scores would be noise; "
            "give a sequence-classification model, or train one with rm.py"
        )
    score, bias = tensors.get(_SCORE), tensors.get("score.bias")
    if score and len(score.shape) == 2 and score.shape[0] != 1:
        raise UsageError(
            f"{name}: {score.key} has {score.shape[0]} labels; give a model with a single score"
        )
    if bias:
        raise UsageError(f"{name}: the scalar head has a bias, {bias.key}; give one without")


def _check_tensors(name: str, config: Config, tensors: _Tensors) -> None:
    shapes = {key: tuple(x.shape) for key, x in _skeleton(config, True).state_dict().items()}
    shapes[_SCORE] = (1, config.hidden_size)
    fix = "config.json and the weights must come from the same model"
    if missing := shapes.keys() - tensors.keys() - {_LM_HEAD, _SCORE}:
        raise UsageError(f"{name}: the weights lack {_some(missing)}; {fix}")
    if stray := [x.key for key, x in tensors.items() if key not in shapes]:
        raise UsageError(f"{name}: config.json has no place for {_some(stray)}; {fix}")
    for key, x in tensors.items():
        if x.dtype not in _FLOATS:
            raise UsageError(f"{x.file}: {x.key} is {x.dtype}; use the model's unquantised release")
        if x.shape != shapes[key]:
            raise UsageError(
                f"{x.file}: {x.key} has shape {list(x.shape)}, "
                f"but config.json implies {list(shapes[key])}; {fix}"
            )


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


# Building the model


class _SkipInit(TorchFunctionMode):
    """Even on the meta device, `nn.init` costs a second or two: it imports torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _skeleton(config: Config, lm_head: bool) -> Transformer:
    """A model with shapes but no memory, and one of the two heads."""
    with torch.device("meta"), _SkipInit():
        return Transformer(config, lm_head=lm_head, scalar_head=not lm_head)


def _fill(
    model: Transformer, name: str, tensors: _Tensors | None, compute: Compute, trainable: bool
) -> Transformer:
    """Give a skeleton its weights, one at a time: stored ones, or random ones for None."""
    raw = raw_config(name)
    for key, empty in list(model.named_parameters()):  # a tied head is not listed
        # Norms and the scalar head feed no matrix product, so rounding them would save nothing.
        exact = trainable or key == _SCORE or key.endswith("norm.weight")
        if key == _SCORE and key not in (tensors or {}):
            value = torch.zeros(empty.shape)
        else:
            value = _random(key, empty.shape, raw) if tensors is None else tensors[key].read()
        # Always a copy: a view of the file would change, or crash, when the file is overwritten.
        dtype = torch.float32 if exact else compute.torch_dtype
        weight = torch.empty(empty.shape, dtype=dtype, device=compute.torch_device).copy_(value)
        module, _, leaf = key.rpartition(".")
        setattr(model.get_submodule(module), leaf, nn.Parameter(weight, requires_grad=trainable))
    if model.lm_head is not None and model.config.tied:
        model.lm_head.weight = model.embed_tokens.weight
    elif model.lm_head is not None and raw.get("tie_word_embeddings"):
        notify(f"{name}: config.json ties the head to the embedding, but they differ; kept apart")
    return compute.apply(model)


def _random(key: str, shape: torch.Size, raw: dict[str, Any]) -> Tensor:
    """transformers' initial weights. Drawn on the CPU, so that a seed fixes them on any device."""
    if key.endswith("norm.weight"):
        return torch.ones(shape)
    if key.endswith(".bias"):
        return torch.zeros(shape)
    value = torch.empty(shape).normal_(std=raw.get("initializer_range") or 0.02)
    if key == _EMBEDDING and raw.get("pad_token_id") in range(len(value)):
        value[raw["pad_token_id"]] = 0
    return value
