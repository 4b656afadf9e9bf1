"""SIGTERM and Ctrl-C as an exception, so that a run can save on its way out."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C."""

    def __init__(self, number: int) -> None:
        self.signal = number


@contextmanager
def handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send both signals to `handler` for a while. Only the main thread can."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
