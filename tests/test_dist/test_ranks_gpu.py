"""The ranks' code on GPUs: over NCCL on up to two, and over gloo with two ranks on the first."""

import pytest
import torch
from scripts import steps

from infra.dist import ranks

GPUS = torch.cuda.device_count()
DEVICE = "--device cuda" if GPUS else "--device cpu"
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def over_nccl(rank):
    ranks.join(even_alone=True)


def sharing_a_gpu(rank):
    torch.cuda.init()  # or the mesh would choose a GPU by the rank
    torch.distributed.init_process_group("cpu:gloo,cuda:gloo")


@pytest.mark.parametrize(
    ("count", "prepare", "layout"),
    [
        pytest.param(min(max(GPUS, 1), 2), over_nccl, "", id="nccl"),
        pytest.param(1, over_nccl, "--offload parameters optimizer", id="offload", marks=needs_gpu),
        pytest.param(2, sharing_a_gpu, "", id="shared-fsdp", marks=needs_gpu),
        pytest.param(
            2, sharing_a_gpu, "--tp 2 --sequence-parallel", id="shared-tp", marks=needs_gpu
        ),
    ],
)
def test_ppo_in_float32_is_that_of_one_process(jobs, count, prepare, layout):
    flags = f"{DEVICE} --dtype float32 --kernels torch --minibatch-size 4 --update-epochs 1"
    job, _ = jobs.check(count, layout, "ppo", "mistral", flags, prepare=prepare)
    assert "ranks (replicate 1" in job.output


@needs_gpu
@pytest.mark.parametrize(
    ("count", "prepare", "layout"),
    [(min(GPUS, 2), over_nccl, ""), (2, sharing_a_gpu, "--tp 2")],
    ids=["nccl", "shared-tp"],
)
def test_with_all_fast_paths_the_gathered_copy_and_the_shards_agree(jobs, count, prepare, layout):
    flags = f"{DEVICE} {layout} --activation-checkpointing --update-epochs 1"
    job, out = jobs.on(count, "ppo", "mistral", flags, prepare=prepare, seconds=400)
    assert "falling back" not in job.succeeded().output
    first, second = steps(out)
    assert abs(first["kl"]) < 0.05 and first["grad_norm"] > 0
    assert max(first["approx_kl"], second["approx_kl"]) < 2e-3  # a stale copy is far above
