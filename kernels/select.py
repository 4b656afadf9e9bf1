"""Which implementation of a kernel to run."""

import math
from collections.abc import Callable
from typing import Literal

import torch

from kernels.logprobs import FusedLogprobs, torch_logprobs


class KernelUnavailable(Exception):
    """The Triton kernel cannot run here. The message gives the cause and the fix."""


def select_logprobs(
    choice: Literal["auto", "triton", "torch"],
    device: torch.device,
    dtype: torch.dtype,
    warn: Callable[[str], None],
) -> FusedLogprobs:
    """Triton is only ever returned after it has matched its twin on this device and dtype.

    If it cannot, `triton` raises, and `auto` warns and falls back.
    """
    if choice == "torch" or (choice == "auto" and device.type != "cuda"):
        return torch_logprobs
    try:
        kernel = _load_triton(device, dtype)
        _check_against_twin(kernel, device, dtype)
    except KernelUnavailable as error:
        if choice == "triton":
            raise
        warn(f"falling back to the slower torch kernels: {error}")
        return torch_logprobs
    return kernel


def _load_triton(device: torch.device, dtype: torch.dtype) -> FusedLogprobs:
    try:
        from triton import knobs

        from kernels.logprobs_triton import triton_logprobs
    except ImportError as error:
        raise KernelUnavailable(
            f"Triton cannot be imported ({error}); install it (Linux only), or use --kernels torch"
        ) from error
    if device.type != "cuda" and not knobs.runtime.interpret:
        raise KernelUnavailable(
            f"Triton needs a GPU, but the device is {device}; use --kernels torch, "
            "or set TRITON_INTERPRET=1 to run it slowly on the CPU"
        )
    if knobs.runtime.interpret and dtype == torch.bfloat16:
        raise KernelUnavailable(
            "Triton's interpreter multiplies bfloat16 wrongly; "
            "use --dtype float32, or --kernels torch"
        )
    return triton_logprobs


@torch.enable_grad()
def _check_against_twin(kernel: FusedLogprobs, device: torch.device, dtype: torch.dtype) -> None:
    """Compare values and gradients on sizes that take several tiles and end inside one."""
    n, d, vocab = 130, 80, 656
    generator = torch.Generator().manual_seed(0)  # the run's own random numbers are left alone
    hidden = torch.randn(n, d, generator=generator).to(device, dtype)
    weight = (torch.randn(vocab, d, generator=generator) / math.sqrt(d)).to(device, dtype)
    targets = torch.randint(vocab, (n,), generator=generator).to(device)
    upstream = torch.randn(2, n, generator=generator).to(device).unbind()
    inputs = hidden.requires_grad_(), weight.requires_grad_()

    def results(fused: FusedLogprobs) -> list[torch.Tensor]:
        outputs = fused(hidden, weight, targets, 0.7)
        return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, inputs, upstream))]

    try:
        actual = results(kernel)
    except Exception as error:  # compilers and drivers raise all kinds
        raise KernelUnavailable(
            f"Triton failed on {device} ({type(error).__name__}: {error}); use --kernels torch"
        ) from error
    names = "logp", "entropy", "hidden gradient", "weight gradient"
    for name, got, want in zip(names, actual, results(torch_logprobs), strict=True):
        gap = float((got - want).abs().max() / want.abs().max())
        if not gap <= max(1e-4, 4 * torch.finfo(want.dtype).eps):  # NaN fails too
            raise KernelUnavailable(
                f"Triton's {name} is off by {gap:.2%} on {device}; use --kernels torch"
            )
