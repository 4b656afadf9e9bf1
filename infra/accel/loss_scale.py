"""Loss scaling for float16, in which small gradients would round to zero.

A script calls plain `backward()`. The gradient is multiplied where it enters a model, at its
outputs, and divided where it leaves, at each float32 weight. So `.grad` is the true gradient, and
a term of the loss that does not pass through the model needs no care.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from infra.dist import dtensors, own_weights

_GROW_AFTER = 100  # optimiser steps without an overflow, so probing for a higher scale costs 1%
_LARGEST = 2.0**20


def overflow_advice(model_dtype: torch.dtype) -> str:
    """To end a message about numbers that are not finite."""
    half = model_dtype == torch.float16
    return "; a model that overflows float16 needs --dtype float32" if half else ""


@dataclass
class LossScale:
    """Ranks agree on it, since all of them see the same gradient norm."""

    value: float = 2.0**10  # low enough that a short run loses none of its first steps
    clean_steps: int = 0

    def watch(self, model: nn.Module) -> None:
        model.register_forward_hook(self._scale_backward)

    def _scale_backward(self, model: nn.Module, args: Any, output: Iterable[Any]) -> None:
        outputs = [x for x in output if x.grad_fn and "scaled" not in x.grad_fn.metadata]
        for x in outputs:
            x.register_hook(functools.partial(_times, self.value))
        for node, leaves in own_weights.walk_graph(outputs, "scaled"):
            if any(weights := list(map(_is_whole_float32, leaves))):
                node.register_hook(functools.partial(_unscale, 1 / self.value, weights))

    def unscale_shards(self, parameters: Iterable[Tensor]) -> None:
        """Before a step. A sharded weight's gradient is still float16 when it leaves the model."""
        for p in parameters:
            if dtensors.is_sharded(p) and p.grad is not None:
                dtensors.local(p.grad).div_(self.value)

    def update(self, finite: bool) -> None:
        """After a step."""
        self.clean_steps = self.clean_steps + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, 1.0)
        elif self.clean_steps == _GROW_AFTER:
            self.value, self.clean_steps = min(2 * self.value, _LARGEST), 0


def _is_whole_float32(weight: Tensor | None) -> bool:
    return weight is not None and weight.dtype == torch.float32 and not dtensors.is_sharded(weight)


def _times(factor: float, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad * factor


def _unscale(factor: float, leaves: list[bool], grads: Any, _: Any) -> tuple[Tensor | None, ...]:
    return tuple(_times(factor, g) if leaf else g for g, leaf in zip(grads, leaves, strict=True))
