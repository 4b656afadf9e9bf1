"""Checks on the flags of a script with rollouts. Each passes over flags that a fork has deleted."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from infra.errors import require
from infra.flags import note_if_set, only_with
from infra.sampling import check_groups_can_differ
from infra.scoring.reward_specs import is_server


def _only_with(args: Any, switch: str, flag: str) -> None:
    with suppress(AttributeError):
        only_with(args, switch, flag)


def check_penalties(args: Any) -> None:
    _only_with(args, "no_stop_penalty", "penalty_mode")
    _only_with(args, "min_response_len", "short_penalty")
    _only_with(args, "overlong_buffer", "overlong_penalty")
    if getattr(args, "min_response_len", 0):
        penalised = getattr(args, "short_penalty", 0) > 0
        penalised |= getattr(args, "no_stop_penalty", None) is not None
        require(penalised, "--min-response-len needs --short-penalty or --no-stop-penalty")
    fits = getattr(args, "overlong_buffer", 0) <= args.sampling.max_new_tokens
    require(fits, "--overlong-buffer must be at most --max-new-tokens")


def check_groups(args: Any, compared: bool = False) -> None:
    _only_with(args, "dynamic_sampling", "max_draws")
    if (compared or getattr(args, "dynamic_sampling", False)) and args.run.steps != 0:
        check_groups_can_differ(getattr(args, "group_size", 2), args.sampling)


def check_kl_target(args: Any) -> None:
    _only_with(args, "kl_target", "kl_horizon")
    if getattr(args, "kl_target", None):
        slow = 5 * getattr(args, "kl_horizon", math.inf) > _responses(args)
        require(slow, "--kl-horizon counts responses, not steps; raise it above a batch's")


def _responses(args: Any) -> int:
    return args.batch_size * getattr(args, "group_size", 1)


def optimizer_steps(args: Any, steps: int) -> int:
    size = getattr(args, "minibatch_size", None) or _responses(args)
    return steps * getattr(args, "update_epochs", 1) * math.ceil(_responses(args) / size)


def note_unused(args: Any, reward_specs: Sequence[str]) -> None:
    sized = all(hasattr(args, name) for name in ("group_size", "minibatch_size", "update_epochs"))
    if sized and optimizer_steps(args, 1) == 1:
        why = "with one optimiser step per rollout; raise --update-epochs or lower --minibatch-size"
        note_if_set(args, why, "clip", "clip_high", "value_clip")
    if hasattr(args, "process_reward") and not args.process_reward:
        note_if_set(args, "without --process-reward", "step_separator")
    if not any(map(is_server, reward_specs)):
        note_if_set(args.rewards, "without a server in --reward", "reward_timeout", "reward_tries")
