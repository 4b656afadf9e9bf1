"""The calculator's tools, as an environment in which each call first sleeps for an uneven time."""

import os
import random
import time
from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any

from tasks import calculator

_calls = count()


def _sleeping(tool: Callable[..., int]) -> Callable[..., int]:
    @wraps(tool)
    def method(self: "Sleepy", a: int, b: int) -> int:
        longest = float(os.environ["LONGEST_SLEEP"])
        self.sleeps.append(longest * random.Random(next(_calls)).random() ** 3)  # most are short
        time.sleep(self.sleeps[-1])
        return tool(a, b)

    del method.__wrapped__  # its signature has `self`
    return method


class Sleepy:
    def reset(self) -> None:
        self.sleeps: list[float] = []

    add = _sleeping(calculator.add)
    subtract = _sleeping(calculator.subtract)
    multiply = _sleeping(calculator.multiply)


def reward(environments: list[Sleepy], log_extra: Any, **columns: Any) -> list[float]:
    """The same for all, so that no update follows."""
    log_extra("sleeps", [environment.sleeps for environment in environments])
    return [0.0] * len(environments)
