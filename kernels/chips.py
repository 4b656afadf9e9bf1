"""What a chip can do, where that decides between kernels."""

import torch


def before_ampere(device: torch.device) -> bool:
    """Triton does not use the tensor cores of such a chip, though torch does. A T4 is one."""
    nvidia = device.type == "cuda" and torch.cuda.is_available() and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) < (8, 0)
