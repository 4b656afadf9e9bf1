"""Draw tokens by inverting each row's cumulative distribution, in one pass over the vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256  # divides the usual vocabularies, which then need no padded copy


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """The token [B] at which the running sum of `probs` [B, V] passes `uniform` [B], in [0, 1).

    It finds the block and then the token within it, so only short sums run in float64.
    """
    if spare := -probs.size(1) % _BLOCK:
        probs = F.pad(probs, (0, spare))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block, within = _invert(blocks.sum(dim=-1), uniform[:, None])
    token, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], within)
    return (block * _BLOCK + token)[:, 0]


def likeliest(probs: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """The start of a stable descending sort of `probs` [B, V], with at least this much of each row.

    A GPU sorts it all, since counting how much is needed would stall it.
    """
    if not probs.is_cpu:
        return probs.sort(descending=True, stable=True)
    count = int((probs >= (1 - mass) / (2 * probs.size(1))).sum(dim=1).max())
    ids = probs.topk(max(count, 1), sorted=False).indices.sort().values
    probs, order = probs.gather(1, ids).sort(descending=True, stable=True)
    return probs, ids.gather(1, order)


def _invert(mass: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry [B, 1] that `uniform` [B, 1] falls in, never an empty one, and how far into it."""
    cdf = mass.cumsum(dim=1, dtype=torch.float64)
    target = uniform * cdf[:, -1:]
    entry = (cdf[:, :-1] <= target).sum(dim=1, keepdim=True)
    within = 1 - (cdf.gather(1, entry) - target) / mass.gather(1, entry)
    return entry, within.clamp(0, 1 - 1e-12)
