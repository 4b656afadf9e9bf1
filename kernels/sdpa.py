"""torch's attention, called so that every device has a kernel for it that holds no [T, T] scores.

On CUDA, `enable_gqa` is taken only by the flash kernel, which needs no mask, 16 bits and an Ampere
card. Otherwise it leaves the math back end, whose memory is quadratic for each head and layer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_ALIGNMENT = 16  # of a mask's rows; CUDA's kernel would pad a copy for each layer
_SHORT_RUN = 128  # tokens up to which a call's overhead outweighs its work
_MASKED_ROWS = 1024  # the most in a mask that could be done without, so that memory stays linear
_repeated = WeakTensorKeyDictionary()  # a mask for each query head, made once for all layers


def query_runs(sizes: list[int], seen_until: Tensor) -> list[tuple[int, Tensor]]:
    """Cut a tree's tokens into runs of whole segments: each one's size, and the keys that it sees.

    Short segments share a run. So do longer ones under a much longer context, which is then
    copied once for them all. Unrelated trees never do, so that each rounds as it would alone.
    """
    runs, start, segment, reach = [], 0, 0, seen_until.cummax(dim=0).values.tolist()
    while segment < len(sizes):
        context = (seen_until[:start] > start).nonzero()[:, 0]
        size, segment = sizes[segment], segment + 1
        most = min(_joint_rows(len(context)), reach[start] - start)
        while segment < len(sizes) and size + sizes[segment] <= most:
            size, segment = size + sizes[segment], segment + 1
        runs.append((size, torch.cat([context, torch.arange(start, start + size)])))
        start += size
    return runs


def _joint_rows(context: int) -> int:
    return min(max(_SHORT_RUN, context // 4), _MASKED_ROWS)


def causal_pays(queries: int, keys: int) -> bool:
    """Whether a sequence's last `queries` should run as if unshared, which takes no mask."""
    return 2 * queries >= keys or queries > _MASKED_ROWS


def run_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q [T, H, D] over k and v [S, K, D] -> [T, H, D]. With no `mask`, q are a sequence's last."""
    before = len(k) - len(q) if mask is None else 0
    if before:  # torch's causal kernels begin at the first key
        q = F.pad(q, (0, 0, 0, 0, before, 0))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = grouped_attention(q, k, v, mask).transpose(0, 1)
    return out[before:] if before else out


def score_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 or -inf, to be added to the scores. torch would make one from booleans in each layer."""
    queries, keys = visible.shape
    room = visible.new_full((queries, keys + -keys % _ALIGNMENT), -torch.inf, dtype=dtype)
    return room[:, :keys].masked_fill_(visible, 0.0)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q [H, T, D] over k and v [K, S, D] -> [H, T, D]. With no `mask` [T, S], it is causal."""
    if mask is not None and q.is_cpu and len(mask) <= _SHORT_RUN:  # its kernel likes more rows
        rows = q.reshape(1, len(k), -1, q.size(2))  # all of a key/value head's queries
        if len(_repeated.get(mask, ())) != rows.size(2):
            _repeated[mask] = mask.repeat(len(q) // len(k), 1)
        out = F.scaled_dot_product_attention(rows, k[None], v[None], _repeated[mask])
        return out.reshape(q.shape)
    q = q.unflatten(0, (len(k), -1))  # each key/value head is a batch of its own
    k, v = (x[:, None].expand(-1, q.size(1), -1, -1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).flatten(0, 1)
