"""Before a family's weights load, compare our packed paths with the family's own forward pass.

The check runs on a probe: every layer of the model, but narrow, random and in float32, and with
windows and soft caps small enough to matter in a few tokens. The real model could not show as much:
its window is longer than any quick check, and 16 bits would hide a small fault.
"""

import copy
import functools
import json
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from data import pack
from generate import Sampling, generate
from infra.errors import UsageError, require
from infra.hf.family_config import (
    FamilyConfig,
    cause,
    describe,
    family_config,
    shared,
    their_config,
    their_skeleton,
)
from infra.hf.family_model import FamilyModel
from model import tree_attention

_TOLERANCE = 1e-3  # of the largest logit
_SEEDS = 3  # rounding can tip a router between two experts, but not in every probe
_OPENING = list(range(3, 19))  # long enough to be shared
_PROMPTS = [[*_OPENING, 40], [*_OPENING, 41, 7], [50, 9]]


class _Differs(UsageError):
    pass


def checked_config(raw: dict[str, Any]) -> FamilyConfig:
    """The config of a model that we run exactly. Any other is refused."""
    return _checked_config(json.dumps(raw, sort_keys=True))


@functools.cache
def _checked_config(text: str) -> FamilyConfig:
    raw = json.loads(text)
    try:
        config = family_config(raw)
    except (AttributeError, ArithmeticError, LookupError, RuntimeError, TypeError) as error:
        raise UsageError(f"its sizes cannot be read ({cause(error)}); use another model") from error
    try:
        sizes = _check(config)
    except Exception as error:  # a family that does not fit may raise anything
        why = error if isinstance(error, UsageError) else f"a trial fails with {cause(error)}"
        raise UsageError(
            f"{config.kind} cannot be run exactly on a packed batch: {why}; use another model"
        ) from error
    # The fast paths are checked at one head size.
    baseline = config.baseline_attention or len(sizes) > 1
    return replace(config, head_dim=max(sizes), baseline_attention=baseline)


def _check(config: FamilyConfig) -> set[int]:
    """Returns the sizes of the attention heads."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for seed in range(_SEEDS):
            torch.default_generator.manual_seed(seed)
            try:
                return _compare(config)
            except _Differs as error:
                failure = error
    raise failure


def _narrowed(text: Any) -> Any:
    """Head sizes stay, since RoPE's settings depend on them."""
    heads, kv_heads = text.num_attention_heads, shared(text, "num_key_value_heads")
    changes: dict[str, Any] = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5}
    if "num_key_value_heads" in (text.per_layer_attributes or ()):
        changes["hidden_size"] = 64
    elif heads > 2:
        changes |= {"num_attention_heads": 2, "num_key_value_heads": 2 if kv_heads == heads else 1}
        changes["hidden_size"] = 2 * (text.hidden_size // heads)
    for key, value in text.to_dict().items():
        if re.search("intermediate|ffn|n_inner", key) and type(value) in (int, list):
            changes[key] = [8] * len(value) if isinstance(value, list) else min(value, 8)
        elif re.search("(window|window_size|attention_chunk_size)$", key) and type(value) is int:
            changes[key] = 5
        elif "vocab_size" in key:
            changes[key] = 64
        elif re.fullmatch("(pad|bos|eos)_token_id", key):
            changes[key] = 0
    for key, value in changes.items():
        if shared(text, key):
            setattr(text, key, value)
    return text


def _randomise(lm: nn.Module) -> None:
    """With activations of about unit size. The usual small weights would hide most faults."""
    drawn: dict[Tensor, nn.Parameter] = {}  # a tied weight stays so
    for module in lm.modules():
        for name, empty in module.named_parameters(recurse=False):
            if empty not in drawn:
                x = torch.randn(empty.shape)
                x = x * x.size(-1) ** -0.5 if x.ndim > 1 else 0.1 * x + ("bias" not in name)
                drawn[empty] = nn.Parameter(x)
            setattr(module, name, drawn[empty])


def _compare(config: FamilyConfig) -> set[int]:
    text = _narrowed(their_config(json.loads(config.source)))
    theirs = their_skeleton(text)
    _randomise(theirs)
    small = describe(text, json.loads(config.source), tied=False)
    twin = copy.deepcopy(theirs, {id(x): x for x in theirs.parameters()})  # on the same weights
    ours, sizes = FamilyModel(small, twin), list[int]()

    def watched(*args: Any) -> Any:
        attend = tree_attention(*args)

        def noting(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            sizes.append(q.size(2))
            return attend(layer, q, k, v)

        return noting

    states: list[Tensor] = []
    trunk = theirs.get_submodule(ours.trunk_path)
    trunk.register_forward_hook(lambda module, inputs, out: states.append(out[0][0]))

    def their_logits(tokens: list[int]) -> Tensor:
        return theirs(torch.tensor([tokens]), use_cache=False).logits[0]

    assert ours.lm_head is not None
    keys = [key for key in text.to_dict() if re.search("(?<!router_)logit|lm_head|output_mul", key)]
    what = f"its logits are more than its head gives{_see(keys)}; they differ"
    _require_near(their_logits(_OPENING), ours.lm_head(states[0] * small.logit_scale), what)

    responses = generate(ours, _PROMPTS, Sampling(max_new_tokens=4), group_size=2)
    logits = [their_logits(r.prompt + r.response)[len(r.prompt) - 1 : -1] for r in responses]
    expected, batch = torch.cat(logits), pack(responses)
    ours.tree_attention, ours.config = watched, replace(small, baseline_attention=False)
    found = ours(batch, with_logits=True).logits
    require(bool(sizes), "its attention cannot be replaced through transformers' interface")
    mixes = "it mixes tokens in some other way than by causal attention"
    _require_near(expected, found, f"{mixes}; on a small tree, its logits differ from its own")
    logp = expected.log_softmax(dim=1).gather(1, batch.targets[:, None])[:, 0]
    sampled = torch.cat([response.output.logp for response in responses])
    _require_near(logp, sampled, "with a KV cache, its log-probabilities differ from its own")
    return set(sizes)


def _see(keys: list[str]) -> str:
    return f" (see {', '.join(keys)})" if keys else ""


def _require_near(expected: Tensor, found: Tensor, what: str) -> None:
    error = (found - expected).abs().max()
    if not error <= _TOLERANCE * expected.abs().max():
        raise _Differs(f"{what} by {error:.2g}")
