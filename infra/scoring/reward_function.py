"""Call Python reward functions in TRL's convention, and check what any reward returns."""

import asyncio
import atexit
import copy
import functools
import inspect
import reprlib
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from types import SimpleNamespace
from typing import Any, cast

import torch

from data import Sample
from infra.errors import UsageError
from infra.rows.tasks import describe

_FLOAT32_MAX = torch.finfo(torch.float32).max
_FAILURES = (Exception, SystemExit)  # exit() in a checker must not pass for a finished run


@dataclass(frozen=True)
class Completion:
    """One response, as every kind of reward gets it."""

    index: int  # of its row in the data set
    row: dict[str, Any]
    text: str
    sample: Sample | None = None  # a reward server has only the text

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 80 else self.text[:77] + "..."
        return f"row {self.index + 1}, response {text!r}"


def checked(values: object, completions: Sequence[Completion]) -> list[float | None]:
    """One finite float32 or None per completion, or else a ValueError that says what came."""
    wrong_kind = isinstance(values, str | bytes | Mapping | Set) or getattr(values, "ndim", 1) == 0
    if wrong_kind or not isinstance(values, Iterable):
        raise ValueError(f"{reprlib.repr(values)} instead of a list with a score per response")
    values = list(values)
    if len(values) != len(completions):
        raise ValueError(f"{len(values)} scores for {len(completions)} responses")
    scores: list[float | None] = []
    for i, (value, completion) in enumerate(zip(values, completions, strict=True)):
        if hasattr(value, "reshape") and len(value.reshape(-1)) == 1:  # NumPy's or torch's
            value = value.item()
        if isinstance(value, Decimal) and value.is_finite():
            value = float(value)
        if value is None:
            scores.append(None)
        elif isinstance(value, Real) and -_FLOAT32_MAX <= cast(float, value) <= _FLOAT32_MAX:
            scores.append(float(value))
        else:
            raise ValueError(
                f"{reprlib.repr(value)}, which is not a finite float32, "
                f"for sample {i} ({completion})"
            )
    return scores


class RewardFunction:
    """A user's function, sync or async. `call_functions` runs it."""

    def __init__(self, spec: str, function: Callable[..., Any], file: str) -> None:
        self.spec, self._function, self._file = spec, function, file
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError as error:
            raise UsageError(f"reward {spec} has no signature; wrap it in a def") from error
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if any(p.kind is p.POSITIONAL_ONLY for p in named):
            raise UsageError(f"reward {spec} is called with keywords; remove the / in its def")
        self._named = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._columns: set[str] = set()  # of checked rows: a batch of mixed data may lack some

    def check(self, completion: Completion) -> None:
        """Refuse a row that lacks a column which the function requires."""
        self._require(self._arguments([completion], 0, completion.row), completion)
        self._columns |= completion.row.keys()

    def expect(self, batch: Sequence[Completion]) -> None:
        """Pass the columns of all these rows, also in a call that gets only some of them."""
        self._columns.update(*(completion.row for completion in batch))

    def _require(self, arguments: Collection[str], completion: Completion) -> None:
        if missing := [name for name in self._required if name not in arguments]:
            raise UsageError(
                f"reward {self.spec} needs `{'`, `'.join(missing)}`, but row "
                f"{completion.index + 1} has only the columns {', '.join(completion.row)}; add "
                "the column, or write the function as f(prompts, completions, **kwargs)"
            )

    def _arguments(
        self, completions: Sequence[Completion], step: int, columns: Iterable[str]
    ) -> dict[str, Any]:
        """Fresh copies of what the signature accepts, so that the function may change them."""

        def column(name: str) -> list[Any]:
            return [copy.deepcopy(c.row.get(name)) for c in completions]

        def accepts(name: str) -> bool:  # TRL keeps two columns out of **kwargs
            return name in self._named or self._takes_all and name not in ("prompt", "completion")

        arguments: dict[str, Any] = {name: column(name) for name in columns if accepts(name)}
        arguments["prompts"] = column("prompt")
        arguments["completions"] = [
            c.text if isinstance(prompt, str) else [{"role": "assistant", "content": c.text}]
            for c, prompt in zip(completions, arguments["prompts"], strict=True)
        ]
        if ids := [list(c.sample.response) for c in completions if c.sample]:
            arguments["completion_ids"] = ids
        arguments["trainer_state"] = SimpleNamespace(global_step=step)
        arguments["log_extra"] = arguments["log_metric"] = lambda *args, **kwargs: None
        return {name: value for name, value in arguments.items() if accepts(name)}

    def _start(self, batch: Sequence[Completion], step: int, only: Completion | None = None) -> Any:
        """What the function returns, perhaps to be awaited, or the exception that it raises."""
        columns = sorted(self._columns.union(*(c.row for c in batch)))
        arguments = self._arguments([only] if only else batch, step, columns)
        self._require(arguments, batch[0])
        try:
            result = self._function(**arguments)
            return list(result) if isinstance(result, Iterator) else result
        except _FAILURES as error:
            return error

    def _finish(self, result: Any, batch: Sequence[Completion], step: int) -> list[float | None]:
        if isinstance(result, BaseException):
            place = f"a batch of {len(batch)} samples"
            for i, completion in enumerate(batch):
                [alone] = _settle([self._start(batch, step, only=completion)])
                # Another error may only mean that the function needs a whole group.
                if isinstance(alone, type(result)) and _origin(alone) == _origin(result):
                    place = f"sample {i} ({completion})"
                    break
            raise UsageError(
                f"reward {self.spec} failed on {place}: {describe(result, self._file)}"
            ) from result
        try:
            return checked(result, batch)
        except ValueError as error:
            raise UsageError(
                f"reward {self.spec} returned {error}; return a number for each response, "
                "or None where the reward does not apply"
            ) from None


def call_functions(
    functions: Sequence[RewardFunction], completions: Sequence[Completion], step: int
) -> list[list[float | None]]:
    """Each function's scores. The sync ones run in turn, then the async ones all at once."""
    results = _settle([function._start(completions, step) for function in functions])
    return [f._finish(r, completions, step) for f, r in zip(functions, results, strict=True)]


def _origin(error: BaseException) -> tuple[str, int | None]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return frame.filename, frame.lineno


def _settle(results: list[Any]) -> list[Any]:
    """Replace each awaitable with its value or its exception."""

    async def settle(result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except _FAILURES as error:
            return error

    async def settle_all() -> list[Any]:
        return await asyncio.gather(*map(settle, results))

    return _runner().run(settle_all()) if any(map(inspect.isawaitable, results)) else results


@functools.cache
def _runner() -> asyncio.Runner:
    """One event loop for the run: clients and semaphores stay bound to the first that they meet."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    atexit.register(runner.close)
    return runner
