"""AdamW with its schedule and gradient clipping, for a policy and perhaps a critic."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Lt
from torch import Tensor, nn
from torch.optim.adamw import adamw  # the class imports torch's compiler, which takes seconds

from infra.errors import UsageError, notify, require
from infra.flags import NonNegative, Positive, Size

_Beta = Annotated[float, Ge(0), Lt(1)]
_Schedule = Literal["constant", "linear", "cosine"]
_MAX_SKIPS = 10


@dataclass(frozen=True)
class OptimArgs:
    """AdamW and its schedule, which counts optimiser steps."""

    lr: NonNegative = 1e-5  # Peak learning rate.
    schedule: _Schedule = "constant"  # How the rate falls after the warm-up.
    warmup: NonNegative = 0.0  # Optimiser steps of linear warm-up; below 1, a share of the run.
    min_lr: NonNegative = 0.0  # The rate at which the decay ends.
    decay_steps: Size | None = None  # The optimiser step at which it ends; by default the last.
    weight_decay: NonNegative = 0.0  # On matrices; biases and norms have none.
    max_grad_norm: NonNegative = 1.0  # Clip the gradient to this norm; 0 for never.
    adam_betas: tuple[_Beta, _Beta] = (0.9, 0.999)  # Decay of Adam's two running means.
    adam_eps: Positive = 1e-8  # Added to Adam's denominator.

    def __post_init__(self) -> None:
        fits = self.min_lr <= max(self.lr, 0)  # a negative --lr has a message of its own
        require(fits, "--min-lr must be at most --lr")
        whole = self.warmup < 1 or self.warmup % 1 == 0
        require(whole, "--warmup is a share of the run below 1, or a whole number of steps")
        late = self.decay_steps is None or self.decay_steps > self.warmup
        require(late, "--decay-steps counts from the start, so it must be above --warmup")
        if self.schedule == "constant":
            require(self.min_lr <= 0, "--min-lr needs --schedule linear or cosine")
            require(self.decay_steps is None, "--decay-steps needs --schedule linear or cosine")


@dataclass(frozen=True)
class CriticOptimArgs:
    """The critic's or value head's optimiser. What is not set here follows the policy's."""

    critic_lr: NonNegative | None = None  # The critic's --lr.
    critic_schedule: _Schedule | None = None  # The critic's --schedule.
    critic_warmup: NonNegative | None = None  # The critic's --warmup.
    critic_min_lr: NonNegative | None = None  # The critic's --min-lr.
    critic_weight_decay: NonNegative | None = None  # The critic's --weight-decay.
    critic_max_grad_norm: NonNegative | None = None  # A separate critic's --max-grad-norm.

    def over(self, policy: OptimArgs, shared: bool) -> OptimArgs:
        """The critic's settings in full. `shared`: it is a head on the policy."""
        if shared and self.critic_max_grad_norm is not None:
            raise UsageError("--critic-max-grad-norm needs a separate --critic; a head shares it")
        if self.critic_schedule == "constant":  # there is no decay to inherit
            policy = replace(policy, min_lr=0.0, decay_steps=None)
        own = {k.removeprefix("critic_"): v for k, v in asdict(self).items() if v is not None}
        try:
            return replace(policy, **own)
        except UsageError as error:
            raise UsageError(str(error).replace("--", "--critic-")) from None


def learning_rate(done: int, total: int, args: OptimArgs) -> float:
    """The rate after `done` of `total` optimiser steps."""
    # Rounded first, since 0.07 * 100 is a hair above 7.
    warmup = args.warmup if args.warmup >= 1 else math.ceil(round(args.warmup * total, 6))
    if done < warmup:
        return args.lr * done / warmup
    if args.schedule == "constant":
        return args.lr
    u = min(1.0, (done - warmup) / max((args.decay_steps or total) - warmup, 1))
    left = 1 - u if args.schedule == "linear" else (1 + math.cos(math.pi * u)) / 2
    return args.min_lr + (args.lr - args.min_lr) * left


class Optimizer:
    def __init__(self, policy: nn.Module, args: OptimArgs, total_steps: int) -> None:
        self.args, self.total_steps = args, total_steps
        if args.warmup >= total_steps > 0:
            notify(f"--warmup outlasts all {total_steps} optimiser steps: --lr is never reached.")
        self.steps = 0  # begun; `infra.run` reads it to know whether the weights have moved
        self._skips = 0  # in a row
        self._parameters: dict[str, nn.Parameter] = {}
        self._adam: dict[str, dict[str, Tensor]] = {}  # each parameter's state, once it is needed
        self._groups: list[tuple[str, OptimArgs, list[str]]] = []  # by their rate's metric
        self._clipped: dict[str, tuple[list[nn.Parameter], float]] = {}  # by their norm's metric
        self._add("policy", policy, args, "lr", "grad_norm")

    def add_critic(self, critic: nn.Module, args: CriticOptimArgs, shared: bool) -> None:
        """Train a critic too. A shared head is clipped with the policy, whose trunk it trains."""
        norm = "grad_norm" if shared else "critic_grad_norm"
        self._add("critic", critic, args.over(self.args, shared), "critic_lr", norm)

    def _add(self, owner: str, module: nn.Module, args: OptimArgs, rate: str, norm: str) -> None:
        named = {f"{owner}.{name}": p for name, p in module.named_parameters() if p.requires_grad}
        self._parameters |= named
        matrices = [name for name, p in named.items() if p.ndim > 1]
        vectors = [name for name, p in named.items() if p.ndim <= 1]
        self._groups += [(rate, args, matrices), (rate, replace(args, weight_decay=0.0), vectors)]
        self._clipped.setdefault(norm, ([], args.max_grad_norm))[0].extend(named.values())

    def step(self) -> dict[str, float]:
        """Clip, step and clear the gradients. Returns the rates, and the norms before clipping."""
        done, self.steps = self.steps, self.steps + 1
        for p in self._parameters.values():
            if p.grad is None:  # a skipped pass stands for a zero gradient: momentum still acts
                p.grad = torch.zeros_like(p)

        stats = {}
        for name, (parameters, limit) in self._clipped.items():
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            if limit:
                nn.utils.clip_grads_with_norm_(parameters, limit, norm)
            stats[name] = norm.item()
        finite = all(map(math.isfinite, stats.values()))

        for rate, args, names in self._groups:
            stats[rate] = learning_rate(done, self.total_steps, args)
            if finite and names:
                self._adamw(names, args, stats[rate])
        for p in self._parameters.values():
            p.grad = None

        self._skips = 0 if finite else self._skips + 1
        if self._skips >= _MAX_SKIPS:
            raise UsageError(
                f"the gradient was not finite in {_MAX_SKIPS} optimiser steps in a row; "
                "lower --lr, or check the size of the rewards"
            )
        if not finite:
            notify(f"Skipped optimiser step {self.steps}: its gradient is not finite.")
        return stats

    def _state(self, name: str) -> dict[str, Tensor]:
        if name not in self._adam:
            p = self._parameters[name]
            moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            self._adam[name] = moments | {"step": torch.zeros((), device=p.device)}
        return self._adam[name]

    @torch.no_grad()
    def _adamw(self, names: list[str], args: OptimArgs, lr: float) -> None:
        parameters: list[Tensor] = [self._parameters[name] for name in names]
        states = [self._state(name) for name in names]
        adamw(
            parameters,
            grads=[p.grad for p in parameters if p.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=lr,
            beta1=args.adam_betas[0],
            beta2=args.adam_betas[1],
            eps=args.adam_eps,
            weight_decay=args.weight_decay,
            amsgrad=False,
            maximize=False,
            fused=True,
        )

    def tensors(self) -> dict[str, Tensor]:
        """Every trained weight and its Adam state, by name: to save, or to load into."""
        tensors = {name: p.detach() for name, p in self._parameters.items()}
        for name in self._parameters:
            tensors |= {f"adamw.{name}.{key}": x for key, x in self._state(name).items()}
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self._skips = state["steps"], state["skips"]
