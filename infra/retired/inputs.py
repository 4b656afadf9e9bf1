"""`Setup`, made from a script's whole `Args`."""

from collections.abc import Callable
from typing import Any

from data import Example, Sample
from infra.errors import require
from infra.inputs import Setup
from infra.optim import OptimArgs
from infra.retired.memory_checks import check_memory_options
from infra.run import Run
from infra.scoring.reward_specs import is_model


class Inputs(Setup):
    def __init__(
        self,
        args: Any,
        run: Run,
        kind: Any,
        targets: Callable[[Example, Any], list[Sample]] = lambda row, args: row.samples,
        **data_options: Any,
    ) -> None:
        samples = kind == "prompts"
        if "rollout" in args.compute.quantize:
            require(
                hasattr(args, "max_importance") or not samples,
                "--quantize rollout needs a script that corrects for the sampler's error; copy "
                "max_importance and the lines that use it from ppo.py or grpo.py",
            )
        elif hasattr(args, "max_importance"):
            unread = args.max_importance != type(args).max_importance
            require(not unread, "--max-importance needs --quantize rollout")
        sampling, rewards = (args.sampling, args.rewards) if samples else (None, None)
        head: Any = "any" if kind == "labelled" else "lm"
        super().__init__(run, args.models, args.compute, sampling, rewards, head=head)
        options = {"reserve": 0} | data_options
        self.load_data(args.data, kind, args.batch_size, lambda row: targets(row, args), **options)
        self.process_reward = getattr(args, "process_reward", None)
        check_memory_options(args, self.train, any(map(is_model, self._all_rewards())))
        has_reference = hasattr(args, "ref_model") and bool(getattr(args, "kl_coeff", True))
        self.check_memory(OptimArgs(), has_reference, getattr(args, "ref_model", None), critic=True)
