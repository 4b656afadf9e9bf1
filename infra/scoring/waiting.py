"""How rewards wait: between tries, on an event loop, and beside the main thread."""

import asyncio
import functools
import re
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from infra.errors import notify_from_rank
from infra.scoring.guard import TimeLimit, guarded
from infra.storage.urls import HIDDEN, redact

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0  # seconds between tries; the pause doubles
_first_use = threading.Lock()  # or two threads could each make a loop


class Pending(Tensor):
    """Scores that are still being worked out. Whatever reads them waits for them first."""

    wait: Callable[[], Tensor]

    @classmethod
    def of(cls, scores: Tensor, fill: Callable[[], object]) -> "Pending":
        pending = scores.as_subclass(cls)
        pending.wait = lambda: (fill(), scores)[1]
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda scores: scores.wait(), (args, kwargs or {}))
        return func(*args, **kwargs)


def pause_after(attempt: int, tries: int, name: str, cause: str) -> None:
    """Tell of a failed try, counted from 1, that is not the last."""
    cause = re.sub(r"\w{1,16}://\S+", lambda url: redact(url[0], HIDDEN), cause)
    notify_from_rank(f"{name}, try {attempt} of {tries}: {cause}")
    pause = min(_FIRST_PAUSE * 2 ** min(attempt - 1, 32), _LONGEST_PAUSE)
    guarded(lambda: time.sleep(pause))


def in_background(work: Callable[[], _T]) -> Callable[[], _T]:
    """Start `work` now, and return the call that waits for it.

    Its thread is a daemon, unlike an executor's, so one that hangs cannot keep the process alive.
    """
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: guarded(future.result)


def awaited(awaitable: Awaitable[Any], seconds: float | None) -> Any:
    """Its value, or the exception that it raises. At the limit it is cancelled."""

    async def settle() -> Any:
        try:
            return await awaitable
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error

    with _first_use:
        future = asyncio.run_coroutine_threadsafe(settle(), _loop())
    if seconds and not wait([future], min(seconds, threading.TIMEOUT_MAX)).done:
        future.cancel()
        return TimeLimit(seconds)
    return future.result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One event loop for the run: clients and semaphores stay bound to the first that they meet."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # in a task; whoever awaits it gets that too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
