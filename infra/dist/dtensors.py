"""One tensor that is spread over ranks (a DTensor). Each function takes a plain tensor too."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from infra.dist.ranks import world
from infra.errors import require


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")  # importing the class would slow down a single process


def local(x: Any) -> Tensor:
    """The part that this rank holds, perhaps empty: a view, so writing to it changes `x`."""
    return x.detach().to_local() if is_sharded(x) else x.detach()


def local_grad(p: Any) -> Tensor:
    """The gradient of `local(p)`. torch 2.11 replicates that of an unevenly split matrix."""
    if is_sharded(p) and p.grad.placements != p.placements:
        p.grad = p.grad.redistribute(placements=p.placements)
    return local(p.grad).contiguous()


def chunk(x: Tensor, dim: int, index: int, count: int) -> Tensor:
    """As `torch.chunk`, by which DTensors are cut, but with empty chunks at the end."""
    size = math.ceil(x.size(dim) / count)
    start = min(index * size, x.size(dim))
    return x.narrow(dim, start, min(size, x.size(dim) - start))


def _cuts(x: Any) -> list[tuple[Any, int]]:
    """(process group, dimension), in the order of cutting: FSDP cuts what --tp leaves."""
    placements = list(enumerate(x.placements)) if is_sharded(x) else []
    return [
        (x.device_mesh.get_group(i), p.dim) for i, p in placements[::-1] if not p.is_replicate()
    ]


def part_of(value: Tensor, x: Tensor) -> Tensor:
    """A view of the part of a whole `value` that this rank holds of `x`."""
    for group, dim in _cuts(x):
        value = chunk(value, dim, group.rank(), group.size())
    return value


def first_index(x: Tensor) -> int:
    """The place of `local(x)`'s first entry in the flattened `x`."""
    return int(part_of(torch.empty(x.shape, device="meta"), x).storage_offset())


def corner(x: Tensor) -> list[int]:
    """The index in `x` of `local(x)`'s first entry, if it has one."""
    first = first_index(x)
    return [first // math.prod(x.shape[d + 1 :]) % n if first else 0 for d, n in enumerate(x.shape)]


def sharded_like(x: Any, part: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor of this shape that is cut as `x` is, and of which this rank holds `part`."""
    if not is_sharded(x):
        return part
    from torch.distributed.tensor import DTensor

    # By way of the meta device, since `from_local` would copy a part on the host to the GPU.
    outline = torch.empty(shape, device="meta")
    layout = DTensor.from_local(
        part.to("meta"), x.device_mesh, x.placements, shape=outline.shape, stride=outline.stride()
    )
    return DTensor(part, layout._spec, requires_grad=False)


def whole(x: Any, dtype: torch.dtype | None = None, keep_tp: bool = False) -> Tensor:
    """All of it, on every rank's device. Unlike `full_tensor`, it also takes offloaded parts.

    With `keep_tp`, all of the part that --tp has cut for this rank.
    """
    if not is_sharded(x):
        return x

    def join(outline: Tensor, cuts: list[tuple[Any, int]]) -> Tensor:
        if not cuts:
            return local(x).to(x.device_mesh.device_type, dtype)
        (group, dim), *rest = cuts
        own = join(chunk(outline, dim, group.rank(), group.size()), rest)
        if keep_tp and len(cuts) == len(_cuts(x)):
            return own
        largest = chunk(outline, dim, 0, group.size())  # ranks must all send that much
        mine, parts = own.new_zeros(largest.shape), own.new_empty(group.size(), *largest.shape)
        mine.narrow(dim, 0, own.size(dim)).copy_(own)
        torch.distributed.all_gather(list(parts), mine, group)
        return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, outline.size(dim))

    return join(torch.empty(x.shape, device="meta"), _cuts(x)).contiguous()


@contextmanager
def lending(
    source: nn.Module,
    twin: nn.Module,
    dtype: torch.dtype | None = None,
    part: Callable[[str, Tensor], Tensor] | None = None,
) -> Iterator[None]:
    """For a while, give `twin` the weights of `source`, with the sharded ones whole in `dtype`.

    Or give it `part(name, weight)` of each.
    """
    lent: dict[int, Any] = {}  # a tied weight is gathered once
    before = []
    try:
        for name, p in list(source.named_parameters(remove_duplicate=False)):
            if id(p) not in lent:
                x = part(name, p) if part else whole(p, dtype if p.is_floating_point() else None)
                lent[id(p)] = p if x is p else nn.Parameter(x.detach(), False)
            path, _, leaf = name.rpartition(".")
            table = twin.get_submodule(path)._parameters
            before.append((table, leaf, table[leaf]))
            table[leaf] = lent[id(p)]
        yield
    finally:
        for table, leaf, old in before:
            table[leaf] = old


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The float32 norm of all elements on all ranks, with replicated ones counted once."""
    norms = [torch.linalg.vector_norm(local(x), dtype=torch.float32) for x in tensors]
    meshes = [x.device_mesh for x in tensors if hasattr(x, "device_mesh")]
    require(
        not world.unsummed,
        "with --replicate, gradients are complete only after the last of `micro_batches`; "
        "call backward() for each of them, and step the optimiser after the loop",
    )
    if not meshes:
        return nn.utils.get_total_norm(norms)
    ranks = torch.distributed.get_world_size()
    squares = torch.zeros((), dtype=torch.float64, device=meshes[0].device_type)
    for x, norm in zip(tensors, norms, strict=True):
        copies = ranks / math.prod(group.size() for group, _ in _cuts(x))
        squares += norm.double() ** 2 / copies
    torch.distributed.all_reduce(squares)
    return squares.sqrt().float()
