"""Attention and an output head whose scores pass through cap * tanh(score / cap), as in Gemma 2.

No fused kernel does that. Both work a chunk at a time and run each chunk again in backward, so they
hold no more than the kernels would. The head also serves the families whose head has a bias.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from kernels.chunked_softmax import chunk_width

_CHUNK = 2**22  # scores or logits


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _recomputed(function: Any, *inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


class CappedAttention(TorchFunctionMode):
    """Inside, torch's attention caps its scores. So the tree's and the pool's masks serve as is."""

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = self._attention if func is F.scaled_dot_product_attention else func
        return chosen(*args, **(kwargs or {}))

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        """q [B, H, T, D] over k and v [B, H, S, D], with a `mask` [T, S] to add, or causally."""

        def attend(first: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            scores = _capped((q @ k.mT).float() * q.size(-1) ** -0.5, self.cap)
            if mask is None:
                added = scores.new_full(scores.shape[-2:], -torch.inf).triu(first + 1)
            else:
                added = mask[first : first + q.size(-2)]
            return (scores + added).softmax(dim=-1).to(v.dtype) @ v

        rows = max(1, _CHUNK // k[..., 0].numel())
        chunks = enumerate(q.split(rows, dim=-2))
        return torch.cat([_recomputed(attend, i * rows, x, k, v) for i, x in chunks], dim=-2)


class FinishedHead(nn.Linear):
    """An output head with a bias or a cap. Its input has already been multiplied by `scale`."""

    def __init__(self, head: nn.Linear, scale: float, cap: float | None) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias, self.scale, self.cap = head.weight, head.bias, scale, cap

    def finish(self, products: Tensor, first: int = 0) -> Tensor:
        """hidden @ weight.T -> logits, for the tokens from `first` on."""
        if self.bias is not None:
            products = products + self.scale * self.bias[first : first + products.size(-1)]
        return _capped(products, self.cap)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.finish(F.linear(hidden, self.weight))

    def logprobs(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """As `kernels.logprobs.torch_logprobs`."""

        def summary(first: int, hidden: Tensor, rows: Tensor) -> Tensor:
            """[3, n]: a chunk's log of total, its mean logit, and the target's logit or 0."""
            z = self.finish(F.linear(hidden, rows.float()), first) / temperature
            is_target = targets[:, None] == torch.arange(first, first + len(rows), device=z.device)
            mean = (z.softmax(dim=1) * z).sum(dim=1)
            return torch.stack([z.logsumexp(dim=1), mean, (z * is_target).sum(dim=1)])

        width, run = chunk_width(len(hidden), _CHUNK), functools.partial(_recomputed, summary)
        hidden = hidden.float()
        chunks = [run(i * width, hidden, rows) for i, rows in enumerate(weight.split(width))]
        totals, means, hits = torch.stack(chunks, dim=1)  # [chunks, n] each
        total = totals.logsumexp(dim=0)
        return hits.sum(dim=0) - total, total - (totals.softmax(dim=0) * means).sum(dim=0)
