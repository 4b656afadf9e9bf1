"""Host memory for a GPU's tensors, and the copies between the two.

What lies on the host is known by its storage and not by its device, and a move is always a copy.
So all of offloading also runs with a CPU in the GPU's place, as tests and `bench.memory` do.
"""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGN, _MAX_SLAB = 512, 2**30
_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_cutting = threading.Lock()  # autograd calls from the host's thread and from the GPU's


def is_apart_from(device: torch.device) -> bool:
    """Whether the host's memory is other than the device's."""
    return device.type != "cpu"


def on_host(x: Tensor) -> bool:
    return x.untyped_storage() in _storages


def empty(shape: Sequence[int], dtype: torch.dtype, pinned: bool = False) -> Tensor:
    x = torch.empty(shape, dtype=dtype, pin_memory=pinned and torch.cuda.is_available())
    _storages.add(x.untyped_storage())
    return x


def fetch(x: Tensor, device: torch.device) -> Tensor:
    """`x` on the device: itself if it is there, or else a copy."""
    away = on_host(x) or x.device.type != device.type
    return x.to(device, non_blocking=True, copy=True) if away else x


class PinnedPool:
    """Cuts tensors from slabs, since torch rounds each pinned allocation up to a power of two."""

    def __init__(self) -> None:
        self._rests: list[Tensor] = []  # the unused end of each slab
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        room = max(1, -(-size // _ALIGN)) * _ALIGN
        with _cutting:
            i = next((i for i, rest in enumerate(self._rests) if len(rest) >= room), -1)
            if i < 0:  # slabs grow with the pool, so that the last one's rest stays a small share
                wanted = max(room, min(self._used // 8, _MAX_SLAB))
                slab = empty([1 << (wanted - 1).bit_length()], torch.uint8, pinned=True)
                self._rests.append(slab)
            part, self._rests[i] = self._rests[i][:size], self._rests[i][room:]
            self._used += room
        return part.view(dtype).view(shape).data  # with a version counter of its own
