"""`generate.next_tokens` in one Triton kernel, which reads the logits twice and sorts nothing.

A program takes one row. Its first pass sums the softmax. Its second sums the mass of each block,
and then one block is read again for the token, as in `draw.py`.

With top-k or top-p, the second pass instead copies out the few tokens that might be kept. Each
becomes one integer key: the bits of its logit's gap below the best, and then its id. Keys order
tokens as a stable sort would, so a bisection finds the last one that is kept.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_NEVER = tl.constexpr(-1e30)  # the logit of padding and banned tokens; -inf would make NaNs
_IDS = tl.constexpr(2**24)  # a key is the gap's bits times this, plus the id
_PAST = tl.constexpr(2**56)  # above all keys


@triton.jit
def _load(
    row: tl.tensor, at: tl.tensor, V: tl.tensor, PENALISE: tl.constexpr, BAN: tl.constexpr
) -> tl.tensor:
    """A block's logits over the temperature: as they are scored, and as they are drawn from."""
    logits, seen, stops, may_stop, penalty, temperature = row
    scored = tl.load(logits + at, mask=at < V, other=0.0)
    drawn, allowed = scored, at < V
    if PENALISE:
        penalised = scored * tl.where(scored > 0, 1 / penalty, penalty)
        drawn = tl.where(tl.load(seen + at, mask=at < V, other=0) != 0, penalised, scored)
    if BAN:
        allowed &= (tl.load(stops + at, mask=at < V, other=0) == 0) | (tl.load(may_stop) != 0)
    scored = tl.where(at < V, scored / temperature, _NEVER)
    return scored, tl.where(allowed, drawn / temperature, _NEVER)


@triton.jit
def _mass(key: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gap = (key // _IDS).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(key <= limit, tl.exp(-gap), 0.0)


@triton.jit
def _bisect(
    keys: tl.tensor,
    count: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The first key up to which there is the needed mass, or number of keys; at most `high`."""
    low = high * 0
    while low < high:
        middle, under, over, total = (low + high) // 2, low, high, 0.0
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            key = tl.load(keys + at, mask=at < count, other=_PAST)
            total += tl.sum(_mass(key, middle) if BY_MASS else (key <= middle).to(tl.float32))
            # The ends move to keys that exist, so the rounds go by their number, not their bits.
            under = tl.maximum(under, tl.max(tl.where(key <= middle, key, 0)))
            over = tl.minimum(over, tl.min(tl.where(key > middle, key, _PAST)))
        low, high = tl.where(total >= needed, low, over), tl.where(total >= needed, under, high)
    return high


@triton.jit
def _invert(mass: tl.tensor, target: tl.tensor, at: tl.tensor) -> tl.tensor:
    """The last entry, never an empty one, that begins at or before `target`; and its start."""
    starts = tl.cumsum(mass, 0) - mass
    entry = tl.max(tl.where((mass > 0) & (starts <= target), at, 0))
    return entry, tl.sum(tl.where(at == entry, starts, 0.0))


@triton.jit(do_not_specialize=["top_k"])
def _draw_kernel(
    logits: tl.tensor,  # [B, V]
    uniform: tl.tensor,  # [B]
    seen: tl.tensor,  # [B, V], if PENALISE
    stops: tl.tensor,  # [V], if BAN
    may_stop: tl.tensor,  # [B], if BAN
    keys: tl.tensor,  # scratch [B, V], if CUT
    tokens: tl.tensor,  # out [B]
    outputs: tl.tensor,  # out [B, 2]: log-probability and entropy
    penalty: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    V: tl.constexpr,
    PENALISE: tl.constexpr,
    BAN: tl.constexpr,
    CUT: tl.constexpr,
    GROUPS: tl.constexpr,  # a power of two from top_k to BLOCK, or else 0
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    b, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, keys = (
        (logits + b * V, seen + b * V, stops, may_stop + b, penalty, temperature),
        keys + b * V,
    )

    # As in `chunked_softmax.py`; `best` and `mass` are `top` and `total` of what is drawn from.
    top, total, moment, best, mass = -1e30, 0.0, 0.0, -1e30, 0.0
    lanes = tl.full((BLOCK,), _NEVER, tl.float32)
    for start in range(0, V, BLOCK):
        z, y = _load(row, start + lane, V, PENALISE, BAN)
        new_top, new_best = tl.maximum(top, tl.max(z)), tl.maximum(best, tl.max(y))
        shrink, e = tl.exp(top - new_top), tl.exp(z - new_top)
        moment = shrink * moment + shrink * (top - new_top) * total + tl.sum(e * (z - new_top))
        total = shrink * total + tl.sum(e)
        mass = tl.exp(best - new_best) * mass + tl.sum(tl.exp(y - new_best))
        top, best, lanes = new_top, new_best, tl.maximum(lanes, y)

    count, limit = tl.full((), V, tl.int32), tl.full((), _PAST - 1, tl.int64)
    if CUT:
        if GROUPS:  # each group of lanes has a logit that is at least this high
            floor = tl.min(tl.max(tl.reshape(lanes, (GROUPS, BLOCK // GROUPS)), axis=1))
        else:  # all tokens below this hold less than half of what top-p leaves out
            floor = best + tl.log(tl.where(top_k > 0, 1e-37, mass * (1 - top_p) / (2 * V)))
        count *= 0
        for start in range(0, V, BLOCK):
            _, y = _load(row, start + lane, V, PENALISE, BAN)
            taken = (y >= floor) & (y > _NEVER)
            key = tl.abs(best - y).to(tl.int32, bitcast=True).to(tl.int64) * _IDS + start + lane
            tl.store(keys + count + tl.cumsum(taken.to(tl.int32), 0) - 1, key, mask=taken)
            count += tl.sum(taken.to(tl.int32))
        tl.debug_barrier()
        if top_k > 0:  # tokens that tie with the last are kept, whatever their ids
            limit = _bisect(keys, count, limit, top_k, False, BLOCK) | (_IDS - 1)
            mass = 0.0
            for start in range(0, count, BLOCK):
                key = tl.load(keys + start + lane, mask=start + lane < count, other=_PAST)
                mass += tl.sum(_mass(key, limit))
        if top_p < 1:
            limit = _bisect(keys, count, limit, top_p * mass, True, BLOCK)

    blocks, sums = tl.arange(0, BLOCKS), tl.zeros((BLOCKS,), tl.float64)
    for start in range(0, count, BLOCK):
        e = _masses(row, keys, start + lane, count, best, limit, PENALISE, BAN, CUT)
        sums = tl.where(blocks == start // BLOCK, tl.sum(e), sums)
    target = tl.load(uniform + b) * tl.sum(sums)
    block, before = _invert(sums, target, blocks)
    e = _masses(row, keys, block * BLOCK + lane, count, best, limit, PENALISE, BAN, CUT)
    token = (block * BLOCK + _invert(e, target - before, lane)[0]).to(tl.int64)
    if CUT:
        token = tl.load(keys + token, mask=token < count, other=0) % _IDS

    logit = tl.load(logits + b * V + token) / temperature
    tl.store(tokens + b, token)
    tl.store(outputs + 2 * b, logit - top - tl.log(total))
    tl.store(outputs + 2 * b + 1, tl.log(total) - moment / total)


@triton.jit
def _masses(
    row: tl.tensor,
    keys: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    limit: tl.tensor,
    PENALISE: tl.constexpr,
    BAN: tl.constexpr,
    CUT: tl.constexpr,
) -> tl.tensor:
    """Of a block of what is drawn from, in float64 so that sums do not lose the rare tokens."""
    if CUT:
        mass = _mass(tl.load(keys + at, mask=at < count, other=_PAST), limit)
    else:
        mass = tl.exp(_load(row, at, count, PENALISE, BAN)[1] - best)
    return mass.to(tl.float64)


@functools.lru_cache(maxsize=8)
def _marks(ids: tuple[int, ...], size: int, device: torch.device) -> Tensor:
    return torch.isin(torch.arange(size), torch.tensor(ids, dtype=torch.long)).to(device)


def triton_next_tokens(
    logits: Tensor, uniform: Tensor, seen: Tensor | None, may_stop: bool | Tensor, s: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """As `generate.next_tokens`, where `s` is a `Sampling`."""
    (B, V), logits = logits.shape, logits.contiguous()
    top_k, top_p = (s.top_k if s.top_k < V else 0, s.top_p) if s.temperature else (1, 1e-9)
    cut, ban = top_k > 0 or top_p < 1, may_stop is not True
    stops = _marks(tuple(s.stop_ids), V, logits.device)
    if not isinstance(may_stop, Tensor):
        may_stop = stops.new_zeros(B) if ban else stops  # which is then not read
    tokens, outputs = logits.new_empty(B, dtype=torch.long), logits.new_empty(B, 2)
    keys = tokens.new_empty(B, V) if cut else tokens
    block = min(_BLOCK, triton.next_power_of_2(V))
    with torch.cuda.device_of(logits):  # Triton launches on the current device
        _draw_kernel[(B,)](
            *(logits, uniform.contiguous(), stops if seen is None else seen.contiguous(), stops),
            *(may_stop.contiguous(), keys, tokens, outputs),
            *(float(s.repetition_penalty), float(s.temperature or 1), top_k, float(top_p)),
            *(V, seen is not None, ban, cut),
            triton.next_power_of_2(top_k) if 0 < top_k <= block else 0,
            *(block, triton.next_power_of_2(triton.cdiv(V, block))),
            num_warps=8,
        )
    return tokens, outputs[:, 0], outputs[:, 1]
