"""Progress bars that show only once the work has turned out to be slow."""

import io
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tqdm import tqdm

from infra import errors
from infra.errors import notify, printable

_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 30.0  # before the first draw, and between two


def progress(
    label: str, items: Iterable[Any] | None = None, total: int | None = None, unit: str = "it"
) -> tqdm:
    """A bar to iterate over, or to `update`. The unit "B" shows as kB, MB and GB."""
    live = sys.stderr.isatty()
    seconds = _TERMINAL_SECONDS if live else _LOG_SECONDS
    return tqdm(
        items,
        printable(label),
        total,
        unit=unit,
        unit_scale=unit == "B",
        delay=seconds,
        mininterval=seconds,
        leave=False,
        disable=errors.quiet,
        file=sys.stderr if live else _Lines(),
        position=None if live else 0,  # a log file has no cursor to move
    )


def blocks(stream: IO[bytes], label: str, size: int | None) -> Iterator[bytes]:
    """Read to the end, under a bar."""
    with progress(label, total=size, unit="B") as bar:
        while block := stream.read(1 << 20):
            yield block
            bar.update(len(block))


class _Lines(io.StringIO):
    """A job's log file keeps every redraw, so each gets a line."""

    def write(self, text: str) -> int:
        if text.strip():
            notify(text.strip())
        return len(text)
