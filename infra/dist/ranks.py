"""The processes that torchrun starts: which one this is, and how they decide things together.

Every rank runs the whole script, with the same flags, data and random numbers. Functions here
that involve others must be called by all ranks, in the same order. In a single process each does
the obvious thing, and nothing of torch.distributed is used.
"""

from __future__ import annotations

import functools
import os
import time
import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from infra import errors
from infra.dist.watchdog import Watchdog
from infra.errors import UsageError, require
from infra.flags import Size
from infra.moved import find_name
from infra.storage import atomic

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store
    from torch.distributed.device_mesh import DeviceMesh

__getattr__ = functools.partial(find_name, __name__)
_T = TypeVar("_T")
_PATIENCE = timedelta(days=1)  # for a rank that downloads or uploads; the watchdog sees a dead one
_START_SECONDS = 30 * 60  # for all ranks to start: as long as torch waits for its store


@dataclass(frozen=True)
class ParallelArgs:
    """Under torchrun, how models are spread over the ranks. By default, sharded over all."""

    replicate: Size = 1  # Copies of each sharded model; one per node keeps weights off the network.
    tp: Size = 1  # Ranks that split each matrix product and the vocabulary (tensor parallelism).
    sequence_parallel: bool = False  # Between the products, those ranks split the tokens too.

    def __post_init__(self) -> None:
        require(self.tp > 1 or not self.sequence_parallel, "--sequence-parallel needs --tp")


@dataclass
class _World:
    rank: int = 0
    size: int = 1
    group: ProcessGroup | None = None  # for small things on the host
    watchdog: Watchdog | None = None
    mesh: DeviceMesh | None = None  # [replicate, shard, tp]
    layout: ParallelArgs = ParallelArgs()
    shared_failure: BaseException | None = None  # the last one that `each` told all ranks of
    unsummed: set[int] = field(default_factory=set)  # models whose replicas await the last pass
    dealing: int = 0  # loops over `micro_batches` under way: there, ranks run different rows


world = _World()


class PeerFailed(Exception):
    """Another rank has failed, and will say why."""


def join(even_alone: bool = False) -> None:
    """Meet the other ranks, if there are any. A process group that already exists is adopted.

    `even_alone` makes a job of one rank go the way of many, so that one GPU can check it.
    """
    if world.group is not None or not torch.distributed.is_available():
        return
    dist, store = torch.distributed, None
    if not dist.is_initialized():
        if "RANK" not in os.environ or (
            os.environ.get("WORLD_SIZE", "1") == "1" and not even_alone
        ):
            return
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_this_start(store, rank, size), store)
        gpus = torch.cuda.is_available() and dist.is_nccl_available()
        backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    world.rank, world.size = dist.get_rank(), dist.get_world_size()
    fake = dist.get_backend() == "fake"
    world.group = dist.group.WORLD if fake else dist.new_group(backend="gloo", timeout=_PATIENCE)
    world.watchdog = Watchdog(store) if store else None
    errors.quiet, errors.rank, errors.store = world.rank > 0, world.rank, store


def _name_this_start(store: Store, rank: int, size: int) -> str:
    """A name that all ranks share, and that no earlier start had.

    torchrun keeps its store when it restarts the ranks, and each node counts restarts in its own
    way. A key of a fixed name may be stale, so each rank takes a new ticket, which rank 0 answers.
    """
    if rank > 0:
        name = store.get(f"ticket-{store.add('tickets', 1)}").decode()
        store.add(f"{name}-answered", 1)
        return name
    name, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + _START_SECONDS
    while missing := size - 1 - store.add(f"{name}-answered", 0):
        require(
            time.monotonic() < deadline,
            f"{missing} of {size} ranks have not started; see the output of the other nodes",
        )
        for _ in range(answered, store.add("tickets", 0)):
            answered += 1
            store.set(f"ticket-{answered}", name)
        time.sleep(0.01)
    return name


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", world.rank))


def describe(device: torch.device) -> str:
    if world.mesh is None:
        return str(device)
    replicas, shards, tp = world.mesh.shape
    return f"{world.size} {device} ranks (replicate {replicas} x shard {shards} x tp {tp})"


def leave() -> None:
    """The run has ended well."""
    if world.watchdog:
        gather(None)
        world.watchdog.stop()
        torch.distributed.destroy_process_group()
        vars(world).update(vars(_World()))


def gather(value: _T) -> list[_T]:
    """Every rank's value, in order. For small objects, and tensors on the host."""
    if world.size == 1:
        return [value]
    values: list[Any] = [None] * world.size
    torch.distributed.all_gather_object(values, value, world.group)
    return values


def each(work: Callable[[], _T], together: int = 1) -> list[_T]:
    """Gather the results of work that needs no other rank. If it fails on one, all raise.

    Or of work that each `together` neighbours do as one, with one result for them.
    """
    if world.size == 1:
        return [work()]
    result: Any = None
    failure: Exception | None = None
    try:
        with _alone():
            result = work()
    except Exception as error:
        if together > 1 and not isinstance(error, UsageError):  # which is the same for them all
            raise  # its neighbours wait for it in an exchange, and would never come here
        failure = error
    results, failed = zip(*gather((result, failure is not None)), strict=True)
    if any(failed):
        world.shared_failure = failure or PeerFailed()
        raise world.shared_failure
    return list(results[::together])


def first(work: Callable[..., _T], *args: Any) -> _T:
    """Rank 0 does the work, and all get its result or its failure."""
    leads = world.rank == 0
    results: list[Any] = each(lambda: work(*args) if leads else None)
    return results[0]


@contextmanager
def one_per_node_first() -> Iterator[None]:
    """For a block that fills a cache: the other ranks run it afterwards, and find it full."""
    if local_rank() > 0:
        gather(None)
    with _alone():
        yield
    if local_rank() == 0:
        gather(None)


@contextmanager
def _alone() -> Iterator[None]:
    """Whatever runs inside, such as a reward function with a model, sees a single process."""
    everyone = dict(vars(world))
    vars(world).update(vars(_World()))
    try:
        yield
    finally:
        vars(world).update(everyone)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """`atomic.replacing`, with one scratch path for all ranks."""
    with ExitStack() as stack:
        yield first(stack.enter_context, atomic.replacing(target))
        first(stack.close)


def my_run(costs: Sequence[int], together: int = 1) -> range:
    """Cut items into a run for each `together` ranks, of about equal cost. Returns this rank's."""
    total, count, mine = sum(costs), world.size // together, world.rank // together
    middles = (2 * end - cost for end, cost in zip(accumulate(costs), costs, strict=True))
    owners = [middle * count // (2 * total) for middle in middles]
    return range(bisect_left(owners, mine), bisect_left(owners, mine + 1))


def require_same(values: dict[str, Any], fix: str) -> None:
    """Ranks that disagreed would train on nonsense, or wait for each other."""
    everyone = gather(values)
    for rank, theirs in enumerate(everyone[1:], start=1):
        for name, value in everyone[0].items():
            require(theirs.get(name) == value, f"{name} differs on ranks 0 and {rank}; {fix}")


def all_stopped_by(error: BaseException) -> bool:
    """Whether all ranks are on their way out together, and so can still save a checkpoint."""
    if world.size == 1:
        return True
    # Other errors may strike in the middle of a pass, where GPUs would wait for each other.
    orderly = isinstance(error, UsageError | KeyboardInterrupt) or error is world.shared_failure
    return orderly and (world.watchdog is None or world.watchdog.all_arrive())
