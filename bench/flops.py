"""The arithmetic that a step cannot avoid, and the rate at which this machine can do it."""

import time

import torch

from bench.workloads import Lengths
from kernels import onednn
from model import Config

FORMULA = (
    "A forward pass is F = 2·N·T + 4·L·H·D·A + 2·V·d·n FLOPs, for N weights in the blocks' "
    "matrices, T unique tokens (shared ones once, no pads), L layers of H heads of size D, A "
    "query-key pairs that are not masked, and a V x d head on n response tokens. Generation and "
    "the reference are F each and the update 3F; PPO's critic and reward model have no last term."
)
_SHAPES = [(2048, 2048, 2048), (2048, 576, 1536), (4096, 1536, 576), (1024, 576, 16384)]
_GPU_SHAPES = [(8192, 8192, 8192), (8192, 4096, 14336), (4096, 4096, 4096)]


def forward_flops(c: Config, lengths: Lengths, lm_head: bool = True) -> int:
    seen = []  # per token that is fed: the keys that it sees
    for prompt, responses in lengths:
        seen += list(range(1, prompt + 1))
        for response in responses:  # its last token is only a target
            seen += range(prompt + 1, prompt + response)
    pairs = sum(min(keys, c.window or keys) for keys in seen)
    attention = 2 * (c.num_heads + c.num_kv_heads) * c.head_dim
    weights = c.hidden_size * (attention + 3 * c.intermediate_size)
    blocks = c.num_layers * (2 * weights * len(seen) + 4 * c.num_heads * c.head_dim * pairs)
    targets = sum(sum(responses) for _, responses in lengths)
    return blocks + lm_head * 2 * c.vocab_size * c.hidden_size * targets


def useful_flops(c: Config, script: str, lengths: Lengths, preamble: int = 0) -> tuple[int, int]:
    """Of the whole step, and of its update. All prompts open with the same `preamble` tokens."""
    again = forward_flops(c, [(preamble, [])] * (len(lengths) - 1))
    policy = forward_flops(c, lengths) - again
    scalar = forward_flops(c, lengths, lm_head=False) - again if script == "ppo" else 0
    update = 3 * (policy + scalar)
    return update + policy * (1 if script == "dpo" else 2) + 2 * scalar, update


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs per second: the best try of the best of a few large products."""
    on_gpu, best = device.type == "cuda", 0.0
    calls = 20 if on_gpu else 1
    for m, k, n in _GPU_SHAPES if on_gpu else _SHAPES:
        a, b, out = (torch.randn(s, device=device, dtype=dtype) for s in ((m, k), (n, k), (m, n)))
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(calls):
                out = onednn.product(a, b) if onednn.takes(a, b) else torch.mm(a, b.T, out=out)
            out[0, 0].item()  # waits for the device
            best = max(best, calls * 2 * m * k * n / (time.perf_counter() - start))
    return best
