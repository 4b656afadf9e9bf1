"""The half of `bench counts` that runs inside a checkout, on that checkout's own fake GPU.

A CPU stands in for the GPU, so a tensor counts as the GPU's if it derives from a model's weights.
"""

import json
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench import fake_gpu, fake_tensors, memory
from bench.memory_jobs import Job
from infra.run import Run

_PICKS = "embedding", "index", "index_select", "gather"  # read no more than they write
_PUTS = "index_copy_", "index_put_", "index_add_", "scatter_", "scatter_add_"
_FREE = "empty", "new_empty", "empty_like", "empty_strided", "detach", "_unsafe_view", "alias"
counts: Counter[str] = Counter()
_on_gpu: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _tensors(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor) and x.is_cpu]


def _is_gpus(x: Tensor) -> bool:
    return fake_tensors._is_fake(x) or x.untyped_storage() in _on_gpu


def _launch(*touched: Any) -> None:
    counts["kernels"] += 1
    counts["bytes"] += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in _tensors(touched))


class _Counting(fake_tensors.FakeTensors):
    latest: "_Counting"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _Counting.latest, name = self, op.overloadpacket.__name__
        out, inputs = super().__torch_dispatch__(op, types, args, kwargs), _tensors(args, kwargs)
        if op.is_view or not any(map(_is_gpus, inputs)):
            return out
        _on_gpu.update(x.untyped_storage() for x in _tensors(out))
        counts["reads"] += name in ("_local_scalar_dense", "nonzero")
        if name in _PICKS or name in _PUTS:
            _launch(*[out if name in _PICKS else inputs[1:]] * 2)
        elif name not in (*_FREE, "_local_scalar_dense"):
            _launch(inputs[name in ("copy_", "zero_", "fill_", "new_zeros", "zeros_like") :], out)
        return out


def _counted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        out = function(*args, **kwargs)
        _launch(args, out)
        return out

    return call


def _triton(kernel: Any, *args: Any, **kwargs: Any) -> None:
    attends = "attention" in kernel.__module__ or "decode" in kernel.__module__
    _launch(() if attends else args, args[:1] * (kernel.__name__ == "_draw_kernel"))


def _graph(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    before, out = counts.copy(), step()
    inside = counts - before
    counts["captures"] += 1
    return lambda: (counts.update(inside), out)[1]


def _reading(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def read(x: Tensor) -> Any:
        if not _is_gpus(x):
            return method(x)
        counts["reads"] += 1
        copy = x.clone()
        _on_gpu.discard(copy.untyped_storage())
        return method(copy)

    return read


@contextmanager
def _gpu_paths(card: float) -> Iterator[None]:
    with ExitStack() as stack:

        def patch(target: str, value: Any) -> None:
            stack.enter_context(mock.patch(target, value))

        patch("bench.fake_gpu._graph", _graph)
        patch("bench.fake_gpu._multiply", _counted(fake_gpu._multiply))
        for kind in ("_Norm", "_Attention"):
            for side in ("forward", "backward"):
                function = _counted(getattr(getattr(fake_gpu, kind), side))
                patch(f"bench.fake_gpu.{kind}.{side}", staticmethod(function))
        stack.enter_context(fake_gpu.gpu_paths())
        patch("triton.runtime.jit.JITFunction.run", _triton)
        patch("torch.Tensor.tolist", _reading(Tensor.tolist))
        patch("torch.Tensor.cpu", _reading(Tensor.cpu))
        if "infra.accel.budget" in sys.modules:  # this checkout sizes its micro-batches
            patch("infra.accel.compute.Compute._chooses", lambda _, flag: flag != "compile")
            patch("infra.accel.compute.Compute.micro_batch_tokens", 2048)
            patch("infra.accel.budget.free_bytes", lambda _: card - _Counting.latest.held["device"])
        yield


def main(job: str, card: str) -> None:
    steps, log = [], Run.log

    def logged(run: Run, stats: Any) -> None:
        log(run, stats)
        steps.append(counts | Counter(budget=run._inputs.compute.micro_batch_tokens))
        counts.clear()

    with (
        mock.patch.multiple(
            memory, FakeTensors=_Counting, gpu_paths=lambda: _gpu_paths(float(card) * 1e9)
        ),
        mock.patch.object(Run, "log", logged),
    ):
        peak = memory._predict_without_gpu(Job(**json.loads(job)), cpu=False).device
    print(json.dumps(dict(steps[-1], peak=peak)))


if __name__ == "__main__":
    main(*sys.argv[1:])
