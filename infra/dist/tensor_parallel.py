"""--tp: several ranks split each matrix product (Shoeybi et al. 2019), and the vocabulary.

Queries, keys, values and the MLP's hidden layer are split by output, so each rank has whole heads.
The products after them are split by input, and their results are summed. With sequence
parallelism (Korthikanti et al. 2022) that sum leaves each rank only its part of the tokens.

Weights are DTensors, but activations stay plain: DTensor plans each operation anew for every shape,
and no two batches have the same. Each exchange runs its exact adjoint in the backward pass, so the
gradient is that of the sum of all ranks' losses, and any rank's gradient of a replicated weight is
one term of it. Shapes: T tokens, n targets, d hidden size, S ranks.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from infra.dist.dtensors import chunk
from infra.dist.matrices import split_dim
from infra.errors import require
from kernels.logprobs import FusedLogprobs
from model import Transformer

_Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]


def split(model: Transformer, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    """Split a model over a mesh of one dimension. With `sequence_parallel`, S must divide T."""
    group, rank, size = mesh.get_group(), mesh.get_local_rank(), mesh.size()
    pair = (_reduce_scatter, _all_gather) if sequence_parallel else (_all_reduce, _all_reduce)

    def add_up(module: nn.Module, args: Any, partial: Tensor) -> Tensor:
        return _Exchange.apply(partial, group, *pair)

    def all_tokens(dtype: torch.dtype, module: nn.Module, args: Any, x: Tensor) -> Tensor:
        return _Exchange.apply(x.to(dtype), group, _all_gather, _reduce_scatter)

    tied = model.lm_head is not None and model.lm_head.weight is model.embed_tokens.weight
    for name, module in model.named_modules():
        kind, dim = name.rpartition(".")[2], split_dim(name)
        if dim is not None:
            base = getattr(module, "base", module)  # under adapters
            weight = base.weight
            part = chunk(weight.detach(), dim, rank, size).contiguous()
            shape, stride = weight.shape, weight.stride()
            spread = DTensor.from_local(part, mesh, [Shard(dim)], shape=shape, stride=stride)
            base.weight = nn.Parameter(spread, weight.requires_grad)
            adapter = getattr(module, "lora_A" if dim else "lora_B", None)  # on the split side
            for linear in filter(None, [base, adapter]) if kind.endswith("_proj") else ():
                vars(linear)["forward"] = functools.partial(_project, linear, dim, rank, size)
        if dim == 1 or kind == "embed_tokens":
            module.register_forward_hook(add_up)
        if sequence_parallel and kind in ("input_layernorm", "post_attention_layernorm", "norm"):
            dtype = torch.float32 if kind == "norm" else model.compute_dtype  # as its reader takes
            module.register_forward_hook(functools.partial(all_tokens, dtype))
    if tied and model.lm_head is not None:
        model.lm_head.weight = model.embed_tokens.weight

    first = rank * -(-model.config.vocab_size // size)  # this rank's first token id
    vars(model.embed_tokens)["forward"] = functools.partial(_embed, model.embed_tokens, first)
    model.fused_logprobs = functools.partial(split_logprobs, model.fused_logprobs, group, first)
    model.register_forward_pre_hook(_refuse_logits, with_kwargs=True)


def _refuse_logits(model: Transformer, args: Any, kwargs: dict[str, Any]) -> None:
    message = "this script asks for whole logits, but --tp splits the vocabulary; leave out --tp"
    require(not kwargs.get("with_logits"), message)


def _project(linear: Any, dim: int, rank: int, size: int, x: Tensor) -> Tensor:
    """This rank's outputs (`dim` 0), or its term of all outputs (`dim` 1)."""
    weight, bias, scale = linear.weight, linear.bias, getattr(linear, "scale", None)  # of int8
    weight = weight.to_local() if isinstance(weight, DTensor) else chunk(weight, dim, rank, size)
    if dim == 0:
        bias, scale = (y if y is None else chunk(y, 0, rank, size) for y in (bias, scale))
    elif bias is not None:
        bias = bias * (rank == 0)  # once in the sum
    narrower = vars(linear) | {"weight": weight, "bias": bias, "scale": scale}
    return type(linear).forward(SimpleNamespace(**narrower), x)


def _embed(embedding: Any, first: int, tokens: Tensor) -> Tensor:
    """[T] -> [T, d], with zeros for the tokens that other ranks hold."""
    weight = embedding.weight.to_local()
    rows = (tokens - first).clamp(0, len(weight) - 1)
    return F.embedding(rows, weight) * (rows + first == tokens)[:, None]


def split_logprobs(
    fused: FusedLogprobs,
    group: dist.ProcessGroup,
    first: int,
    hidden: Tensor,
    weight: DTensor,
    targets: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`fused` for a head of which this rank holds the rows from `first`. It sends 4 n numbers.

    A token is drawn by choosing a shard s, with probability w_s, and then a token within it:

        logp = log w_s + logp_s  for the target's shard,     entropy = sum_s w_s (H_s - log w_s).
    """
    head, rows = weight.to_local(), targets - first
    here = (rows >= 0) & (rows < len(head))
    rows = rows * here  # any row will do where the target is elsewhere
    logp, entropy = fused(hidden, head, rows, temperature)
    logit = (hidden.float() * F.embedding(rows, head).float()).sum(dim=-1) / temperature
    own = torch.stack([logit - logp, logp, entropy, here])  # the first is the log-sum-exp
    shards = _Exchange.apply(own[None], group, _all_gather, _reduce_scatter)
    log_mass, logp, entropy, holds = shards.unbind(1)  # [S, n] each
    log_w = log_mass.log_softmax(dim=0)
    return (holds.detach() * (log_w + logp)).sum(0), (log_w.exp() * (entropy - log_w)).sum(0)


def from_all(group: dist.ProcessGroup, x: Tensor) -> Tensor:
    """[...] -> [S, ...], with no gradient."""
    return _all_gather(x[None].contiguous(), group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: dist.ProcessGroup, there: _Collective, back: _Collective
    ) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad.contiguous(), ctx.group), None, None, None


def _all_reduce(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    out = x.clone()
    dist.all_reduce(out, group=group)
    return out


def _all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    out = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather(list(out.split(len(x))), x, group)
    return out


def _reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    out = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter(out, list(x.split(len(out))), group=group)
    return out
