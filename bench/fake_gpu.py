"""Make a CPU allocate what a GPU would: the GPU's paths, with kernels that compute nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


class _Attention(torch.autograd.Function):
    """FlexAttention keeps its inputs, its output and a log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any) -> Tensor:
        out = torch.empty_like(q)
        ctx.save_for_backward(q, k, v, out, q.new_empty(q.shape[:-1], dtype=torch.float32))
        ctx.others = (None,) * len(mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *map(torch.empty_like, ctx.saved_tensors[:3]), *ctx.others


class _Norm(torch.autograd.Function):
    """CUDA's RMSNorm is one kernel, which keeps its input and a number per row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1]))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), torch.empty_like(weight), None


def _graph(step: Any, device: torch.device) -> Any:
    """A replay allocates nothing."""
    out = step()
    return lambda: out


def _multiply(a: Tensor, b: Tensor, scale: float, out: Tensor, add: bool = False) -> Tensor:
    """Tensor cores need no float32 copies of their operands."""
    return out


@contextmanager
def gpu_paths() -> Iterator[None]:
    """For a script with `--device cpu --kernels triton`, on fake tensors."""
    from kernels.int8_triton import triton_int8
    from kernels.logprobs_triton import triton_logprobs

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    stand_ins = {
        "triton.runtime.jit.JITFunction.run": nothing,
        "kernels.select._load_triton": lambda *_: triton_logprobs,
        "kernels.select.compare": nothing,
        "infra.accel.adam.compare": nothing,
        "infra.accel.quantize.select_int8": lambda *_: triton_int8,
        "infra.accel.fast_paths.FastPaths._gpu_paths": True,
        "infra.accel.fast_paths.FastPaths._first_right": lambda self, name, plugs, *_: plugs[:1],
        "infra.accel.fast_paths.cuda_graph": _graph,
        "infra.accel.flex._compiled": lambda: _Attention.apply,
        "model.rms_norm": _Norm.apply,
        "kernels.chunked_softmax.multiply": _multiply,
        "kernels.logits.multiply": _multiply,
        "kernels.cpu_linear._linears": lambda model: [],
        "kernels.onednn.is_faster": lambda: False,
        "infra.accel.host.is_apart_from": lambda device: True,
    }
    with ExitStack() as stack:
        for name, value in stand_ins.items():
            stack.enter_context(mock.patch(name, value))
        yield
