"""Run torch code without computing its large tensors, and count the memory that they would take.

torch's own fake tensors have no values at all, but a script reads lengths, token ids and losses.
So small tensors stay real here. A large one is fake: it has its shape and an allocation whose pages
are never touched, and an operation that reads it only has its output's shape worked out.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from infra.accel import host

_SMALL = 2**18  # bytes
_GRAIN = 512  # to which CUDA's allocator rounds up
_aten = torch.ops.aten
_UNSET = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_UNSET.add(_aten.linalg_vector_norm)  # a made-up gradient may overflow, which would skip the step
_REAL = {_aten._local_scalar_dense, _aten.set_, _aten.resize_, _aten.equal}


def _is_fake(x: Tensor) -> bool:
    return x.dtype not in (torch.int64, torch.int32) and x.untyped_storage().nbytes() > _SMALL


def _on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def _unknown(like: Tensor) -> Tensor:
    """Stands for a result. If it will be read, it holds what is a valid divisor, flag or index."""
    x = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return x if _is_fake(x) else x.fill_(x.is_floating_point() or x.dtype == torch.bool)


class FakeTensors(TorchDispatchMode):
    """`held` and `peak` are bytes by place: "device", or "host" for what is offloaded."""

    def __init__(self) -> None:
        super().__init__()
        self.held: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self.copied = 0  # bytes between the two places
        self._place = "device"
        self._storages: dict[int, tuple[str, int]] = {}
        self._shapes: dict[Any, Any] = {}  # an operation's outputs, by the shapes of its inputs

    @contextmanager
    def counting(self) -> Iterator[None]:
        empty, resize = host.empty, torch.UntypedStorage.resize_

        def on_host(*args: Any, **kwargs: Any) -> Tensor:
            self._place = "host"
            x = empty(*args, **kwargs)
            self._place = "device"
            return x

        def resized(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP frees weights
            resize(storage, size)
            self._count(storage)

        with (
            mock.patch.object(host, "empty", on_host),
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            self,
        ):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:  # a DTensor comes back as operations on its parts
            return NotImplemented if hasattr(types[0], "device_mesh") else op(*args, **kwargs or {})
        if op.is_view and op.overloadpacket is not _aten.lift_fresh:
            return op(*args, **kwargs or {})
        result = self._run(op, args, kwargs or {})
        for x in tree_leaves(result):
            if type(x) is Tensor and x.is_cpu:
                self._count(x.untyped_storage())
        if op.overloadpacket in (_aten.copy_, _aten._to_copy):
            source = args[op.overloadpacket is _aten.copy_]
            self.copied += source.nbytes * (host.on_host(source) != host.on_host(result))
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        elsewhere = any(x.is_meta for x in tensors) or str(kwargs.get("device")) == "meta"
        if elsewhere or op.is_view or op.overloadpacket in _REAL or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.namespace == "c10d" and any(map(_is_fake, tensors)):  # only its handle is used
            return op(*tree_map_only(Tensor, lambda x: x.new_empty(0), args), **kwargs)
        creates = op.overloadpacket in _UNSET or ("device" in kwargs and not tensors)
        if not creates and not any(map(_is_fake, tensors)):
            return op(*args, **kwargs)
        schema = op._schema
        if schema.is_mutable and all(x.alias_info for x in schema.returns):  # it writes in place
            return (kwargs["out"] if "out" in kwargs else args[0]) if schema.returns else None

        key = op, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if key not in self._shapes:
            try:
                self._shapes[key] = op(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
            except (RuntimeError, NotImplementedError):  # its shape depends on values
                return op(*args, **kwargs)
        shapes = self._shapes[key]
        if creates and op.overloadpacket not in _UNSET and not _is_fake(shapes):
            return op(*args, **kwargs)
        return tree_map_only(Tensor, _unknown, shapes)

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), -(-storage.nbytes() // _GRAIN) * _GRAIN
        if key not in self._storages:
            weakref.finalize(storage, self._forget, key).atexit = False
        place, before = self._storages.get(key, (self._place, 0))
        self._storages[key] = place, size
        self.held[place] += size - before
        self.peak[place] = max(self.peak[place], self.held[place])

    def _forget(self, key: int) -> None:
        place, size = self._storages.pop(key)
        self.held[place] -= size
