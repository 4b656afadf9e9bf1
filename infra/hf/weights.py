"""Check a Hugging Face checkpoint against its config, and load it into a `Transformer`."""

import copy
import hashlib
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from infra.accel.compute import Compute
from infra.accel.lora import Lora, add_adapters, initial_weight
from infra.accel.quantize import checked_product, make_int8, quantize
from infra.accel.rounding_cells import spread_in_cells
from infra.dist import dtensors, ranks
from infra.dist.matrices import is_matrix
from infra.errors import UsageError, notify
from infra.hf.model_config import raw_config, read_config
from infra.storage.model_files import ModelFiles
from infra.storage.progress import progress
from infra.storage.urls import redact
from model import Config, Transformer

_EMBEDDING, _LM_HEAD, _SCORE = "embed_tokens.weight", "lm_head.weight", "score.weight"
# What other trainers call the scalar head.
_SCORE_MODULES = ("score", "value_head", "v_head", "v_head.summary")
_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_AGAIN = "download or copy the model again"
_MAPPED_BYTES = 2**26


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
    name: str,
    compute: Compute,
    trainable: bool,
    from_scratch: bool = False,
    *,
    lora: Lora | None = None,
    int8: bool = False,
) -> Transformer:
    """A policy or a reference model. With `lora`, only adapters train; `int8` is for the rest."""
    config, tensors = _checked(name, "lm", from_scratch)
    model = _structure(_skeleton(config, lm_head=True), compute, trainable, lora, int8)
    return _fill(model, name, tensors, compute)


def load_scalar(
    name: str,
    compute: Compute,
    trainable: bool,
    new_head_ok: bool = False,
    from_scratch: bool = False,
    *,
    lora: Lora | None = None,
    int8: bool = False,
) -> Transformer:
    """A reward model or a critic. With `new_head_ok`, a model without the head gets a zero one."""
    config, tensors = _checked(name, "any" if new_head_ok else "scalar", from_scratch)
    model = _structure(_skeleton(config, lm_head=False), compute, trainable, lora, int8)
    return _fill(model, name, tensors, compute)


def fingerprint(name: str) -> str:
    """A digest of the architecture and of every weight, the same on any machine."""
    digest = hashlib.sha256(json.dumps(raw_config(name), sort_keys=True).encode())
    for key, stored in progress(f"Hashing {redact(name)}", sorted(_tensors(name).items())):
        content = stored.read().contiguous().flatten().view(torch.uint8).numpy()
        checksum = zlib.crc32(content.data)  # a cryptographic hash would hold up a 7B start
        digest.update(f"{key}{stored.shape}{checksum}".encode())
    return digest.hexdigest()[:16]


# What the files hold


@ranks.one_per_node_first()  # it may download them
def _tensors(name: str) -> _Tensors:
    """Empty if the model has no weights. Never by glob: other formats lie beside the shards."""
    files = ModelFiles(name)
    for single in ("model.safetensors", "pytorch_model.bin"):
        path = files.find(single)
        paths = [path] if path else _shards(files, f"{single}.index.json")
        if paths:
            break
    tensors: _Tensors = {}
    bins = _BinFiles()
    for path in paths:
        list_file = _list_safetensors if path.suffix == ".safetensors" else bins.stored
        for stored in list_file(path):
            key = _uncompiled(stored.key).removeprefix("model.")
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


def _uncompiled(key: str) -> str:
    """torch.compile puts its wrapper's name into the keys of a model, or of each of its blocks."""
    return key.replace("_orig_mod.", "")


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


def _list_safetensors(path: Path) -> Iterator[_Stored]:
    def read(key: str) -> Tensor:  # a mapping of its own, whose pages are freed with the tensor
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (no dict)
                x = file.get_slice(key)
                yield _Stored(path, key, tuple(x.get_shape()), x.get_dtype(), partial(read, key))
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is truncated or damaged ({error}); {_AGAIN}") from error


class _BinFiles:
    """Holds one .bin file at a time. Pages once read stay with a mapping, so it is renewed."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._state: dict[str, Tensor] = {}
        self._bytes_read = 0

    def stored(self, path: Path) -> Iterator[_Stored]:
        self._open(path)
        for key, x in self._state.items():
            dtype = str(x.dtype).removeprefix("torch.")
            yield _Stored(path, key, tuple(x.shape), dtype, partial(self._read, path, key))

    def _read(self, path: Path, key: str) -> Tensor:
        if path != self._path or (self._bytes_read > _MAPPED_BYTES and zipfile.is_zipfile(path)):
            self._open(path)
        self._bytes_read += self._state[key].nbytes
        return self._state[key].detach()

    def _open(self, path: Path) -> None:
        self._state = {}  # first, or there would be two
        self._path, self._state, self._bytes_read = path, _load_bin(path), 0


def _load_bin(path: Path) -> dict[str, Tensor]:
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
    return state


# Whether that fits the config


def _checked(name: str, head: str, from_scratch: bool) -> tuple[Config, _Tensors | None]:
    config, tp = read_config(name), ranks.world.layout.tp
    if config.num_kv_heads % tp:
        raise UsageError(
            f"--tp {tp} cannot split the {config.num_kv_heads} key/value heads of {redact(name)}; "
            "choose a --tp that divides them"
        )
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
    classifier = any(_uncompiled(x.key) == _SCORE for x in tensors.values())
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


def _structure(
    model: Transformer, compute: Compute, trainable: bool, lora: Lora | None, int8: bool
) -> Transformer:
    """Give a skeleton its final layers, and each weight its type and whether it trains."""
    assert not (int8 and trainable and lora is None), "int8 weights cannot train"
    if int8:
        product = checked_product(compute.kernels, compute.torch_device, compute.torch_dtype)
        make_int8(model, compute.torch_dtype, product)
    if lora:
        with torch.device("meta"), _SkipInit():
            add_adapters(model, lora)
    for key, empty in list(model.named_parameters()):
        trains = trainable and (lora is None or key == _SCORE or ".lora_" in key)
        dtype = compute.torch_param_dtype if trains else compute.torch_dtype
        # Too small for rounding to save anything.
        if key == _SCORE or key.endswith("norm.weight") or (trains and empty.ndim == 1):
            dtype = torch.float32
        if empty.is_floating_point():
            weight = torch.empty(empty.shape, dtype=dtype, device="meta")
            _set(model, key, nn.Parameter(weight, requires_grad=trains))
    return model


def _fill(model: Transformer, name: str, tensors: _Tensors | None, compute: Compute) -> Transformer:
    """Give a skeleton its weights, one at a time: stored ones, or random ones for None."""
    raw = raw_config(name)
    if ranks.world.mesh is not None:
        _spread(model, compute)
    for key, value in _values(model, tensors, raw, compute):
        _put(model, key, value, compute.load_device(key))
        weight, dtype = model.get_parameter(key), compute.torch_dtype
        is_rounded = weight.requires_grad and is_matrix(key) and weight.dtype != dtype
        if is_rounded and tensors is not None:
            spread_in_cells(key, weight, dtype, compute.torch_device)
    if model.lm_head is not None and not model.config.tied and raw.get("tie_word_embeddings"):
        notify(f"{name}: config.json ties the head to the embedding, but they differ; kept apart")
    if ranks.world.mesh is None:
        return compute.apply(model)
    ranks.gather(None)  # GPUs would not wait as long for a rank with a slow disk
    return model


def _spread(model: Transformer, compute: Compute) -> None:
    """Shard a skeleton, and give it memory for this rank's parts only."""
    from infra.dist.fsdp import shard

    assert ranks.world.mesh is not None
    vars(model)["whole_twin"] = compute.apply(copy.deepcopy(model))
    offload = "parameters" in compute.offload
    shard(compute.apply(model), ranks.world.mesh, ranks.world.layout.sequence_parallel, offload)
    model.to_empty(device="cpu" if offload else compute.torch_device)


def _values(
    model: Transformer, tensors: _Tensors | None, raw: dict[str, Any], compute: Compute
) -> Iterator[tuple[str, Tensor]]:
    """The whole value of each of a skeleton's weights."""
    # Adapters draw from a generator of their own, which leaves the run's random numbers alone.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for key, empty in list(model.named_parameters()):  # a tied head is not listed
        stored = key.replace(".base.", ".")
        if ".lora_" in key:
            yield key, initial_weight(key, empty.shape, generator)
        elif key == _SCORE and key not in (tensors or {}):
            yield key, torch.zeros(empty.shape)
        elif not key.endswith(".scale"):  # which comes with its weight
            value = _random(stored, empty.shape, raw) if tensors is None else tensors[stored].read()
            if empty.dtype == torch.int8:
                value, scale = quantize(value.to(compute.torch_device), compute.torch_dtype)
                yield key.removesuffix("weight") + "scale", scale
            yield key, value


def _put(model: Transformer, key: str, value: Tensor, device: torch.device) -> None:
    """Always a copy: a view of the file would change, or crash, when the file is overwritten."""
    empty = model.get_parameter(key)
    if dtensors.is_sharded(empty):  # of a mapped file, only this part is read
        dtensors.local(empty).copy_(dtensors.part_of(value, empty))
        return
    weight = torch.empty(empty.shape, dtype=empty.dtype, device=device).copy_(value)
    _set(model, key, nn.Parameter(weight, empty.requires_grad))


def _set(model: Transformer, key: str, parameter: nn.Parameter) -> None:
    module, _, leaf = key.rpartition(".")
    setattr(model.get_submodule(module), leaf, parameter)
    if key == _EMBEDDING and model.lm_head is not None and model.config.tied:
        model.lm_head.weight = parameter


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
