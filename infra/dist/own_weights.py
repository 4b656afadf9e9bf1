"""Weights that a script trains beside its models, such as a module on a model's outputs.

Every rank holds them whole. After each backward pass their gradient is that of one process: the
sum over the ranks if each ran its own micro-batch, and the mean if all did the same work.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from infra.dist.dtensors import is_sharded
from infra.dist.ranks import world

_hooks: dict[Tensor, Any] = {}  # by weight, in the same order on all ranks
_earlier: dict[Tensor, Tensor | None] = {}  # during a backward pass, the gradients before it
_dealt = False  # that pass is of a batch that not all ranks run


def sum_gradients(weights: Iterable[Tensor]) -> None:
    """From now on. Those that turn out to be inside a sharded model are left to it."""
    for p in weights if world.mesh is not None else ():
        if p.is_floating_point() and not is_sharded(p) and p not in _hooks:
            trains = p.requires_grad  # a frozen one takes no hook, but may be unfrozen later
            p.requires_grad_()
            _hooks[p] = p.register_hook(lambda grad: enter_backward(world.dealing > 0))
            p.requires_grad_(trains)


def is_own(p: Tensor) -> bool:
    return p in _hooks


def leave_to_model(model: nn.Module, born_with: set[str], outputs: Iterable[Tensor]) -> None:
    """Give up a model's own weights, and those attached since that its forward pass has used."""
    weights = dict(model.named_parameters()) if _hooks else {}
    for name in born_with & weights.keys():
        _give_up(weights[name])
    attached = {p for p in weights.values() if p in _hooks}
    nodes: list[Any] = [x.grad_fn for x in outputs]
    seen = {None}
    while nodes and attached:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if (p := getattr(node, "variable", None)) in attached:
                attached.remove(p)
                _give_up(p)
            nodes += [source for source, _ in node.next_functions]


def _give_up(p: Tensor) -> None:
    if p in _hooks:
        _hooks.pop(p).remove()


def enter_backward(dealt: bool) -> None:
    """A backward pass has reached one of the weights, or a model."""
    global _dealt
    if _hooks and not _earlier:
        _dealt = False
        for p in _hooks:
            _earlier[p], p.grad = p.grad, None
        # After the models' own exchanges, whichever this rank has reached first.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(functools.partial(queue, _finish))
    _dealt |= dealt


def _finish() -> None:
    copies = world.layout.tp if _dealt else world.size  # the ranks that did this very work
    reached = torch.tensor([p.grad is not None for p in _earlier], dtype=torch.int32)
    torch.distributed.all_reduce(reached, group=world.group)
    for (p, old), anywhere in zip(_earlier.items(), reached.tolist(), strict=True):
        if not anywhere:
            p.grad = old
            continue
        grad = torch.zeros_like(p) if p.grad is None else p.grad
        total = grad.to(torch.promote_types(p.dtype, torch.float32)).contiguous() / copies
        torch.distributed.all_reduce(total)
        p.grad = grad.copy_(total) if old is None else old.add_(total)
    _earlier.clear()
