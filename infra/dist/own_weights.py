"""Sum the gradients of the weights that every rank holds whole, at the end of a backward pass.

Those are a model's small weights, and a script's own, such as a module on a model's outputs. Each
gets the gradient of one process: the sum over the ranks if each ran its own micro-batch, and the
mean if all did the same work. A sharded model divides for that at its outputs; the rest, here.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infra.dist.dtensors import is_sharded
from infra.dist.ranks import world

_hooks: dict[Tensor, Any] = {}  # by each of the script's own, in the same order on all ranks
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


def leave_to_model(model: nn.Module, born_with: set[str], outputs: Iterable[Tensor]) -> None:
    """Give up a model's own weights, and those attached since that its forward pass has used."""
    held = {p: name for name, p in model.named_parameters() if p in _hooks} if _hooks else {}
    used = {p for _, leaves in walk_graph(outputs, "searched") for p in leaves} if held else ()
    for p in (p for p, name in held.items() if name in born_with or p in used):
        _hooks.pop(p).remove()


def walk_graph(outputs: Iterable[Tensor], mark: str) -> Iterator[tuple[Any, list[Tensor | None]]]:
    """Mark and yield each unmarked autograd node, with each input's leaf, or None."""
    nodes: list[Any] = [x.grad_fn for x in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and mark not in node.metadata and node.next_functions:
            node.metadata[mark] = True
            sources = [source for source, _ in node.next_functions]
            yield node, [getattr(source, "variable", None) for source in sources]
            nodes += sources


def enter_backward(dealt: bool, small: Iterable[Tensor] = ()) -> None:
    """A backward pass has reached one of the script's weights, or a model with these small ones."""
    global _dealt
    _dealt = dealt or (_dealt and bool(_earlier))
    new = {p: p.grad for p in (*_hooks, *small) if p not in _earlier}
    if new and not _earlier:  # after FSDP's own exchanges, whichever this rank has reached first
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(functools.partial(queue, _finish))
    for p, grad in new.items():
        _earlier[p], p.grad = grad, None


def _finish() -> None:
    copies = world.layout.tp if _dealt else world.size  # the ranks that did this very work
    reached = torch.tensor([p.grad is not None or p not in _hooks for p in _earlier]).int()
    if _hooks:
        torch.distributed.all_reduce(reached, group=world.group)
    grads: dict[torch.device, dict[Tensor, Tensor]] = defaultdict(dict)
    for p in itertools.compress(_earlier, reached.tolist()):
        grads[p.device][p] = torch.zeros_like(p) if p.grad is None else p.grad
    for own in grads.values():  # one exchange for each device
        wide = {p: g.to(torch.promote_types(p.dtype, torch.float32)) for p, g in own.items()}
        flat = torch.cat([(g / copies if p in _hooks else g).flatten() for p, g in wide.items()])
        torch.distributed.all_reduce(flat)
        for p, total in zip(own, flat.split([p.numel() for p in own]), strict=True):
            old, total = _earlier.pop(p), total.view_as(p)
            p.grad = own[p].copy_(total) if old is None else old.add_(total)
    for p in list(_earlier):  # which no rank has reached
        p.grad = _earlier.pop(p)
