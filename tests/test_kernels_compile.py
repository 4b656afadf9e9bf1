"""The Triton kernels build for real chips, which takes no GPU."""

import re

import pytest
import torch

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("interpreted kernels cannot be compiled", allow_module_level=True)

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from kernels import logprobs_triton  # noqa: E402

CHIPS = {  # target, KiB of shared memory per block, assembly language, matrix instruction
    # sm_80 has 163 KiB, but its consumer siblings run the same tiles in 99.
    "sm_80": (GPUTarget("cuda", 80, 32), 99, "ptx", r"mma\.sync.*bf16"),
    "sm_90": (GPUTarget("cuda", 90, 32), 227, "ptx", r"wgmma\.mma_async.*bf16"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64, "amdgcn", r"v_mfma_f32.*bf16"),
}
TYPES = {
    **dict.fromkeys(["hidden", "weight", "chunk", "grad_logits"], "*bf16"),
    **dict.fromkeys(["tops", "totals", "moments", "target_logits"], "*fp32"),
    **dict.fromkeys(["hits", "bases", "slopes"], "*fp32"),
    "targets": "*i64",
    "scale": "fp32",
}


def build(kernel, target):
    """Specialise as a launch on contiguous Llama 3 8B tensors would, and compile."""
    tiling = logprobs_triton._tiling(torch.bfloat16, amd=target.backend == "hip")
    options = {name: tiling.pop(name) for name in list(tiling) if name not in kernel.arg_names}
    known = {**tiling, "D": 4096, "SPAN": logprobs_triton._SPAN}
    known |= dict.fromkeys(["hidden_step", "weight_step", "chunk_step"], 1)
    constants = {name: known[name] for name in kernel.arg_names if name in known}
    signature = {
        name: "constexpr" if name in known else TYPES.get(name, "i32") for name in kernel.arg_names
    }
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, name in enumerate(kernel.arg_names)
        if name not in {*known, *kernel.do_not_specialize, "scale"}
    }
    return triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)


@pytest.mark.parametrize("kernel", ["_forward_kernel", "_backward_kernel"])
@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_fit_shared_memory_and_use_matrix_instructions(chip, kernel):
    target, shared_kib, language, matrix_instruction = CHIPS[chip]
    compiled = build(getattr(logprobs_triton, kernel), target)
    assembly = compiled.asm[language]
    assert compiled.metadata.shared <= shared_kib * 1024
    assert re.search(matrix_instruction, assembly)
    assert not re.search(r"\batom\.|\bred\.|global_atomic|buffer_atomic", assembly)
    if target.backend == "cuda":  # loads are 16 bytes wide and overlap the arithmetic
        assert "cp.async.cg" in assembly
