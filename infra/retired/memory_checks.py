"""The memory options that a script's other flags or its data rule out."""

from collections.abc import Iterable
from typing import Any

from data import Example
from infra.errors import require
from infra.inputs import check_step_fits


def check_memory_options(args: Any, rows: Iterable[Example], reward_model: bool = True) -> None:
    """Reads `compute`, `optim` and the sizes of a step from a script's `Args`."""
    if "idle" in args.compute.offload:
        reference = hasattr(args, "ref_model") and bool(getattr(args, "kl_coeff", True))
        reference &= not args.models.lora_rank or getattr(args, "ref_model", None) is not None
        reference &= not getattr(args, "precompute_ref", False)
        critic = getattr(args, "critic", "shared") != "shared"
        require(
            reference or critic or (reward_model and hasattr(args, "rewards")),
            "--offload idle moves the models that are not at work, but this run has only one; "
            "use --offload optimizer or parameters",
        )
    if hasattr(args, "optim") and args.optim.optimizer_in_backward:
        count = args.batch_size * getattr(args, "group_size", 1)
        count = min(count, getattr(args, "minibatch_size", None) or count)
        new = args.sampling.max_new_tokens if hasattr(args, "sampling") else 0
        flag = "--minibatch-size" if hasattr(args, "minibatch_size") else "--batch-size"
        check_step_fits(rows, count, new, args.compute.micro_batch_tokens, flag)
