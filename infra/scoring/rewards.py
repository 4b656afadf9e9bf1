"""Turn `--reward` into functions, models and servers, and sum their scores."""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from data import Example, Sample
from infra.accel.compute import Compute
from infra.dist import ranks, rng
from infra.errors import UsageError
from infra.flags import Positive, Size
from infra.rows.tasks import builtin_tasks
from infra.scoring.reward_client import RewardClient
from infra.scoring.reward_function import Completion, RewardFunction, call_functions
from infra.scoring.reward_model import RewardModel
from infra.scoring.reward_specs import find_function, is_server
from infra.text.tokenizer import Tokenizer

_Reward = RewardFunction | RewardModel | RewardClient
_Lists = dict[str, list[float | None]]  # by reward, a score per response


@dataclass(frozen=True)
class RewardArgs:
    """What scores a response."""

    # One or more of: built-in task, task:function, file.py, file.py:function, http(s):// server,
    # reward model. By default the task's own.
    reward: tuple[str, ...] = ()
    reward_weights: tuple[float, ...] = ()  # One per reward, 1 by default; 0 only logs a reward.
    reward_timeout: Positive = 120.0  # Seconds that a reward server gets for one try.
    reward_tries: Size = 4  # Tries per request before a failing reward server stops the run.


@dataclass(frozen=True)
class Scores:
    """Float32 on the CPU, for B responses."""

    total: Tensor  # [B] the weighted sum; NaN where no reward applies
    parts: dict[str, Tensor]  # [B] each reward's own, unweighted; NaN where it does not apply


class Rewards:
    """Every spec is checked at once; models load on first use.

    `tokenizer` is the policy's. A reward server has none, and calls `score` with text.
    """

    def __init__(
        self,
        args: RewardArgs,
        tokenizer: Tokenizer | None,
        compute: Compute,
        default: Sequence[str] = (),
    ) -> None:
        specs = args.reward or default
        if not specs:
            raise UsageError(f"nothing scores the responses; give --reward {_choices()}")
        weights = args.reward_weights or (1.0,) * len(specs)
        if len(weights) != len(specs) or not all(map(math.isfinite, weights)):
            raise UsageError(
                f"--reward-weights {' '.join(map(str, weights))} does not fit the rewards; "
                f"give one finite number for each of the {len(specs)}"
            )
        self._weights, self._tokenizer = torch.tensor(weights, dtype=torch.float64), tokenizer
        self._rewards: dict[str, _Reward] = {}
        for spec in specs:
            stem, reward = _resolve(spec, args, tokenizer, compute)
            names = [stem, *(f"{stem}_{i + 2}" for i in range(len(specs)))]
            self._rewards[next(name for name in names if name not in self._rewards)] = reward
        self.models = [r.name for r in self._rewards.values() if isinstance(r, RewardModel)]
        self.step = 0  # set by the caller; functions see it as trainer_state.global_step

    def load(self) -> None:
        """Load the reward models now."""
        for reward in self._rewards.values():
            if isinstance(reward, RewardModel):
                reward.load()

    def check(self, example: Example) -> None:
        """Refuse a row that a function or a model cannot take, without loading any weights."""
        completion = Completion(example.index, example.row, "", Sample(example.prompt, []))
        for reward in self._rewards.values():
            if not isinstance(reward, RewardClient):
                reward.check(completion)

    def __call__(self, examples: Sequence[Example], samples: Sequence[Sample]) -> Scores:
        """Score responses, given the example of each."""
        assert self._tokenizer is not None
        decode = self._tokenizer.decode
        completions = [
            Completion(e.index, e.row, decode(s.response, skip_special=True), s)
            for e, s in zip(examples, samples, strict=True)
        ]
        return self.score(completions)

    def score(self, completions: Sequence[Completion]) -> Scores:
        if not completions:
            return Scores(torch.empty(0), {name: torch.empty(0) for name in self._rewards})
        called = self._call(completions) if ranks.world.size == 1 else self._share(completions)
        lists = [  # a model is spread over the ranks, and shares its work itself
            reward(completions) if isinstance(reward, RewardModel) else called[name]
            for name, reward in self._rewards.items()
        ]
        values = [[math.nan if score is None else score for score in own] for own in lists]
        parts = torch.tensor(values, dtype=torch.float64)  # [rewards, B]
        total = (self._weights[:, None] * parts).nansum(dim=0).float()
        if not total.isfinite().all():
            raise UsageError("the sum of the rewards overflows float32; lower --reward-weights")
        counted = parts[self._weights != 0] if self._weights.any() else parts
        total[counted.isnan().all(dim=0)] = math.nan
        return Scores(total, dict(zip(self._rewards, parts.float(), strict=True)))

    def _call(self, completions: Sequence[Completion]) -> _Lists:
        """The scores of the functions and the servers."""
        functions = {k: r for k, r in self._rewards.items() if isinstance(r, RewardFunction)}
        returned = call_functions(list(functions.values()), completions, self.step)
        served = {
            k: r(completions) for k, r in self._rewards.items() if isinstance(r, RewardClient)
        }
        return dict(zip(functions, returned, strict=True)) | served

    def _share(self, completions: Sequence[Completion]) -> _Lists:
        """The same, with whole groups for each rank."""
        groups = [list(group) for _, group in groupby(completions, lambda c: c.index)]
        run = ranks.my_run([sum(len(c.text) + 1 for c in group) for group in groups])
        mine = [completion for i in run for completion in groups[i]]
        for reward in self._rewards.values():
            if isinstance(reward, RewardFunction):
                reward.expect(completions)
        with rng.apart(ranks.world.rank):
            shares = ranks.each(lambda: self._call(mine) if mine else {})
        lists: _Lists = defaultdict(list)
        for share in shares:
            for name, scores in share.items():
                lists[name] += scores
        return lists


def _resolve(
    spec: str, args: RewardArgs, tokenizer: Tokenizer | None, compute: Compute
) -> tuple[str, _Reward]:
    """A short name for the logs, and the reward."""
    if is_server(spec):
        return "server", RewardClient(spec, args.reward_timeout, args.reward_tries)
    if found := find_function(spec):
        source, module, name = found
        stem = Path(getattr(module, "bare_name", source)).stem  # without a task's options
        return stem if name == "reward" else name, _function(spec, module, name)
    if not spec or "/" not in spec and not Path(spec).expanduser().is_dir():
        raise UsageError(f"--reward {spec} is unknown; give {_choices()}")
    folder = Path(spec).parent if Path(spec).name == "final" else Path(spec)  # a run's export
    return folder.name or "model", RewardModel(spec, tokenizer, compute)


def _function(spec: str, module: ModuleType, name: str) -> RewardFunction:
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in inspect.getmembers(module, inspect.isfunction)
            if value.__module__ == module.__name__
            and not key.startswith("_")
            and key not in ("rows", "prepare", "augment", "configure")
        ]
        raise UsageError(
            f"--reward {spec}: {module.__file__} has no function `{name}`; define it"
            + (f", or name one after a colon: {', '.join(own)}" if own else "")
        )
    return RewardFunction(spec, function, module.__file__ or "")


def _choices() -> str:
    return (
        f"a built-in task ({', '.join(builtin_tasks())}), file.py:function, an http(s):// server, "
        "or a reward model (a folder or owner/name)"
    )
