"""Start each float32 weight at a random place among the numbers that round to its 16-bit value.

A 16-bit checkpoint puts every weight at the centre of that cell. Products would then see no
change until a weight had moved half a unit: twenty steps of 3e-6 for a bfloat16 weight of 0.02.
From random places, a move of 1% of a unit takes 1% of the weights to their next value, so on
average the products follow from the first step. The rounded model is the same to the bit.
"""

import zlib

import torch
from torch import Tensor

from infra.dist import dtensors
from kernels.adamw import roll_dice

_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**22  # entries at a time, which bounds the temporaries


@torch.no_grad()
def spread_in_cells(name: str, matrix: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """In place, and alike however `matrix` is sharded. The arithmetic runs on `device`."""
    stride = matrix.size(1)
    key = zlib.crc32(f"{name} cell".encode()) + dtensors.first_index(matrix)
    rows = max(1, (_CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK) // stride)
    for i, part in enumerate(dtensors.local(matrix).split(rows)):
        w = part.to(device)
        uniform = ((roll_dice(w, key + i * rows * stride, stride) & 0xFFFF) + 0.5) / 2**16
        rounded = w.to(dtype)
        # Halfway to each neighbour. At a power of two, the one towards zero is nearer.
        inner, outer = ((w + (rounded.view(torch.int16) + n).view(dtype)) / 2 for n in (-1, 1))
        moved = torch.lerp(inner, outer, uniform)
        part.copy_(torch.where((w == rounded) & (w != 0) & (moved.to(dtype) == rounded), moved, w))
