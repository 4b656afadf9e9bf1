"""Which implementation of a kernel to run."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch

from kernels.chips import before_ampere
from kernels.divergence import FusedDivergences, Head, torch_divergences
from kernels.int8 import Int8Product, torch_int8
from kernels.logprobs import FusedLogprobs, torch_logprobs
from kernels.pool_attention import PoolAttention, Reads, torch_pool_attention

Choice = Literal["auto", "triton", "torch"]
NextTokens = Callable[..., tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
_Kernel = TypeVar("_Kernel")


class KernelUnavailable(Exception):
    """A fast path cannot run here. The message gives the cause and the fix."""


def select_logprobs(
    choice: Choice,
    device: torch.device,
    dtype: torch.dtype,
    warn: Callable[[str], None],
    hidden_size: int = 80,  # for which the kernel is compiled
) -> FusedLogprobs:
    """Triton is only ever returned after it has matched its twin on this device and dtype.

    If it cannot, `triton` raises, and `auto` warns and falls back. Before Ampere, `auto` takes the
    twin on tensor cores, after the same check.
    """

    def checked() -> FusedLogprobs:
        kernel: FusedLogprobs = functools.partial(torch_logprobs, tensor_cores=True)
        if choice == "triton" or not before_ampere(device):
            kernel = _load_triton(device, dtype)
        _check_against_twin(kernel, device, dtype, hidden_size)
        return kernel

    return _select(choice, device, checked, warn) or torch_logprobs


def select_divergences(
    choice: Choice,
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, int],  # the student's and the teacher's, for which the kernel is compiled
    share: float,
    warn: Callable[[str], None],
) -> FusedDivergences:
    """As `select_logprobs`, for two heads and the divergence between them."""

    def checked() -> FusedDivergences:
        kernel: FusedDivergences = functools.partial(torch_divergences, tensor_cores=True)
        if choice == "triton" or not before_ampere(device):
            _load_triton(device, dtype)
            from kernels.divergence_triton import triton_divergences

            kernel = triton_divergences
        _check_divergences(kernel, device, dtype, widths, share)
        return kernel

    return _select(choice, device, checked, warn) or torch_divergences


def select_pool_attention(
    choice: Choice,
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int, int],  # the model's H, K and D, for which the kernel is compiled
    warn: Callable[[str], None],
) -> tuple[PoolAttention, int] | None:
    """As `select_logprobs`: Triton's attention over the pool and its tile, or else None."""

    def checked() -> tuple[PoolAttention, int]:
        _load_triton(device, dtype)
        from kernels.pool_attention_triton import most_queries, triton_pool_attention

        tile = most_queries(heads[0] // heads[1], dtype, device)
        _check_pool_attention(triton_pool_attention, device, dtype, heads, tile)
        return triton_pool_attention, tile

    return _select(choice, device, checked, warn)


def select_next_tokens(
    choice: Choice,
    device: torch.device,
    twin: NextTokens,  # `generate.next_tokens`
    sampling: Any,
    vocab_size: int,
    warn: Callable[[str], None],
) -> NextTokens:
    """As `select_logprobs`, for the sampler with these settings."""

    def checked() -> NextTokens:
        _load_triton(device, torch.float32)
        from kernels.draw_triton import triton_next_tokens

        _check_next_tokens(triton_next_tokens, twin, device, sampling, vocab_size)
        return triton_next_tokens

    return _select(choice, device, checked, warn) or twin


@functools.cache
def select_int8(
    choice: Choice, device: torch.device, dtype: torch.dtype, warn: Callable[[str], None]
) -> Int8Product:
    """As `select_logprobs`, for the int8 product."""
    if choice == "auto" and before_ampere(device):
        return torch_int8

    def checked() -> Int8Product:
        _load_triton(device, dtype)
        from kernels.int8_triton import triton_int8

        generator = torch.Generator().manual_seed(0)
        x = torch.randn(70, 272, generator=generator).to(device, dtype)
        weight = torch.randint(-127, 128, (80, 272), generator=generator).to(device, torch.int8)
        scale = torch.rand(80, 1, generator=generator).to(device, dtype)

        def results(product: Int8Product) -> dict[str, torch.Tensor]:
            return {f"int8 product of {n} rows": product(x[:n], weight, scale) for n in (3, 70)}

        compare("Triton", results, triton_int8, torch_int8)
        return triton_int8

    return _select(choice, device, checked, warn) or torch_int8


def compare(
    name: str,
    results: Callable[[_Kernel], Mapping[str, torch.Tensor]],
    fast: _Kernel,
    baseline: _Kernel,
    dtype: torch.dtype | None = None,  # whose rounding to allow for; by default each result's own
    fix: str = "use --kernels torch",
) -> None:
    """Raise `KernelUnavailable` unless `fast` runs and gives the results of `baseline`."""
    expected = results(baseline)
    try:
        actual = results(fast)
    except Exception as error:  # compilers and drivers raise all kinds
        raise KernelUnavailable(
            f"{name} failed ({type(error).__name__}: {error}); {fix}"
        ) from error
    for key, want in expected.items():
        gap = float((actual[key] - want).detach().abs().max() / want.detach().abs().max())
        if not gap <= max(1e-4, 4 * torch.finfo(dtype or want.dtype).eps):  # NaN fails too
            raise KernelUnavailable(f"{name}'s {key} is off by {gap:.2%} on {want.device}; {fix}")


def _select(
    choice: Choice,
    device: torch.device,
    checked: Callable[[], _Kernel],
    warn: Callable[[str], None],
) -> _Kernel | None:
    """The Triton kernel, or None for its twin."""
    if choice == "torch" or (choice == "auto" and device.type != "cuda"):
        return None
    try:
        return checked()
    except KernelUnavailable as error:
        if choice == "triton":
            raise
        warn(f"falling back to the slower torch kernels: {error}")
        return None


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
def _check_against_twin(
    kernel: FusedLogprobs, device: torch.device, dtype: torch.dtype, d: int
) -> None:
    """Compare values and gradients on sizes that take several tiles and end inside one.

    On a GPU, backward also meets a kept chunk, a repeated one and a partial one.
    """
    # With more tokens than d, not all logits are kept. The interpreter is slow, and builds nothing.
    n, d, vocab = (d + 50, d, 16_400) if device.type == "cuda" else (130, 80, 656)
    generator = torch.Generator(device).manual_seed(0)  # leaves the run's random numbers alone
    normal = functools.partial(torch.randn, generator=generator, device=device)
    hidden, weight = normal(n, d, dtype=dtype), normal(vocab, d, dtype=dtype).div_(math.sqrt(d))
    targets = torch.randint(vocab, (n,), generator=generator, device=device)
    upstream = normal(2, n).unbind()
    inputs = hidden.requires_grad_(), weight.requires_grad_()

    names = "logp", "entropy", "hidden gradient", "weight gradient"

    def results(fused: FusedLogprobs) -> dict[str, torch.Tensor]:
        outputs = fused(hidden, weight, targets, 0.7)
        gradients = torch.autograd.grad(outputs, inputs, upstream)
        return dict(zip(names, (*outputs, *gradients), strict=True))

    compare("the fused head", results, kernel, torch_logprobs)


@torch.enable_grad()
def _check_divergences(
    kernel: FusedDivergences,
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, int],
    share: float,
) -> None:
    """Several tiles that end inside one; on a GPU also a whole chunk and a partial one."""
    n, vocab = (300, 8208) if device.type == "cuda" else (70, 272)
    generator = torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device=device)
    student, teacher = (
        Head(normal(n, d, dtype=dtype), normal(vocab, d, dtype=dtype).div_(math.sqrt(d)), heat)
        for d, heat in zip(widths, (0.7, 0.9), strict=True)
    )
    upstream = normal(2, n).unbind()
    inputs = student.hidden.requires_grad_(), student.weight.requires_grad_()

    def results(fused: FusedDivergences) -> dict[str, torch.Tensor]:
        outputs = fused(student, teacher, share)
        hidden, weight = torch.autograd.grad(outputs[:2], inputs, upstream)
        return {"value": torch.cat(outputs), "hidden gradient": hidden, "weight gradient": weight}

    compare("the fused divergence", results, kernel, torch_divergences)


def _check_pool_attention(
    kernel: PoolAttention,
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int, int],
    tile: int,
) -> None:
    """A full tile and a lone query, over scattered keys of which each sees most, or the latest.

    On a GPU they also repeat to make a long pass, which takes a build of its own.
    """
    (H, K, D), generator = heads, torch.Generator().manual_seed(0)
    pool = torch.randn(300, 2, K, D, generator=generator).to(device, dtype)
    queries = torch.randn(4096 if device.type == "cuda" else tile + 1, H, D, generator=generator)

    def results(attend: PoolAttention) -> dict[str, torch.Tensor]:
        outputs = []
        for T in sorted({tile + 1, len(queries)}):
            tiles = [[i, min(i + tile, T), 0, 290 - i % 7] for i in range(0, T, tile)]
            at = torch.arange(290)
            keys = torch.stack([at * 7 % 300, at, at % 3 // 2, T - at % 5 // 4]).to(device).int()
            positions, table = 200 + torch.arange(T, device=device) % 90, torch.tensor(tiles)
            reads = Reads(positions, positions, table.to(device).int(), keys, tiles)
            q = queries[:T].to(device, dtype)
            outputs += [attend(q, pool, reads, window) for window in (None, 100)]
        return {"attention": torch.cat(outputs)}

    compare("Triton", results, kernel, torch_pool_attention)


def _check_next_tokens(
    kernel: NextTokens, twin: NextTokens, device: torch.device, sampling: Any, vocab_size: int
) -> None:
    """A few likely tokens in each row, a stop token among them, so that rounding changes no draw.

    The rows have enough of them, and are enough, for any edit to the twin's filters to show.
    """
    rows, generator = 64 if device.type == "cuda" else 8, torch.Generator().manual_seed(0)
    spread = torch.linspace(0.2, 3, rows)[:, None] * (sampling.temperature or 1)
    logits = torch.randn(rows, vocab_size, generator=generator) * spread
    likely = torch.rand(rows, vocab_size, generator=generator) < 100 / vocab_size
    likely[:, list(sampling.stop_ids[:1])] = True
    logits = torch.where(likely, logits, -15 * (sampling.temperature or 1) - 5 * spread).to(device)
    uniform = torch.rand(rows, generator=generator, dtype=torch.float64).to(device)
    seen = (torch.rand(rows, vocab_size, generator=generator) < 0.5).to(device)
    penalised = seen if sampling.repetition_penalty != 1 else None
    bans = [True, torch.arange(rows, device=device) % 2 == 0][: 1 + (sampling.min_new_tokens > 0)]

    def results(draw: NextTokens) -> dict[str, torch.Tensor]:
        draws = [draw(logits.clone(), uniform, penalised, may_stop, sampling) for may_stop in bans]
        tokens, logp, entropy = map(torch.cat, zip(*draws, strict=True))
        return {"token": 1 + tokens.float(), "log-probability": logp - 1, "entropy": entropy + 1}

    compare("the sampling kernel", results, kernel, twin)


def __getattr__(name: str) -> Any:
    """For programs that use a name which has left this file."""
    return importlib.import_module("infra.moved").find_name(__name__, name)
