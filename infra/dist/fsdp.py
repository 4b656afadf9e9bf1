"""Spread a plain model over the ranks with FSDP2 and tensor parallelism.

Matrices are sharded. The small weights (norms, biases, the scalar head, adapters) stay plain and
whole on every rank: FSDP would round them to the compute dtype, and a script may add or set them.
After each backward pass, every gradient is that of the sum of all micro-batches on all ranks.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from data import Batch
from infra.dist import own_weights, tensor_parallel
from infra.dist.matrices import matrix_test
from infra.dist.rank_batches import RankBatch, padded
from infra.dist.ranks import world
from infra.errors import UsageError, notify, require
from kernels.logprobs import FusedLogprobs
from model import Output, Transformer


def check_flags(flags: dict[str, Any]) -> None:
    """Refuse the options that do not work with sharding."""
    require(
        not flags.get("optimizer_in_backward"),
        "--optimizer-in-backward would step before the ranks have added up all gradients; leave "
        "it out under torchrun, where each rank holds only its part of them anyway",
    )
    require(
        not flags.get("compile") or flags.get("tp", 1) == 1,
        "--compile cannot trace the exchanges that --tp puts inside each block; leave one out",
    )
    require(
        "idle" not in flags.get("offload", ()),
        "--offload idle moves whole models, and under torchrun a rank holds only its part of "
        "each; leave it out, or use --offload parameters",
    )
    require(
        not set(flags.get("quantize", ())) - {"rollout"} or torch.__version__ >= "2.13",
        f"torch {torch.__version__} cannot shard int8 weights; upgrade to 2.13, or leave out "
        "--quantize base, reference and reward under torchrun",
    )


def make_mesh(device_type: str, replicate: int = 1, tp: int = 1) -> DeviceMesh:
    """Neighbouring ranks, which share a node, get the dimension with the most traffic."""
    shape = replicate, torch.distributed.get_world_size() // (replicate * tp), tp
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard", "tp"))


def shard(
    model: Transformer, mesh: DeviceMesh, sequence_parallel: bool = False, offload: bool = False
) -> Transformer:
    """Shard in place a model that has its dtypes and kernels, usually on the meta device."""
    replicas, shards, tp = mesh.shape
    if tp > 1:
        tensor_parallel.split(model, mesh["tp"], sequence_parallel)
    if replicas * shards > 1 or tp == 1 or offload:
        _fully_shard(model, mesh["replicate", "shard"] if replicas > 1 else mesh["shard"], offload)
    model.fused_logprobs = functools.partial(_also_for_none, model.fused_logprobs)
    model.new_pool = _refuse_to_decode
    if sequence_parallel:
        model.register_forward_pre_hook(functools.partial(_pad_tokens, tp), with_kwargs=True)
    # Until replicas add up their gradients, FSDP keeps them on the GPU, offloaded or not.
    _count_once(model, mesh, defer=replicas > 1 and not offload)
    return model


def _fully_shard(model: Transformer, mesh: DeviceMesh, offload: bool) -> None:
    small = {p for name, p in model.named_parameters() if not matrix_test(model)(name)}
    for module in (*model.layers, model):  # the root takes embedding and head, which may be tied
        sharded = fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=True,  # or an idle model's embedding and head would stay whole
            mp_policy=MixedPrecisionPolicy(
                model.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            offload_policy=(
                CPUOffloadPolicy(mesh.device_type == "cuda") if offload else OffloadPolicy()
            ),
            ignored_params=small,
        )
        sharded.set_gradient_divide_factor(1.0)  # the scripts' divisors already cover all ranks
        sharded.set_force_sum_reduction_for_comms(True)


def _count_once(model: Transformer, mesh: DeviceMesh, defer: bool) -> None:
    """Make each backward pass count once, and have the small weights' gradients summed after it."""
    replicas, shards, tp = mesh.shape
    born_with = {name for name, _ in model.named_parameters()}
    is_matrix = matrix_test(model)
    matrices = set(filter(is_matrix, born_with))  # what a script attaches later is small too

    def watch(model: Transformer, args: Any, kwargs: Any, output: Output) -> None:
        batch = args[0] if args else kwargs["batch"]
        own_weights.leave_to_model(model, born_with, output)
        for x in output:
            if x.requires_grad:
                x.register_hook(functools.partial(enter, model, batch))

    def enter(model: Transformer, batch: Batch, grad: Tensor | None) -> Tensor | None:
        dealt = isinstance(batch, RankBatch)
        if not dealt and replicas * shards > 1:
            _note_repeated_work()
        small = [p for name, p in model.named_parameters() if name not in matrices]
        own_weights.enter_backward(dealt, [p for p in small if p.requires_grad])
        if defer and isinstance(model, FSDPModule):  # between nodes, once per step
            wait = isinstance(batch, RankBatch) and not batch.last
            model.set_requires_all_reduce(not wait)
            (world.unsummed.add if wait else world.unsummed.discard)(id(model))
        copies = tp if dealt else mesh.size()  # the ranks that run this very batch
        return None if grad is None else grad / copies

    model.register_forward_hook(watch, with_kwargs=True)


@functools.cache
def _note_repeated_work() -> None:
    notify(
        "Every rank runs every row of this script's batches: right, but no faster than one rank. "
        "To share them, import micro_batches and infer from infra.dist.rank_batches, and put any "
        "sum that the script keeps over micro-batches through its sum_over_ranks."
    )


def _pad_tokens(multiple: int, model: Transformer, args: Any, kwargs: Any) -> Any:
    batch = args[0] if args else kwargs.pop("batch")
    extra = -len(batch.tokens) % multiple
    return (padded(batch, extra) if extra else batch, *args[1:]), kwargs


def _also_for_none(
    fused: FusedLogprobs, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """A rank with no targets must still run the head, or its backward pass would differ."""
    if len(targets):
        return fused(hidden, weight, targets, temperature)
    one = torch.cat([hidden, hidden.new_zeros(1, hidden.size(1))])
    logp, entropy = fused(one, weight, targets.new_zeros(1), temperature)
    return logp[:0].clone(), entropy[:0].clone()


def _refuse_to_decode(*args: Any) -> NoReturn:
    raise UsageError(
        "generate() needs a whole model, and this one is spread over the ranks; "
        "call it inside `with infra.dist.rank_batches.gathered(model) as model:`"
    )
