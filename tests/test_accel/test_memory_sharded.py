"""The optimiser on DTensors, in two real processes, against one process on plain tensors."""

import subprocess
import sys
from pathlib import Path

import torch
from scripts import ROOT
from torch import nn

from infra.accel import host
from infra.accel.compute import Compute
from infra.optim import OptimArgs, Optimizer
from infra.record import checkpoint

# Shape, dtype and the dimension cut: unevenly, by columns, leaving a rank none, or not at all.
WEIGHTS = {
    "rows": ((7, 64), torch.bfloat16, 0),
    "columns": ((6, 128), torch.bfloat16, 1),
    "head": ((1, 64), torch.float32, 0),
    "vector": ((9,), torch.bfloat16, 0),
    "plain": ((3, 64), torch.float32, None),
}


def build(cut, compute):
    module = nn.Module()
    module.compute = compute
    for name, value in drawn(0, cut).items():
        module.register_parameter(name, nn.Parameter(value))
    return module, Optimizer(module, OptimArgs(0.01, max_grad_norm=0, optim_dtype="int8"), 9)


def drawn(seed, cut):
    torch.manual_seed(seed)
    return {k: cut(torch.randn(shape).to(dtype), dim) for k, (shape, dtype, dim) in WEIGHTS.items()}


def step(module, optimizer, cut):
    for name, grad in drawn(optimizer.steps + 1, cut).items():
        getattr(module, name).grad = grad
    return optimizer.step()["grad_norm"]


def uncut(x, dim):
    return x


def rank_main(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    host.is_apart_from = lambda device: True

    def cut(x, dim):
        return x if dim is None else distribute_tensor(x, mesh, [Shard(dim)])

    module, optimizer = build(cut, Compute("cpu", offload=("optimizer",)))
    dcp.load(optimizer.tensors(), checkpoint_id=folder / "one")
    optimizer.steps = 1
    print(step(module, optimizer, cut))
    dcp.save(optimizer.tensors(), checkpoint_id=folder / "two")
    torch.distributed.destroy_process_group()


def test_8_bit_state_moves_from_one_rank_to_two_and_back_and_rounds_alike(tmp_path):
    module, optimizer = build(uncut, None)
    step(module, optimizer, uncut)
    checkpoint.save(tmp_path / "one", optimizer.tensors(), {})
    norm = step(module, optimizer, uncut)

    code = "import sys; sys.path.append('tests'); from test_accel.test_memory_sharded import *; "
    calls = [f"rank_main({rank}, Path({str(tmp_path)!r}))" for rank in range(2)]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", code + call], **options) for call in calls]
    try:
        norms = [float(rank.communicate(timeout=200)[0].split()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    torch.testing.assert_close(norms, [norm] * 2, rtol=1e-5, atol=0)

    loaded = build(uncut, None)[1].tensors()
    checkpoint.load_into(Path(tmp_path / "two"), loaded)
    assert loaded["adamw.policy.columns.exp_avg"].dtype == torch.uint8
    torch.testing.assert_close(loaded, optimizer.tensors(), rtol=1e-6, atol=0)
