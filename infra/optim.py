"""AdamW with its schedule and gradient clipping, for a policy and whatever trains beside it."""

import functools
import math
import threading
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Lt
from torch import Tensor, nn

from infra.accel.adam import Adam, Rule
from infra.accel.loss_scale import LossScale, overflow_advice
from infra.dist import dtensors, own_weights
from infra.errors import UsageError, notify, require
from infra.flags import NonNegative, Positive, Size

_Beta = Annotated[float, Ge(0), Lt(1)]
_Schedule = Literal["constant", "linear", "cosine"]
_MAX_SKIPS = 10
_stepping = threading.Lock()  # autograd has a thread for the host's weights, and one for the GPU's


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
    # Of Adam's two running means for matrices; fewer bits are rounded stochastically.
    optim_dtype: Literal["float32", "bfloat16", "int8"] = "float32"
    # Step each weight as its gradient arrives, and hold none. A step must fit one micro-batch.
    optimizer_in_backward: bool = False

    def __post_init__(self) -> None:
        require(
            not (self.optimizer_in_backward and self.max_grad_norm > 0),
            "a step inside backward comes before the whole gradient's norm is known, so it cannot "
            "be clipped; set --max-grad-norm 0",
        )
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


def gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    """The float32 norm of their gradients together, over all shards."""
    return dtensors.total_norm([p.grad for p in parameters if p.grad is not None])


class Optimizer:
    """Takes the device, `--kernels` and `--offload` from the `Compute` applied to `policy`."""

    def __init__(self, policy: nn.Module, args: OptimArgs, total_steps: int) -> None:
        self.args, self.total_steps = args, total_steps
        if args.warmup >= total_steps > 0:
            notify(f"--warmup outlasts all {total_steps} optimiser steps: --lr is never reached.")
        self.steps = 0  # begun; a run reads it to know whether the weights have moved
        self._skips = 0  # in a row
        self._parameters: dict[str, nn.Parameter] = {}
        self._adam = Adam(args.optim_dtype, getattr(policy, "compute", None))
        # Parameters that share settings: the metrics of their rate and norm, those, themselves.
        self._groups: list[tuple[str, str, OptimArgs, dict[str, nn.Parameter]]] = []
        self._clipped: dict[str, tuple[list[str], float]] = {}  # by their norm's metric
        self._early: dict[str, float] = {}  # gradient norms of those stepped inside backward
        self._scale: LossScale | None = None  # for float16
        self._add("policy", policy, args, "lr", "grad_norm")

    def add_critic(self, critic: nn.Module, args: CriticOptimArgs, shared: bool) -> None:
        """Train a critic too. A shared head is clipped with the policy, whose trunk it trains."""
        norm = "grad_norm" if shared else "critic_grad_norm"
        self._add("critic", critic, args.over(self.args, shared), "critic_lr", norm)

    def add(self, name: str, module: nn.Module | nn.Parameter, lr: float | None = None) -> None:
        """Train a module or parameter of the script's own too, at `lr` or else at --lr.

        It is clipped apart from the policy, and logs `<name>_lr` and `<name>_grad_norm`.
        """
        if isinstance(module, Tensor):
            require(isinstance(module, nn.Parameter), f"{name} must be an nn.Parameter to train")
            module = nn.ParameterDict({"weight": module})
        weights = {p for p in module.parameters() if p.requires_grad}
        require(bool(weights), f"{name} has no weight that requires a gradient")
        taken = any(key.startswith(f"{name}.") for key in self._parameters)
        require(not taken, f"the optimiser already trains a {name}; choose another name")
        new = weights.isdisjoint(self._parameters.values())
        require(new, f"the optimiser already trains weights of {name}; add each only once")
        lr = self.args.lr if lr is None else lr
        require(lr >= 0, f"the learning rate of {name} must be at least 0, not {lr}")
        args = replace(self.args, lr=lr, min_lr=min(self.args.min_lr, lr))
        self._add(name, module, args, f"{name}_lr", f"{name}_grad_norm")

    def _add(self, owner: str, module: nn.Module, args: OptimArgs, rate: str, norm: str) -> None:
        named = {f"{owner}.{name}": p for name, p in module.named_parameters() if p.requires_grad}
        for name, p in named.items():
            self._adam.check(name, p)
        self._parameters |= named
        own_weights.sum_gradients(named.values())
        if getattr(module, "compute_dtype", None) == torch.float16:
            self._scale = self._scale or LossScale()
            self._scale.watch(module)
        self._clipped.setdefault(norm, ([], args.max_grad_norm))[0].extend(named)
        for matrices, own in (True, args), (False, replace(args, weight_decay=0.0)):
            group = {name: p for name, p in named.items() if (p.ndim > 1) == matrices}
            self._groups.append((rate, norm, own, group))
            for name, p in group.items() if args.optimizer_in_backward else ():
                p.register_post_accumulate_grad_hook(functools.partial(self._step_early, name, own))

    def step(self) -> dict[str, float]:
        """Clip, step and clear the gradients. Returns the rates, and the norms before clipping."""
        stats = self._step_rest() if self.args.optimizer_in_backward else self._step_all()
        self._adam.wait()
        finite = all(map(math.isfinite, stats.values()))
        for rate, _, args, _ in self._groups:
            stats[rate] = self._rule(args).lr

        advice = overflow_advice(torch.float16) if self._scale else ""
        if self._scale:
            stats["loss_scale"] = self._scale.value
            self._scale.update(finite)
        self._skips = 0 if finite else self._skips + 1
        if self._skips >= _MAX_SKIPS:
            raise UsageError(
                f"the gradient was not finite in {_MAX_SKIPS} optimiser steps in a row; "
                f"lower --lr, or check the size of the rewards{advice}"
            )
        if not finite:
            which = " for the tensors where" if self.args.optimizer_in_backward else ":"
            note = f"Skipped optimiser step {self.steps}{which} its gradient is not finite."
            notify(note + (f" The loss scale is halved{advice}." if self._scale else ""))
        return stats

    def _rule(self, args: OptimArgs, grad_scale: float = 1.0) -> Rule:
        lr = learning_rate(self.steps - 1, self.total_steps, args)
        return Rule(lr, args.adam_betas, args.adam_eps, args.weight_decay, grad_scale)

    def _step_all(self) -> dict[str, float]:
        self.steps += 1
        if self._scale:
            self._scale.unscale_shards(self._parameters.values())
        for p in self._parameters.values():
            if p.grad is None:  # a skipped pass stands for a zero gradient: momentum still acts
                p.grad = torch.zeros_like(p)

        norms, scales = {}, {}
        for metric, (names, limit) in self._clipped.items():
            norm = gradient_norm([self._parameters[name] for name in names])
            norms[metric] = norm.item()
            scales[metric] = min(1.0, (limit / (norm + 1e-6)).item()) if limit else 1.0
        if all(map(math.isfinite, norms.values())):
            for _, metric, args, group in self._groups:
                self._adam.step(group, self._rule(args, scales[metric]))
        for p in self._parameters.values():
            p.grad = None
        return norms

    def _step_early(self, name: str, args: OptimArgs, p: nn.Parameter) -> None:
        """Autograd calls this once per backward, with the sum over all uses of `p`."""
        if name in self._early:
            raise UsageError(
                f"--optimizer-in-backward has already stepped {name}, but this step has another "
                "backward pass; raise --micro-batch-tokens until a step fits one, or leave it out"
            )
        with _stepping:
            self.steps += not self._early
            self._early[name] = gradient_norm([p]).item()
            if math.isfinite(self._early[name]):
                self._adam.step({name: p}, self._rule(args))
        p.grad = None

    def _step_rest(self) -> dict[str, float]:
        """Step the parameters that backward did not reach."""
        for _, _, args, group in self._groups:
            for name, p in (item for item in group.items() if item[0] not in self._early):
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                self._step_early(name, args, p)
        early, self._early = self._early, {}
        return {k: math.hypot(*map(early.pop, names)) for k, (names, _) in self._clipped.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Every trained weight and its Adam state, by name: to save, or to load into."""
        tensors = {name: p.detach() for name, p in self._parameters.items()}
        for name, p in self._parameters.items():
            tensors |= {f"adamw.{name}.{key}": x for key, x in self._adam.tensors(name, p).items()}
        return tensors

    def state_dict(self) -> dict[str, Any]:
        scale = {"loss_scale": asdict(self._scale)} if self._scale else {}
        return {"steps": self.steps, "skips": self._skips} | scale

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self._skips = state["steps"], state["skips"]
        if self._scale:  # --dtype auto may have meant another type on the last card
            vars(self._scale).update(state.get("loss_scale", {}))
