"""What a row may be, whatever its format: bounded in size and depth, and made of JSON values."""

import datetime
import decimal
import math
import uuid
from collections.abc import Collection
from typing import Any

from infra.errors import UsageError

MAX_ROW_SIZE = 16 << 20  # characters in a text format, bytes in Parquet
MAX_DEPTH = 64

Row = dict[str, Any]


def too_large(place: str) -> UsageError:
    return UsageError(
        f"{place}: the row is over the limit of {MAX_ROW_SIZE >> 20} MiB; "
        "look for a missing line end or closing quote, or shorten it"
    )


def too_deep(place: str) -> UsageError:
    return UsageError(f"{place}: the row nests deeper than {MAX_DEPTH} levels; flatten it")


def unique_keys(pairs: Collection[tuple[str, Any]]) -> Row:
    """A dict of `pairs`. Where `dict` would keep the last of two values, raise ValueError."""
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"{key!r} appears twice; remove or rename one")
            seen.add(key)
    return result


def json_value(value: Any, place: str, depth: int = 1) -> Any:
    """`value` in JSON's types. NaN, which pandas writes for a missing value, becomes None."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"{place}: {value[error.start]!a} is a lone surrogate, half of a character "
                "that was cut in two; remove it"
            ) from error
        return value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict | list | tuple):
        if depth > MAX_DEPTH:
            raise too_deep(place)
        if isinstance(value, dict):
            return {
                json_value(str(key), place): json_value(item, place, depth + 1)
                for key, item in value.items()
            }
        return [json_value(item, place, depth + 1) for item in value]
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    if isinstance(value, bytes):  # some Parquet writers do not mark their strings as text
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    raise UsageError(f"{place}: {value!r:.40} is not a JSON value; remove it or make it text")
