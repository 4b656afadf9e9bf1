"""How TRL is set up wherever it runs beside us. Loaded by path, in TRL's own environment."""

import runpy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor


def plain_settings() -> dict[str, Any]:
    """Fused AdamW, with no recomputation, checkpoints or reports."""
    renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    return {
        "activation_checkpointing" if renamed else "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "output_dir": "out",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def lend_savings(head_skip: bool, onednn: bool) -> torch.library.Library | None:
    """Give TRL what we have and it lacks. The products are lent while the result is held."""
    # cuDNN's attention plans each new shape, so on an H100 TRL pads to multiples of 128 tokens.
    # Torch's other kernels need neither the plans nor the padding.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if head_skip:  # keep the head off the prompts, as TRL does on a GPU
        from trl.trainer import utils

        # Here the name only picks the positions that the head scores; the kernels have their own.
        assert hasattr(utils, "_use_triton"), "this TRL has moved the switch"
        vars(utils)["_use_triton"] = lambda device: True
    return _lend_onednn() if onednn else None


def _lend_onednn() -> torch.library.Library:
    """Send all plain matrix products the way that ours go."""
    onednn = runpy.run_path(str(Path(__file__).parents[1] / "kernels" / "onednn.py"))

    def mm(a: Tensor, b: Tensor) -> Tensor:
        if onednn["takes"](a, b):
            return onednn["product"](a, b.T)
        return torch.addmm(a.new_zeros(()), a, b)

    def addmm_(out: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        return (out if beta == 1 else out.mul_(beta)).add_(mm(a, b), alpha=alpha)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", mm, "CPU")
    library.impl("mm.out", lambda a, b, out: out.copy_(mm(a, b)), "CPU")  # these two: TRL's head
    library.impl("addmm_", addmm_, "CPU")
    return library
