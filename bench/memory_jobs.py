"""A job for `bench.memory`, and a script's run of it on made-up weights and rows."""

import importlib
import json
import random
import string
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
import tyro
from torch import Tensor

from bench.made_up_models import write_model
from infra.cli import parse
from infra.hf import weights
from infra.hf.model_config import read_config
from infra.hf.tensor_files import Stored
from infra.record.saver import Saver
from infra.run import Run


@dataclass(frozen=True)
class Job:
    script: Literal["ppo", "grpo", "dpo", "kto", "sft", "rm"] = "grpo"
    flags: tyro.conf.Suppress[str] = ""  # the script's own
    # smollm2-135m, qwen-1.5b, mistral-7b, llama-8b, qwen-7b, or any model with a config.json.
    model: str = "smollm2-135m"
    prompt_len: int = 128  # Tokens in every prompt.
    response_len: int = 128  # Tokens in every response, read or sampled.
    reward_model: bool = False  # Score with a model of the policy's size, and not a function.
    ranks: int = 1  # Predict for one of this many ranks.


_LORA = "--lora-rank 16 --activation-checkpointing"
JOBS = {
    "torchtune": Job(
        "ppo",
        "--batch-size 128 --update-epochs 1 --critic reward --kl-coeff 0.01 --temperature 0.7 "
        "--param-dtype bfloat16 --optim-dtype int8 --activation-checkpointing "
        "--optimizer-in-backward --max-grad-norm 0 --micro-batch-tokens 16384 "
        "--offload optimizer idle",
        "mistral-7b",
        prompt_len=64,
        response_len=58,
        reward_model=True,
    ),
    "grpo-lora": Job(
        "grpo",
        f"--batch-size 8 --rollout-batch-size 64 --kl-coeff 0.01 {_LORA}",
        "mistral-7b",
        prompt_len=256,
        response_len=256,
    ),
    "dpo-lora": Job("dpo", f"--batch-size 2 {_LORA}", "llama-8b", 1024, 3072),
    "levanter": Job(
        "dpo", "--batch-size 128 --activation-checkpointing", "llama-8b", 1024, 3072, ranks=8
    ),
    "grpo-1.5b": Job("grpo", "--batch-size 8", "qwen-1.5b", 256, 128),
    "dpo-1.5b": Job("dpo", "--batch-size 8", "qwen-1.5b", 512, 512),
    "ppo-1.5b": Job("ppo", "--critic reward", "qwen-1.5b", 128, 64, reward_model=True),
}
_BF16, _EARLY = "--param-dtype bfloat16", "--optimizer-in-backward --max-grad-norm 0"
OPTIONS = [  # the last three need a GPU
    *("--activation-checkpointing", _BF16, "--optim-dtype bfloat16", "--optim-dtype int8", _EARLY),
    f"--activation-checkpointing {_BF16} --optim-dtype int8 {_EARLY}",
    *("--lora-rank 16", "--lora-rank 16 --quantize base", "--quantize reference"),
    *("--offload optimizer", "--offload parameters", "--offload idle"),
]


def run_job(job: Job, folder: Path, defaults: str, after_step: Callable[[], None]) -> None:
    """Two steps, since the first begins without Adam's state. Nothing is saved or exported."""
    module = importlib.import_module(job.script)
    argv = [*defaults.split(), *job.flags.split(), *_write_inputs(job, folder)]
    argv += ["--steps", "2", "--out-dir", str(folder / "run"), "--cache-dir", str(folder)]
    args = parse(module.Args, job.script, "", argv)
    _write_rows(job, folder / "rows.jsonl", 2 * args.batch_size)
    log = Run.log

    def logged(run: Run, stats: Any) -> None:
        log(run, stats)
        after_step()

    with (
        mock.patch.object(sys, "argv", [f"{job.script}.py", *argv]),
        mock.patch.object(weights, "list_tensors", partial(_stored, args.compute.torch_device)),
        mock.patch.object(weights, "fingerprint", str),
        mock.patch.object(Run, "log", logged),
        mock.patch.multiple(Saver, save=lambda *_: None, export=lambda *_: None),
    ):
        module.main(args)


def _write_inputs(job: Job, folder: Path) -> list[str]:
    """Models without weights, whose tokenizer makes a token of each letter. Returns the flags."""
    for model in (folder / "policy", folder / "reward"):
        write_model(job.model, model)
    flags = ["--model", str(folder / "policy"), "--data", str(folder / "rows.jsonl")]
    if job.script in ("ppo", "grpo"):
        code = "def reward(completions, **_):\n    return [i % 3 for i in range(len(completions))]"
        (folder / "varied.py").write_text(code)
        flags += ["--reward", str(folder / ("reward" if job.reward_model else "varied.py"))]
        flags += ["--max-new-tokens", str(job.response_len)]
    return flags


def _write_rows(job: Job, file: Path, count: int) -> None:
    kinds = {"sft": ["completion"], "kto": ["completion"], "ppo": [], "grpo": []}
    answers = kinds.get(job.script, ["chosen", "rejected"])
    lengths = {"prompt": job.prompt_len} | dict.fromkeys(answers, job.response_len - 1)  # and </s>
    letters = partial(random.Random(0).choices, string.ascii_letters)
    rows = ({key: "".join(letters(k=n)) for key, n in lengths.items()} for _ in range(count))
    label = {"label": True} if job.script == "kto" else {}
    file.write_text("\n".join(json.dumps(row | label) for row in rows))


def _stored(device: torch.device, name: str) -> dict[str, Any]:
    """In place of a checkpoint's files: each tensor is drawn on the device when it is read."""

    def draw(key: str, shape: torch.Size) -> Tensor:
        value = torch.empty(shape, dtype=torch.bfloat16, device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
        return value.normal_(key.endswith("norm.weight"), 0.02, generator=generator)

    skeleton = weights._skeleton(read_config(name), lm_head=Path(name).name == "policy")
    return {
        key: Stored(Path(name), key, tuple(p.shape), "BF16", partial(draw, key, p.shape))
        for key, p in skeleton.named_parameters()
    }
