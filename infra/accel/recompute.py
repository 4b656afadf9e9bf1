"""`--activation-checkpointing`: a block keeps only its input, and runs again during backward."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from model import Block, Transformer


def recompute_blocks(model: Transformer) -> None:
    """No module is wrapped, so parameters keep their names, and FSDP's hooks stay outside."""
    if not any(p.requires_grad for p in model.parameters()):
        return  # a method is a cycle, which would keep a dropped reference model in memory
    for block in model.layers:
        forward: Any = block.forward
        block.forward = MethodType(functools.partial(_forward, forward.__func__), block)


def _forward(forward: Callable[..., Tensor], block: Block, *inputs: Any, **named: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(block, *inputs, **named)
    # The second run draws the same random numbers, in case an edit has added dropout.
    x = checkpoint(forward, block, *inputs, use_reentrant=False, preserve_rng_state=True, **named)
    torch.clear_autocast_cache()  # it would hold every block's bfloat16 weights to the pass's end
    return x
