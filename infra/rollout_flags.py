"""What follows from the flags of the scripts with rollouts."""

import math
from collections.abc import Sequence
from typing import Any

from infra.errors import notify, require
from infra.flags import only_with, spell
from infra.scoring.reward_specs import is_server


def check_penalties(args: Any) -> None:
    """Refuse flags of a script's `penalize` that would be ignored or cannot work."""
    only_with(args, "no_stop_penalty", "penalty_mode")
    only_with(args, "min_response_len", "short_penalty")
    only_with(args, "overlong_buffer", "overlong_penalty")
    if args.min_response_len:
        penalised = args.short_penalty > 0 or args.no_stop_penalty is not None
        require(penalised, "--min-response-len needs --short-penalty or --no-stop-penalty")
    fits = args.overlong_buffer <= args.sampling.max_new_tokens
    require(fits, "--overlong-buffer must be at most --max-new-tokens")


def check_groups(args: Any, compared: bool = False) -> None:
    """Refuse groups whose scores cannot differ, if they are `compared` or dynamically sampled."""
    only_with(args, "dynamic_sampling", "max_draws")
    if (compared or args.dynamic_sampling) and args.run.steps != 0:
        require(args.group_size > 1, "--group-size 1 leaves nothing to compare; use 2 or more")
        varied = args.sampling.temperature > 0 and args.sampling.top_k != 1
        require(varied, "--temperature 0 or --top-k 1 makes a group's responses all equal")


def check_kl_target(args: Any) -> None:
    """Refuse a --kl-horizon that would be ignored, or let one step turn the weight negative."""
    only_with(args, "kl_target", "kl_horizon")
    if args.kl_target:
        slow = 5 * args.kl_horizon > args.batch_size * args.group_size
        require(slow, "--kl-horizon counts responses, not steps; raise it above a batch's")


def optimizer_steps(args: Any, steps: int) -> int:
    """The length of the learning rate's schedule: one for each minibatch of each epoch."""
    responses = args.batch_size * args.group_size
    return steps * args.update_epochs * math.ceil(responses / (args.minibatch_size or responses))


def note_unused(args: Any, reward_specs: Sequence[str]) -> None:
    """Say which flags are set in vain. Released commands may set them, so they are not refused.

    A fork's `Args` may lack any of them.
    """
    sized = all(hasattr(args, name) for name in ("group_size", "minibatch_size", "update_epochs"))
    if sized and optimizer_steps(args, 1) == 1:
        fix = "with one optimiser step per rollout; raise --update-epochs or lower --minibatch-size"
        _note_if_set(args, ("clip", "clip_high", "value_clip"), fix)
    if hasattr(args, "process_reward") and not args.process_reward:
        _note_if_set(args, ("step_separator",), "without --process-reward")
    if not any(map(is_server, reward_specs)):
        fix = "without a server in --reward"
        _note_if_set(args.rewards, ("reward_timeout", "reward_tries"), fix)


def _note_if_set(args: Any, names: Sequence[str], why: str) -> None:
    for name in names:
        if getattr(args, name, None) != getattr(type(args), name, None):
            notify(f"{spell(name)} has no effect {why}.")
