"""`--compile`: torch.compile for each block, once for all layers and lengths.

A block is two graphs, with attention between them. Only attention depends on the segments of a
batch, and on a GPU it is already one kernel.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from generate import KVCache
from model import Attend, Block, Transformer


def compile_blocks(model: Transformer) -> None:
    """No module is wrapped, so parameters keep their names."""
    for block in model.layers:
        block.forward = MethodType(_forward, block)


def compile_for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Sizes are constants, but for those marked with `vary`."""
    return torch.compile(function, dynamic=False)


def vary(x: Tensor, *dims: int) -> Tensor:
    """Mark the sizes of `x` that change from call to call."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


@functools.cache
def _halves() -> list[Callable[..., Any]]:
    return [
        compile_for_any_length(half) for half in (Block.before_attention, Block.after_attention)
    ]


def _forward(block: Block, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
    # Compiled code lacks autocast's cache, so generation would cast every weight for every token.
    if isinstance(getattr(attend, "__self__", None), KVCache):
        return Block.forward(block, x, cos, sin, attend)
    before, after = _halves()
    q, k, v = before(block, vary(x, 0), vary(cos, 0), vary(sin, 0))
    return after(block, x, vary(attend(block.layer, q, k, v).flatten(1).contiguous(), 0))
