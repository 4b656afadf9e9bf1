"""SIGTERM and Ctrl-C as an exception, so that a run can save on its way out."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_BOTH = signal.SIGINT, signal.SIGTERM
_in_force: list[ExitStack] = []
_forking = threading.local()


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C."""

    def __init__(self, number: int) -> None:
        self.signal = number


@contextmanager
def handling(handler: Callable[[int, object], None]) -> Iterator[Callable[[], int]]:
    """Send both signals to `handler` for a while. Only the main thread can.

    A handler waits while that thread is in compiled code. So this also yields a function that tells
    any thread which of the two has arrived, or 0.
    """
    reader, writer = socket.socketpair()
    seen: set[int] = set()

    def arrived() -> int:
        with suppress(OSError):  # nothing is there, or the block has ended
            seen.update(reader.recv(4096))
        return max((number for number in _BOTH if number in seen), default=0)

    with ExitStack() as stack:
        for end in reader, writer:
            stack.enter_context(end).setblocking(False)
        if threading.current_thread() is threading.main_thread():
            _in_force.append(stack)
            stack.callback(_in_force.pop)
            earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, earlier)
            for number in _BOTH:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield arrived


def _hold() -> None:
    """Python would drop a signal that reached a new child before its handlers were put back."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BOTH)


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A reward's worker is no run: `terminate()` has to end it."""
    while _in_force:
        _in_force[-1].close()
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_in_child)
