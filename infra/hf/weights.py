"""Check a Hugging Face checkpoint against its config, and load it into a `Transformer`."""

import copy
import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from infra.accel.compute import Compute
from infra.accel.lora import Lora, adapters, add_adapters, initial_weight, targeted
from infra.accel.quantize import Int8Linear, checked_product, make_int8, quantize
from infra.accel.rounding_cells import spread_in_cells
from infra.dist import dtensors, ranks
from infra.dist.matrices import matrix_test
from infra.errors import UsageError, notify, require
from infra.hf.adapter import find_adapter
from infra.hf.family_config import FamilyConfig
from infra.hf.family_model import FamilyModel
from infra.hf.family_tensors import family_skeleton, from_files, random_tensors
from infra.hf.model_config import raw_config, read_config
from infra.hf.tensor_files import Tensors, list_tensors, plain_key, some
from infra.storage.progress import progress
from infra.storage.urls import redact
from model import Config, Transformer

_EMBEDDING, _LM_HEAD, _SCORE = "embed_tokens.weight", "lm_head.weight", "score.weight"
_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}


def check_model(
    name: str, head: Literal["lm", "scalar", "any"], from_scratch: bool = False
) -> Config:
    """Refuse all that can be refused without loading the weights. "any" needs neither head."""
    return _checked(name, head, from_scratch)[0]


def check_targets(name: str, config: Config, lora: Lora) -> None:
    """Refuse --lora-targets that the model lacks, or that are not its adapter's."""
    skeleton = _skeleton(config, lm_head=False)
    chosen, adapter = targeted(skeleton, lora.targets), find_adapter(name)
    own = adapter.lora_for(_checked(name, "any")[1] or {}).targets if adapter else chosen
    if set(chosen) != set(own):
        raise UsageError(
            f"{redact(name)} goes on training its own targets, {some(own)}; "
            "leave out --lora-targets"
        )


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
    """A policy or a reference model. With `lora`, only adapters train; `int8` is for the rest.

    A PEFT adapter is loaded on its base, and takes the place of `lora`.
    """
    return _load(name, "lm", compute, trainable, from_scratch, lora, int8)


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
    head = "any" if new_head_ok else "scalar"
    return _load(name, head, compute, trainable, from_scratch, lora, int8)


def fingerprint(name: str) -> str:
    """A digest of the architecture and of every weight, the same on any machine."""
    digest = hashlib.sha256(json.dumps(raw_config(name), sort_keys=True).encode())
    if adapter := find_adapter(name):
        digest.update(repr(adapter.lora.scaling).encode())
    for key, stored in progress(f"Hashing {redact(name)}", sorted(_tensors(name).items())):
        content = stored.read().contiguous().flatten().view(torch.uint8).numpy()
        checksum = zlib.crc32(content.data)  # a cryptographic hash would hold up a 7B start
        digest.update(f"{key}{stored.shape}{checksum}".encode())
    return digest.hexdigest()[:16]


def _tensors(name: str) -> Tensors:
    """An adapter's scalar head takes the place of its base's."""
    if adapter := find_adapter(name):
        return list_tensors(adapter.base) | adapter.tensors()
    return list_tensors(name)


# Whether that fits the config


def _checked(
    name: str, head: str, from_scratch: bool = False, loading: bool = False
) -> tuple[Config, Tensors | None]:
    config, adapter, tp = read_config(name), find_adapter(name), ranks.world.layout.tp
    require(
        tp == 1 or not isinstance(config, FamilyConfig),
        f"--tp splits only the blocks of Llama, Mistral and Qwen, not those of {redact(name)}; "
        "leave it out, and the ranks shard the model with FSDP",
    )
    if config.num_kv_heads % tp:
        raise UsageError(
            f"--tp {tp} cannot split the {config.num_kv_heads} key/value heads of {redact(name)}; "
            "choose a --tp that divides them"
        )
    if from_scratch and adapter:
        raise UsageError(f"--from-scratch would drop the adapter {redact(name)}; leave it out")
    if from_scratch:
        return config, None
    base = adapter.base if adapter else name
    tensors, added = list_tensors(base), adapter.tensors() if adapter else {}
    if not tensors:
        raise UsageError(
            f"{base} has no weights (model.safetensors, pytorch_model.bin or an index of shards); "
            "add them, or pass --from-scratch to start from random ones"
        )
    if isinstance(config, FamilyConfig):
        tensors, unused = from_files(config, tensors)
        added, also_unused = from_files(config, added) if added else ({}, [])
        if loading and (unused := unused + also_unused):
            notify(
                f"{redact(name)}: only the text model is loaded and exported, which leaves out "
                f"{some(unused)}."
            )
    if adapter:
        adapter.check(added, _skeleton(config, lm_head=False), head == "lm")
    tensors |= added
    if head == "lm":
        _check_lm_head(base, config, tensors)
        tensors = {key: x for key, x in tensors.items() if not key.startswith("score.")}
    else:
        _check_scalar_head(name, tensors, required=head == "scalar")
    if config.tied and _EMBEDDING not in tensors and _LM_HEAD in tensors:
        tensors[_EMBEDDING] = tensors.pop(_LM_HEAD)
    full = {key: x for key, x in tensors.items() if key == _SCORE or key not in added}
    _check_tensors(base, config, full, head == "lm")

    both = head == "lm" and config.tied and _LM_HEAD in tensors
    if both and not torch.equal(tensors[_LM_HEAD].read(), tensors[_EMBEDDING].read()):
        config = replace(config, tied=False)  # as transformers does
    return config, tensors


def _check_lm_head(name: str, config: Config, tensors: Tensors) -> None:
    # A classifier's config may still say "tied", but its training has forgotten that head.
    classifier = any(plain_key(x.key) == _SCORE for x in tensors.values())
    if _LM_HEAD not in tensors and (classifier or not config.tied):
        raise UsageError(
            f"{name} has no lm_head.weight, so it cannot write text; give a causal language model"
        )


def _check_scalar_head(name: str, tensors: Tensors, required: bool) -> None:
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


def _check_tensors(name: str, config: Config, tensors: Tensors, as_lm: bool) -> None:
    state = _skeleton(config, True).state_dict()
    shapes = {key: tuple(x.shape) for key, x in state.items()}
    optional = {_LM_HEAD, _SCORE} | (set() if as_lm else {"lm_head.bias"})
    shapes[_SCORE] = (1, config.hidden_size)
    fix = "config.json and the weights must come from the same model"
    if missing := shapes.keys() - tensors.keys() - optional:
        raise UsageError(f"{name}: the weights lack {some(missing)}; {fix}")
    if stray := [x.key for key, x in tensors.items() if key not in shapes]:
        raise UsageError(f"{name}: config.json has no place for {some(stray)}; {fix}")
    for key, x in tensors.items():
        if x.dtype not in _FLOATS and (key == _SCORE or state[key].is_floating_point()):
            raise UsageError(f"{x.file}: {x.key} is {x.dtype}; use the model's unquantised release")
        if x.shape != shapes[key]:
            raise UsageError(
                f"{x.file}: {x.key} has shape {list(x.shape)}, "
                f"but config.json implies {list(shapes[key])}; {fix}"
            )


# Building the model


class _SkipInit(TorchFunctionMode):
    """Even on the meta device, `nn.init` costs a second or two: it imports torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _skeleton(config: Config, lm_head: bool) -> Transformer:
    """A model with shapes but no memory, and one of the two heads."""
    if isinstance(config, FamilyConfig):
        return family_skeleton(config, lm_head)
    with torch.device("meta"), _SkipInit():
        return Transformer(config, lm_head=lm_head, scalar_head=not lm_head)


def _load(
    name: str,
    head: str,
    compute: Compute,
    trainable: bool,
    from_scratch: bool,
    lora: Lora | None,
    int8: bool,
) -> Transformer:
    config, tensors = _checked(name, head, from_scratch, loading=True)
    if isinstance(config, FamilyConfig):
        tensors = tensors or random_tensors(config)
    if adapter := find_adapter(name):
        lora = adapter.lora_for(tensors or {})  # never merged: 16 bits would round it away
        notify(adapter.describe(trainable))
    model = _structure(_skeleton(config, head == "lm"), compute, trainable, lora, int8)
    if isinstance(model, FamilyModel):
        _note_differences(name, model, compute, trainable, int8)
    _fill(model, name, tensors, compute)
    for layer in adapters(model).values() if adapter and trainable else ():
        layer.keep_start()
    return model


def _note_differences(
    name: str, model: FamilyModel, compute: Compute, trains: bool, int8: bool
) -> None:
    """What was asked for, by a flag or by config.json, and does not reach this model."""
    config, has_code = model.config, raw_config(name).get("auto_map")
    name, raw = redact(name), json.loads(config.source)
    if has_code:
        notify(f"{name}: its own code (auto_map) is not run; transformers' {config.kind} is.")
    if compute.compile:
        notify(f"--compile has no effect on {name}, whose blocks are those of transformers.")
    if config.max_positions < raw.get("max_position_embeddings", 0):
        notify(f"{name} is limited to {config.max_positions} positions, since {config.limit}.")
    if trains and raw.get("output_router_logits"):
        notify(f"{name}: output_router_logits has no effect; there is no load-balancing loss.")
    if model.stacked and trains and adapters(model):
        notify(f"{name}: LoRA does not reach the experts, which stay frozen.")
    if model.stacked and (int8 or (trains and "rollout" in compute.quantize)):
        notify(f"{name}: --quantize does not reach the experts, which hold most weights.")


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
    is_matrix, is_family = matrix_test(model), isinstance(model, FamilyModel)
    for key, empty in list(model.named_parameters()):
        trains = trainable and (lora is None or key == _SCORE or ".lora_" in key)
        dtype = compute.torch_param_dtype if trains else compute.torch_dtype
        # Too small for rounding to save anything.
        if key == _SCORE or key.endswith("norm.weight") or (trains and empty.ndim == 1):
            dtype = torch.float32
        # A family's norms have any name, and its blocks may use a small weight in float32.
        if is_family and not (is_matrix(key) or ".lora_" in key or _is_scale(model, key)):
            dtype = torch.float32
        if empty.is_floating_point():
            weight = torch.empty(empty.shape, dtype=dtype, device="meta")
            _set(model, key, nn.Parameter(weight, requires_grad=trains))
    return model


def _fill(model: Transformer, name: str, tensors: Tensors | None, compute: Compute) -> Transformer:
    """Give a skeleton its weights, one at a time: stored ones, or random ones for None."""
    raw, is_matrix = raw_config(name), matrix_test(model)
    buffers = dict(model.named_buffers()) if isinstance(model, FamilyModel) else {}
    buffers |= {key: x.read() for key, x in (tensors or {}).items() if key in buffers}
    _put_buffers(model, buffers, compute)  # before a twin is copied
    if ranks.world.mesh is not None:
        _spread(model, compute)
        _put_buffers(model, buffers, compute)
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
    model: Transformer, tensors: Tensors | None, raw: dict[str, Any], compute: Compute
) -> Iterator[tuple[str, Tensor]]:
    """The whole value of each of a skeleton's weights."""
    # Adapters draw from a generator of their own, which leaves the run's random numbers alone.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for key, empty in list(model.named_parameters()):  # a tied head is not listed
        stored = key.replace(".base.", ".")
        if ".lora_" in key and key not in (tensors or {}):
            yield key, initial_weight(key, empty.shape, generator)
        elif key == _SCORE and key not in (tensors or {}):
            yield key, torch.zeros(empty.shape)
        elif not _is_scale(model, key):  # which comes with its weight
            value = _random(stored, empty.shape, raw) if tensors is None else tensors[stored].read()
            if empty.dtype == torch.int8:
                value, scale = quantize(value.to(compute.torch_device), compute.torch_dtype)
                yield key.removesuffix("weight") + "scale", scale
            yield key, value


def _is_scale(model: Transformer, key: str) -> bool:
    module, _, leaf = key.rpartition(".")
    return leaf == "scale" and isinstance(model.get_submodule(module), Int8Linear)


def _put_buffers(model: Transformer, buffers: dict[str, Tensor], compute: Compute) -> None:
    for key, value in buffers.items():
        module, _, leaf = key.rpartition(".")
        own = value.to(compute.load_device(key), model.get_buffer(key).dtype, copy=True)
        setattr(model.get_submodule(module), leaf, own)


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
