"""torch's attention, called so that every device has a kernel for it that holds no [T, T] scores.

On CUDA, `enable_gqa` is taken only by the flash kernel, which needs no mask, 16 bits and an Ampere
card. Otherwise it leaves the math back end, whose memory is quadratic for each head and layer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 16  # of a mask's rows; CUDA's kernel would pad a copy for each layer


def score_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 or -inf, to be added to the scores. torch would make one from booleans in each layer."""
    queries, keys = visible.shape
    room = visible.new_full((queries, keys + -keys % _ALIGNMENT), -torch.inf, dtype=dtype)
    return room[:, :keys].masked_fill_(visible, 0.0)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q [H, T, D] over k and v [K, S, D] -> [H, T, D]. With no `mask` [T, S], it is causal."""
    q = q.unflatten(0, (len(k), -1))  # each key/value head is a batch of its own
    k, v = (x[:, None].expand(-1, q.size(1), -1, -1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).flatten(0, 1)
