"""How a peer is set up wherever it runs beside us. Loaded by path, in its own environment."""

import json
import resource
import runpy
import sys
import time
from importlib.metadata import version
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


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


def loading(spec: dict[str, Any], trained: bool) -> dict[str, Any]:
    """Like ours: trained weights are float32, and frozen ones have the precision of products."""
    frozen = not trained or spec["lora_rank"]
    return {
        "dtype": torch.bfloat16 if spec["bf16"] and frozen else torch.float32,
        "attn_implementation": "sdpa",
        "device_map": "cuda" if torch.cuda.is_available() else None,
    }


def load(spec: dict[str, Any], trained: bool, scalar: bool = False) -> Any:
    kind = "AutoModelForSequenceClassification" if scalar else "AutoModelForCausalLM"
    folder = spec["reward" if scalar else "model"]
    return getattr(transformers, kind).from_pretrained(folder, **loading(spec, trained))


def lora_config(spec: dict[str, Any], scalar: bool = False) -> Any:
    """Like ours, on every projection. None if the job has no adapters."""
    if not spec["lora_rank"]:
        return None
    from peft import LoraConfig

    task = "SEQ_CLS" if scalar else "CAUSAL_LM"
    return LoraConfig(
        task_type=task, r=spec["lora_rank"], lora_alpha=32, target_modules="all-linear"
    )


def ending_at(lengths: list[int], ends: list[int], prompt_width: int) -> Any:
    """Logits processors that give each response its length, so that neither side can be lucky."""

    def end_on_time(ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, ends] = -torch.inf
        written = ids.size(1) - prompt_width + 1
        if due := [row for row, length in enumerate(lengths) if length == written]:
            scores[due] = -torch.inf
            scores[due, ends[0]] = 0.0
        return scores

    return transformers.LogitsProcessorList([end_on_time])


def write_result(spec: dict[str, Any], packages: list[str], *measured: Any) -> None:
    """`measured` is when the first step began, and each step's seconds, phases and lengths."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    settings = [f"{name} {version(name)}" for name in (*packages, "torch")]
    settings.append(f"micro-batches of {spec['micro_batch']}")
    result = dict(zip(("first_step_at", "seconds", "phases", "lengths"), measured, strict=True))
    result |= {"memory": peak / 2**30, "settings": ", ".join(settings)}
    Path("result.json").write_text(json.dumps(result))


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
