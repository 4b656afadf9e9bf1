"""The output head for decoding, with the float32 logits that the fused kernels use in training."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from kernels.chunked_softmax import multiply
from kernels.logprobs import FusedLogprobs, torch_logprobs


def float32_head(
    head: nn.Linear, dtype: torch.dtype, fused: FusedLogprobs
) -> Callable[[Tensor], Tensor]:
    """hidden [B, d] -> logits [B, V], from operands in `dtype`, for the weights as they are now.

    Autocast would round a logit of 20 to the nearest 1/8, and that error would enter every ratio
    and KL between the sampler and training.
    """
    if dtype == torch.float32:
        return head
    # 16-bit operands take the branch of `multiply` that the Triton kernel's check has covered.
    weight = head.weight.to(dtype).to(torch.float32 if fused is torch_logprobs else dtype)
    finish: Callable[[Tensor], Tensor] = getattr(head, "finish", lambda x: x)  # a bias, a soft cap

    def logits(hidden: Tensor) -> Tensor:
        out = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
        return finish(multiply(hidden.to(dtype).to(weight.dtype), weight.T, 1.0, out))

    return logits
