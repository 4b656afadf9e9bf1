"""The one error that users are meant to see, and the ways to warn them."""

import re
import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm

quiet = False  # on every rank but the first
rank = 0
store: Any = None  # the keys and values that ranks share, if there are several
# Control characters but tab and newline, and those that break a line or turn its direction.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(Exception):
    """Bad input. The message names the place, the cause and the fix; scripts exit 2 with it."""


def notify(message: str) -> None:
    """Print a note on stderr without tearing a progress bar."""
    if not quiet:
        _print(message)


def notify_from_rank(message: str) -> None:
    """A note about this rank's own work, which rank 0 would not know of."""
    _print(f"Rank {rank}: {message}" if quiet or store is not None else message)


def notify_once(message: str) -> None:
    """A note that one rank may have, or all. The first that has it prints it."""
    if store is None:
        notify_from_rank(message)
    elif store.add(f"said {message[:1000]}", 1) == 1:
        _print(f"Rank {rank}, and perhaps others: {message}")


def printable(text: str) -> str:
    """With escapes such as `\\x1b` for whatever a terminal would obey instead of showing it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _print(message: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends a `tee` of the output, and the run must still save
        tqdm.write(printable(message), file=sys.stderr)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)
