"""Attention for one new token per response, over its group's prompt and its own earlier tokens.

Shapes: P prompts of at most S tokens, G responses per prompt, B of those P x G still running, with
room for L tokens each; H query heads, K key/value heads, R = H / K, D head size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Layout:
    """Where each response stands at one step, in every layer. All have the same length."""

    slots: Tensor  # [B] its place in P x G
    starts: Tensor  # [B] the length of its prompt
    positions: Tensor  # [B] of its new token
    group_size: int
    window: int | None
    # Worked out by the first layer, for the others:
    blocked: Tensor | None = None  # [B, S + L] the keys that it may not see
    members: Tensor | None = None  # [P x G] the row in each slot, or -1


# (q [B, H, D], shared [2, P, K, S, D], own [2, B, K, L, D], layout) -> [B, H, D]. The leading 2 is
# keys and values, and `own` already holds the new token's.
DecodeAttention = Callable[[Tensor, Tensor, Tensor, Layout], Tensor]


def torch_decode(q: Tensor, shared: Tensor, own: Tensor, layout: Layout) -> Tensor:
    """One softmax over both sets of keys."""
    (shared_k, shared_v), (own_k, own_v) = shared, own
    widths = [shared.size(3), own.size(3)]
    if layout.blocked is None:
        layout.blocked = _blocked(layout, *widths)
    q = q.unflatten(1, (own.size(2), -1)) * q.size(-1) ** -0.5  # [B, K, R, D]
    scores = torch.cat([_per_prompt(q, shared_k.mT, layout), q @ own_k.mT], dim=-1)
    weights = scores.masked_fill(layout.blocked[:, None, None], -math.inf).softmax(dim=-1)
    on_shared, on_own = weights.to(own.dtype).split(widths, dim=-1)
    return (_per_prompt(on_shared, shared_v, layout) + on_own @ own_v).flatten(1, 2)


triton_decode = torch_decode  # Triton now serves the pool


def select_decode(
    choice: str, device: torch.device, dtype: torch.dtype, heads: object, warn: object
) -> DecodeAttention:
    return torch_decode


def _blocked(layout: Layout, longest: int, room: int) -> Tensor:
    starts, device = layout.starts[:, None], layout.starts.device
    shared, own = torch.arange(longest, device=device), starts + torch.arange(room, device=device)
    keys = torch.cat([shared.expand(len(own), -1), own], dim=1)
    age = layout.positions[:, None] - keys
    blocked = torch.cat([shared >= starts, age[:, longest:] < 0], dim=1)
    return blocked | (age >= layout.window) if layout.window else blocked


def _per_prompt(x: Tensor, shared: Tensor, layout: Layout) -> Tensor:
    """[B, K, R, a] @ [P, K, a, b] -> [B, K, R, b], reading each prompt's matrix once."""
    grid = x.new_zeros(len(shared) * layout.group_size, *x.shape[1:]).index_copy(0, layout.slots, x)
    out = torch.einsum("pgkra,pkab->pgkrb", grid.unflatten(0, (len(shared), -1)), shared)
    return out.flatten(0, 1)[layout.slots]
