"""The int8 product against float64. Without a GPU, Triton's cases run in a child process."""

import os
import subprocess
import sys

import pytest
import torch
from test_kernels_logprobs import DEVICE, HAS_TRITON, INTERPRETED, TRITON_RUNS_HERE

from kernels.int8 import cpu_int8, torch_int8
from kernels.select import select_int8

DTYPES = [torch.float32] + [torch.bfloat16] * (not INTERPRETED)


def assert_right(product, device, dtype, rows, outs, ins, tolerance):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, 2 * ins, generator=generator).to(device, dtype)[:, ::2]
    weight = torch.randint(-127, 128, (outs, ins), generator=generator).to(device, torch.int8)
    scale = torch.rand(outs, 1, generator=generator).to(device, dtype)
    y, expected = product(x, weight, scale), x.double() @ (weight * scale.double()).T
    assert y.dtype == dtype and (y - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("sizes", [(1, 7, 5), (17, 33, 144), (130, 64, 200), (300, 8, 16)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("choice", ["torch"] + ["triton"] * TRITON_RUNS_HERE)
def test_the_product_is_right_on_awkward_sizes(choice, dtype, sizes):
    product = select_int8(choice, torch.device(DEVICE), dtype, pytest.fail)
    assert (product is torch_int8) == (choice == "torch")
    assert_right(product, DEVICE, dtype, *sizes, 1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("sizes", [(1, 7, 16), (9, 33, 40), (70, 6, 144)])
def test_the_cpus_fused_product_is_right_to_bfloat16(sizes):
    assert_right(cpu_int8, "cpu", torch.float32, *sizes, 0.02)


@pytest.mark.skipif(TRITON_RUNS_HERE or not HAS_TRITON, reason="no child process is needed")
def test_all_of_this_holds_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-k", "awkward and triton", __file__]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stdout + child.stderr
