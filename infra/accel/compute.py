"""Where and in what precision models run."""

import functools
import weakref
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from infra.accel import budget, host
from infra.accel.devices import check_device
from infra.accel.fast_paths import FastPaths
from infra.accel.offload import Stage, stream_blocks
from infra.accel.recompute import recompute_blocks
from infra.dist.ranks import gather, world
from infra.errors import UsageError, notify_once, require
from infra.flags import Size
from kernels.chips import before_ampere
from kernels.logprobs import FusedLogprobs
from kernels.select import KernelUnavailable, select_logprobs
from model import Transformer

AUTOMATIC = "compile", "micro_batch_tokens"  # the flags that a GPU chooses unless they are given


@dataclass(frozen=True)
class Compute:
    """Device and precision."""

    device: str = "auto"  # cpu, cuda or cuda:N; auto takes a GPU if there is one.
    # Of matrix products; losses stay float32. On a GPU, auto is bfloat16, or float16 with loss
    # scaling where the card has none. On a CPU it is --param-dtype.
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    # On a GPU, auto takes Triton, FlexAttention and CUDA graphs, each after a check; torch, none.
    kernels: Literal["auto", "triton", "torch"] = "auto"
    # Run each block through torch.compile: a slower start, faster steps. If it is not given,
    # a GPU from Ampere on does so, except with --tp, --quantize or --kernels torch.
    compile: bool = False
    # Tokens per pass. It changes memory and speed, and the result only by rounding. If it is not
    # given, a GPU doubles it while that fits its free memory. A shared prompt that fills over
    # half of it is not counted, so such a pass can be twice as large.
    micro_batch_tokens: Size = 2048 if torch.cuda.is_available() else 768
    # Of trained matrices and their gradients; bfloat16 updates are rounded stochastically.
    param_dtype: Literal["float32", "bfloat16"] = "float32"
    activation_checkpointing: bool = False  # Keep only each block's input; recompute the rest.
    # Keep in host memory: Adam's state; weights, but for the block at work; models not at work.
    offload: tuple[Literal["optimizer", "parameters", "idle"], ...] = ()
    # Hold in int8: the reference or teacher, reward models, a copy of the policy to sample, and
    # LoRA's base.
    quantize: tuple[Literal["reference", "reward", "rollout", "base"], ...] = ()

    def __post_init__(self) -> None:
        kind, _, index = self.device.partition(":")
        if self.device not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdigit()):
            raise UsageError(f"--device {self.device} is unknown; use auto, cpu, cuda or cuda:N")
        if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
            check_device(self.device)  # raises with the cause, where it is known
            raise UsageError(
                f"--device {self.device}: torch sees {torch.cuda.device_count()} GPUs; "
                "use --device cpu, or install a GPU build of torch"
            )
        mixed = self.param_dtype == "float32" or self.dtype in ("auto", "bfloat16")
        require(mixed, "--param-dtype bfloat16 needs --dtype bfloat16 or auto")
        require(
            not self.offload or host.is_apart_from(self.torch_device),
            "--offload moves tensors from a GPU to the host, but the device is the CPU; "
            "leave it out",
        )
        require(
            not {"parameters", "idle"} <= set(self.offload),
            "--offload parameters keeps every model on the host, idle or not; leave out idle",
        )

    def choosing(self, flags: Collection[str]) -> Self:
        """A copy that is free to choose these flags, of `AUTOMATIC`, by its device."""
        other = replace(self)
        vars(other)["_automatic"] = [f for f in flags if getattr(self, f) == getattr(Compute, f)]
        return other

    def _chooses(self, flag: str) -> bool:
        return flag in vars(self).get("_automatic", ()) and self.torch_device.type == "cuda"

    def size_micro_batches(self) -> None:
        """Once the models are loaded. All ranks must call it."""
        if not self._chooses("micro_batch_tokens"):
            return
        recomputed = self.activation_checkpointing or "parameters" in self.offload
        free, least = budget.free_bytes(self.torch_device), Compute.micro_batch_tokens
        tokens = min(gather(budget.tokens_that_fit([*self._models], free, least, recomputed)))
        vars(self)["micro_batch_tokens"] = tokens
        notify_once(f"From the GPU's free memory: --micro-batch-tokens {tokens}.")

    @functools.cached_property
    def _models(self) -> weakref.WeakSet[Transformer]:
        return weakref.WeakSet()

    @property
    def torch_device(self) -> torch.device:
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return torch.device(self.device)

    @property
    def torch_dtype(self) -> torch.dtype:
        if self.dtype != "auto":
            return getattr(torch, self.dtype)
        if self.torch_device.type != "cuda" or self.param_dtype != "float32":
            return self.torch_param_dtype
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16

    @property
    def torch_param_dtype(self) -> torch.dtype:
        return getattr(torch, self.param_dtype)

    @functools.cached_property
    def fused_logprobs(self) -> FusedLogprobs:
        return self.checked_head(hidden_size=80)

    def checked_head(self, hidden_size: int) -> FusedLogprobs:
        """The fused output head, after a check at this width."""
        if hidden_size not in self._heads:
            place = self.kernels, self.torch_device, self.torch_dtype
            try:
                self._heads[hidden_size] = select_logprobs(*place, notify_once, hidden_size)
            except KernelUnavailable as error:
                raise UsageError(f"--kernels {self.kernels}: {error}") from error
        return self._heads[hidden_size]

    @functools.cached_property
    def _heads(self) -> dict[int, FusedLogprobs]:
        return {}

    @functools.cached_property
    def _fast_paths(self) -> FastPaths:
        pays = self._chooses("compile") and self.kernels != "torch" and world.layout.tp == 1
        fuse = self.compile or (pays and not self.quantize and not before_ampere(self.torch_device))
        return FastPaths(self.kernels, fuse, self.torch_device, self.torch_dtype)

    @functools.cached_property
    def _pool(self) -> host.PinnedPool:
        return host.PinnedPool()

    @functools.cached_property
    def _stage(self) -> Stage:
        return Stage(self.torch_device, self._pool)

    @property
    def _streams(self) -> bool:
        return "parameters" in self.offload and world.mesh is None  # FSDP has its own way

    def load_device(self, key: str) -> torch.device:
        """Where to load the weight of this name, so that `apply` finds room for it."""
        streamed = self._streams and key.startswith("layers.")
        return torch.device("cpu") if streamed else self.torch_device

    def apply(self, model: Transformer) -> Transformer:
        """Give a model this precision, these kernels and these ways to save memory."""
        model.compute_dtype = self.torch_dtype
        self._models.add(model)
        if model.lm_head is not None:
            model.fused_logprobs = self.checked_head(model.config.hidden_size)
        self._fast_paths.apply(model)
        if self._streams:
            stream_blocks(model, self._pool)
        # Without it, backward would hold on to every block's copy of its weights.
        if self.activation_checkpointing or "parameters" in self.offload:
            recompute_blocks(model)
        if "idle" in self.offload:
            self._stage.add(model)
        vars(model)["compute"] = replace(self)  # for its optimiser; without what is cached here
        return model
