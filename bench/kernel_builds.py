"""How each Triton kernel is built for each chip: its loads, registers, spills and shared memory.

    python -m bench kernel-builds
    python -m bench kernel-builds --chips sm_90 --kernels head-forward --tile 2

No GPU is needed, and nothing runs on one. Each kernel's own wrapper is called on tensors that have
Llama 3.1 8B's shapes and no memory. Its launch is caught, specialised by Triton's own binder as it
would be on that chip, and compiled. Exits with status 1 if a kernel does not fit its chip.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args
from unittest import mock

import torch
import triton
import tyro
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from generate import Sampling
from kernels.adamw import BLOCK, Moments, Step
from kernels.adamw_triton import triton_adamw
from kernels.divergence import Head
from kernels.divergence_triton import triton_divergences
from kernels.draw_triton import triton_next_tokens
from kernels.int8_triton import triton_int8
from kernels.logprobs_triton import TILES, triton_logprobs
from kernels.pool_attention import Reads
from kernels.pool_attention_triton import triton_pool_attention

ChipName = Literal["sm_75", "sm_80", "sm_89", "sm_90", "gfx942"]
KernelName = Literal[
    "head-forward",
    "head-backward-kept",
    "head-backward-repeated",
    "divergence-softmaxes",
    "divergence-mixture",
    "divergence-gradient",
    "pool-decode",
    "pool-merge",
    "pool-prefill",
    "draw",
    "draw-filtered",  # with top-k, top-p, a repetition penalty and a ban on stopping
    "adamw-bfloat16",  # the type is the moments'
    "adamw-int8",
    "int8-8",  # the number is the rows
    "int8-128",
]


@dataclass(frozen=True)
class Args:
    chips: tuple[ChipName, ...] = get_args(ChipName)  # T4, A100, L4 or RTX 4090, H100, MI300X.
    kernels: tuple[KernelName, ...] = get_args(KernelName)  # The launches to build.
    # The type of the products. auto is float16 on sm_75, and bfloat16 on the others.
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    tile: int = 0  # Which of the head's TILES to build.
    tokens: int = 8192  # Rows of hidden states. Above --hidden-size, backward repeats chunks.
    vocab_size: int = 128_256  # Rows of the head's weight.
    hidden_size: int = 4096  # Columns of every weight.
    teacher_size: int = 8192  # Columns of a teacher's head.
    heads: int = 32  # Query heads.
    kv_heads: int = 8  # Key/value heads.
    head_dim: int = 128  # The size of each.


class Chip(NamedTuple):
    target: GPUTarget
    shared: int  # the most bytes of shared memory that one program may have
    dtype: torch.dtype


CHIPS = {
    "sm_75": Chip(GPUTarget("cuda", 75, 32), 64 * 1024, torch.float16),
    "sm_80": Chip(GPUTarget("cuda", 80, 32), 163 * 1024, torch.bfloat16),
    "sm_89": Chip(GPUTarget("cuda", 89, 32), 99 * 1024, torch.bfloat16),
    "sm_90": Chip(GPUTarget("cuda", 90, 32), 227 * 1024, torch.bfloat16),
    "gfx942": Chip(GPUTarget("hip", "gfx942", 64), 64 * 1024, torch.bfloat16),
}


class Launch(NamedTuple):
    kernel: JITFunction
    args: tuple[Any, ...]
    options: dict[str, Any]  # keyword arguments, such as tile sizes and warps


class Build(NamedTuple):
    """Instructions are counted as they stand in the assembly, so a loop's body counts once."""

    loads: Counter[int]  # from global memory to registers, by bytes per thread
    copies: Counter[int]  # asynchronous, from global to shared memory, likewise
    stores: Counter[int]
    registers: int  # per thread
    spilled: int  # bytes per thread
    shared: int  # bytes per program
    matrix: str  # the matrix instruction, or ""
    atomics: int


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _head(args: Args, dtype: torch.dtype) -> None:
    hidden = _empty(args.tokens, args.hidden_size, dtype=dtype).requires_grad_()
    weight = _empty(args.vocab_size, args.hidden_size, dtype=dtype).requires_grad_()
    targets = _empty(args.tokens, dtype=torch.int64)
    logp, entropy = triton_logprobs(hidden, weight, targets, 0.7, TILES[args.tile])
    (logp + entropy).sum().backward()


def _divergence(args: Args, dtype: torch.dtype) -> None:
    student, teacher = (
        Head(_empty(args.tokens, d, dtype=dtype), _empty(args.vocab_size, d, dtype=dtype), 0.7)
        for d in (args.hidden_size, args.teacher_size)
    )
    student.hidden.requires_grad_()
    triton_divergences(student, teacher, 0.5).student.sum().backward()


def _pool(args: Args, dtype: torch.dtype, tokens: int) -> None:
    shapes = (tokens, args.heads, args.head_dim), (50_000, 2, args.kv_heads, args.head_dim)
    q, pool = (_empty(*shape, dtype=dtype) for shape in shapes)
    positions, slots = _empty(2, tokens, dtype=torch.int64)
    tiles, keys = _empty(17, 4, dtype=torch.int32), _empty(4, 54_321, dtype=torch.int32)
    triton_pool_attention(q, pool, Reads(positions, slots, tiles, keys, []), None)


def _draw(args: Args, dtype: torch.dtype, filtered: bool) -> None:
    logits = _empty(256, args.vocab_size, dtype=torch.float32)
    seen, uniform = torch.empty_like(logits, dtype=torch.bool), _empty(256, dtype=torch.float64)
    sampling = Sampling(top_k=50, top_p=0.9, repetition_penalty=1.1) if filtered else Sampling()
    triton_next_tokens(logits, uniform, seen if filtered else None, not filtered, sampling)


def _adamw(args: Args, dtype: torch.dtype, moments: torch.dtype) -> None:
    """The head's weight, which is kept in bfloat16 or else in float32."""
    rows, columns = args.vocab_size, args.hidden_size
    weight = _empty(rows, columns, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    state = [_empty(rows, columns, dtype=moments) for _ in range(2)]
    if moments == torch.uint8:
        state += [_empty(rows, columns // BLOCK, dtype=torch.float32) for _ in range(2)]
    step = Step(1.0, 0.1, 0.001, 1.0, 3e-6, 1.0, 1e-8, key=12_345, stride=columns)
    triton_adamw(weight, torch.empty_like(weight), Moments(*state), step)


def _int8(args: Args, dtype: torch.dtype, rows: int) -> None:
    outs, ins = args.heads * args.head_dim, args.hidden_size
    weight, scale = _empty(outs, ins, dtype=torch.int8), _empty(outs, 1, dtype=dtype)
    triton_int8(_empty(rows, ins, dtype=dtype), weight, scale)


# The call that makes each launch, the kernel that it launches, and the value of KEPT if it has one.
_CALLS: dict[str, tuple[Callable[[Args, torch.dtype], None], str, bool | None]] = {
    "head-forward": (_head, "_forward_kernel", None),
    "head-backward-kept": (_head, "_backward_kernel", True),
    "head-backward-repeated": (_head, "_backward_kernel", False),
    "divergence-softmaxes": (_divergence, "_softmaxes_kernel", None),
    "divergence-mixture": (_divergence, "_mixture_kernel", None),
    "divergence-gradient": (_divergence, "_gradient_kernel", None),
    "pool-decode": (partial(_pool, tokens=128), "_tile_kernel", None),
    "pool-merge": (partial(_pool, tokens=128), "_merge_kernel", None),
    "pool-prefill": (partial(_pool, tokens=4096), "_tile_kernel", None),
    "draw": (partial(_draw, filtered=False), "_draw_kernel", None),
    "draw-filtered": (partial(_draw, filtered=True), "_draw_kernel", None),
    "adamw-bfloat16": (partial(_adamw, moments=torch.bfloat16), "_adamw_kernel", None),
    "adamw-int8": (partial(_adamw, moments=torch.uint8), "_adamw_kernel", None),
    "int8-8": (partial(_int8, rows=8), "_product_kernel", None),
    "int8-128": (partial(_int8, rows=128), "_product_kernel", None),
}


def capture(name: str, chip: Chip, args: Args) -> Launch:
    """The first such launch that the kernel's wrapper makes when it finds itself on this chip."""
    (call, kernel_name, kept), launches = _CALLS[name], []

    def run(kernel: JITFunction, *values: Any, grid: Any, warmup: bool, **options: Any) -> None:
        named = dict(zip(kernel.arg_names, values, strict=False)) | options
        if kernel.__name__ == kernel_name and named.get("KEPT") == kept:
            launches.append(Launch(kernel, values, options))

    amd = chip.target.backend == "hip"
    old = not amd and chip.target.arch < 80
    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch("torch.version.hip", "any version" if amd else None),
        mock.patch("kernels.pool_attention_triton.before_ampere", return_value=old),
    ):
        call(args, chip.dtype if args.dtype == "auto" else getattr(torch, args.dtype))
    if not launches:
        raise ValueError(f"{name} is not launched at these sizes; change them, or --kernels")
    return launches[0]


def specialise(launch: Launch, chip: Chip) -> tuple[ASTSource, dict[str, Any]]:
    """The steps of `JITFunction.run` that decide what is compiled, with no driver to ask."""
    kernel, backend = launch.kernel, make_backend(chip.target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*launch.args, **launch.options)
    options, signature, constants, attributes = kernel._pack_args(backend, launch.options, *bound)
    return ASTSource(kernel, signature, constants, attributes), vars(options)


def build(launch: Launch, chip: Chip) -> Build:
    source, options = specialise(launch, chip)
    compiled = triton.compile(source, chip.target, options)
    return _read_amd(compiled) if chip.target.backend == "hip" else _read_nvidia(compiled)


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)


def _read_nvidia(compiled: Any) -> Build:
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)

    def widths(verb: str) -> Counter[int]:
        found = re.findall(rf"\b{verb}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
        return Counter(int(lanes or 1) * int(bits) // 8 for lanes, bits in found)

    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", ptx)
    matrix = re.search(r"\b(wgmma|mma)\.(mma_async|sync)", ptx)
    return Build(
        loads=widths("ld"),
        copies=Counter(int(size, 0) for size in copies),
        stores=widths("st"),
        registers=_number(r"REG:(\d+)", usage),
        spilled=_number(r"STACK:(\d+)", usage),  # these kernels have no other use for a stack
        shared=compiled.metadata.shared,
        matrix=matrix[1] if matrix else "",
        atomics=len(re.findall(r"\b(?:atom|red)\.", ptx)),
    )


def _read_amd(compiled: Any) -> Build:
    assembly, sizes = compiled.asm["amdgcn"], {"byte": 1, "short": 2, "dword": 4}

    def widths(verb: str) -> Counter[int]:
        pattern = rf"\b(?:global|buffer)_{verb}_[us]?(byte|short|dword)(?:x(\d))?"
        return Counter(sizes[unit] * int(n or 1) for unit, n in re.findall(pattern, assembly))

    return Build(
        loads=widths("load"),
        copies=Counter(),  # Triton pipelines through registers on gfx942
        stores=widths("store"),
        registers=_number(r"\.vgpr_count: +(\d+)", assembly),
        spilled=_number(r"\.private_segment_fixed_size: +(\d+)", assembly),
        shared=compiled.metadata.shared,
        matrix="mfma" if "v_mfma_" in assembly else "",
        atomics=len(re.findall(r"\b(?:global|buffer|flat)_atomic", assembly)),
    )


def _by_width(counts: Counter[int]) -> str:
    return ", ".join(f"{counts[size]} x {size}" for size in sorted(counts, reverse=True)) or "-"


def main(args: Args) -> None:
    if triton.knobs.runtime.interpret:
        sys.exit("interpreted kernels cannot be compiled; unset TRITON_INTERPRET")
    if not 0 <= args.tile < len(TILES):
        sys.exit(f"--tile {args.tile} does not exist; use 0 to {len(TILES) - 1}")
    print(f"Compiled by Triton {triton.__version__}, and not run.", end=" ")
    print("Loads, copies and stores are instructions x bytes per thread.\n")
    print("| Kernel | Chip | Loads | Async copies | Stores | Registers | Spilled bytes ", end="")
    print("| Shared KiB | Matrix instruction |\n" + "|---" * 9 + "|")
    too_large = []
    for name, chip in itertools.product(args.kernels, args.chips):
        built, limit = build(capture(name, CHIPS[chip], args), CHIPS[chip]), CHIPS[chip].shared
        cells = [name, chip, *map(_by_width, (built.loads, built.copies, built.stores))]
        cells += [str(built.registers), str(built.spilled)]
        cells += [f"{built.shared / 1024:.3g} of {limit // 1024}", built.matrix or "-"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if built.shared > limit:
            too_large.append(f"{name} on {chip}")
    if too_large:
        sys.exit(f"too much shared memory: {', '.join(too_large)}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
