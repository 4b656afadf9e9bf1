"""A GPU's micro-batch size, from its free memory, where the user gave none.

Each pass casts every weight and adds up its gradient, and under FSDP gathers it too. So few large
passes are faster than many small ones.
"""

from collections.abc import Sequence

import torch

from infra.dist.dtensors import local
from model import Config, Transformer

_MOST = 16_384  # tokens; by then what a pass costs per weight is lost in its products
_SHARE = 0.5  # of what is spare; the rest is for a reward model, the head, and errors in the count


def free_bytes(device: torch.device) -> int:
    """What the driver has left, and what torch holds but does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def bytes_per_token(c: Config, dtype: torch.dtype, recomputed: bool) -> int:
    """About what an eager pass keeps for backward. A compiled one keeps less."""
    attention = (c.num_heads + c.num_kv_heads) * c.head_dim
    block = 8 * c.hidden_size + dtype.itemsize * (
        5 * c.hidden_size + 3 * attention + 4 * c.intermediate_size
    )
    return 2 * block + 4 * c.hidden_size * c.num_layers if recomputed else block * c.num_layers


def tokens_that_fit(models: Sequence[Transformer], free: int, least: int, recomputed: bool) -> int:
    """`least`, doubled while it fits. The models are loaded, but have no gradients or moments."""
    trained = [m for m in models if any(x.requires_grad for x in m.parameters())]
    if not trained:
        return least
    weights = {x for model in trained for x in model.parameters() if x.requires_grad}
    # A gradient, two moments in float32, and the weight's 16-bit copy.
    spare = free - sum(local(x).numel() * (x.dtype.itemsize + 8 + 2) for x in weights)
    each = max(bytes_per_token(m.config, m.compute_dtype, recomputed) for m in trained)
    tokens = least
    while 2 * tokens <= min(_MOST, _SHARE * spare / each):
        tokens *= 2
    return tokens
