"""A reward that costs no time and differs within a group, so that no update can be skipped."""

import zlib
from typing import Any


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def tied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Leaves the update nothing to do, for a workload that only generates."""
    return [0.0] * len(completion_ids)
