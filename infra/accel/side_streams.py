"""Give a GPU copies to make while it computes. A CPU runs the same code, one thing at a time."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class SideStreams:
    """Jobs take turns among `count` streams. `pending` has those not waited for, oldest first."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._streams = itertools.cycle([self._api.Stream(device) for _ in range(count)])
        self.pending: dict[Hashable, tuple[Any, list[Any]]] = {}

    @contextmanager
    def job(self, key: Hashable) -> Iterator[list[Any]]:
        """Runs after what the current stream has been given so far, and beside what follows.

        Put its tensors in the list: were they freed, the current stream could reuse their memory.
        """
        stream, held = next(self._streams), list[Any]()
        stream.wait_stream(self._api.current_stream(self._device))
        try:
            with self._api.stream(stream):
                yield held
        finally:
            self.pending[key] = stream.record_event(), held

    def wait(self, key: Hashable) -> list[Any]:
        """Have the current stream, but not the host, wait for a job. Returns the job's list."""
        done, held = self.pending.pop(key)
        self._api.current_stream(self._device).wait_event(done)
        return held

    def wait_for_all(self, but_newest: int = 0) -> None:
        while len(self.pending) > but_newest:
            self.wait(next(iter(self.pending)))
