"""TRL's side of the learning curves, run in TRL's own environment.

It reads our script's flags from spec.json, and its rows from train.jsonl and eval.jsonl. It logs
to run/ as our scripts do, under their names.
"""

import json
import runpy
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

Spec = dict[str, Any]

_SETUP = runpy.run_path(str(Path(__file__).with_name("trl_setup.py")))
_NAMES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "kl": "kl",
    "rewards/reward/mean": "reward",  # before its weight
    "completions/mean_length": "response_len",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
}


def read_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]


def append(name: str, line: dict[str, Any]) -> None:
    with open(f"run/{name}.jsonl", "a") as file:
        file.write(json.dumps(line) + "\n")


class Log(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            numbers = {ours: logs[name] for name, ours in _NAMES.items() if name in logs}
            append("metrics", {"step": state.global_step} | numbers)


def common_settings(spec: Spec) -> dict[str, Any]:
    return {
        **_SETUP["plain_settings"](),
        "seed": spec["seed"],
        "max_steps": spec["steps"],
        "use_cpu": spec["on_cpu"],
        "bf16": spec["bf16"],
        "disable_dropout": True,
        "pad_to_multiple_of": None,  # only cuDNN's attention needs it; see trl_setup.py
        "learning_rate": spec["lr"],
        "lr_scheduler_type": spec["schedule"],
        "adam_beta1": spec["adam_betas"][0],
        "adam_beta2": spec["adam_betas"][1],
        "adam_epsilon": spec["adam_eps"],
        "weight_decay": spec["weight_decay"],
        "max_grad_norm": spec["max_grad_norm"],
        "logging_steps": 1,
    }


def grpo(spec: Spec, tokenizer: Any) -> tuple[Any, Any]:
    """The trainer, and a function that measures the held-out rows."""
    reward = runpy.run_path(spec["task"])["reward"]
    settings = common_settings(spec) | {
        "per_device_train_batch_size": spec["batch_size"] * spec["group_size"],
        "shuffle_dataset": False,
        "num_generations": spec["group_size"],
        "num_iterations": spec["update_epochs"],
        "max_completion_length": spec["max_new_tokens"],
        "temperature": spec["temperature"],
        "top_k": spec["top_k"],
        "top_p": spec["top_p"],
        "loss_type": "dapo",  # the mean over all tokens
        "epsilon": spec["clip"],
        "beta": spec["kl_coeff"],
        "use_bias_correction_kl": False,  # plain k3
        "scale_rewards": "group",
        "reward_weights": [100.0],  # turns TRL's 1e-4, beside the std, into our 1e-6
        "model_init_kwargs": {"dtype": torch.float32, "attn_implementation": "sdpa"},
    }
    config = trl.GRPOConfig(**settings | spec["options"])
    rows = Dataset.from_list(read_rows("train"))
    trainer: Any = trl.GRPOTrainer(spec["model"], reward, config, rows, processing_class=tokenizer)
    assert set(trainer.eos_token_ids) == set(spec["stop_ids"]), "TRL stops at other tokens"
    if spec["bf16"]:  # like ours, frozen weights have the precision of products
        for weight in trainer.ref_model.parameters():
            weight.data = weight.data.bfloat16()
    sample = trainer._generate_single_turn

    def recorded(prompts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        split = "train" if trainer.model.training else "eval"
        step = trainer.state.global_step + 1
        append("samples", {"step": step, "split": split, "prompt_ids": prompts[0]})
        return sample(prompts, *args, **kwargs)

    def evaluate() -> dict[str, float]:
        """Only sample and score, as we do: `trainer.evaluate` would also run both models."""
        rows = [row for row in read_rows("eval") for _ in range(spec["eval_group_size"])]
        size, scores = spec["rollout_batch_size"], []
        trainer.model.eval()
        for chunk in (rows[i : i + size] for i in range(0, len(rows), size)):
            columns = {name: [row[name] for row in chunk] for name in chunk[0]}
            with torch.autocast(trainer.model.device.type, torch.bfloat16, enabled=spec["bf16"]):
                completions = trainer._generate(columns["prompt"])[3]
            scores += reward(completions, **columns)
        return {"reward": fmean(scores)}

    trainer._generate_single_turn = recorded
    return trainer, evaluate


def dpo(spec: Spec, tokenizer: Any) -> tuple[Any, Any]:
    def load(dtype: torch.dtype) -> Any:
        kind: Any = transformers.AutoModelForCausalLM
        return kind.from_pretrained(spec["model"], dtype=dtype, attn_implementation="sdpa")

    settings = common_settings(spec) | {
        "per_device_train_batch_size": spec["batch_size"],
        # Its metrics are means of batches' means, which are exact only for one batch.
        "per_device_eval_batch_size": len(read_rows("eval")),
        "train_sampling_strategy": "sequential",
        "loss_type": [spec["loss"]],
        "beta": spec["beta"],
        "max_length": None,
    }
    trainer: Any = trl.DPOTrainer(
        load(torch.float32),
        load(torch.bfloat16 if spec["bf16"] else torch.float32),
        trl.DPOConfig(**settings | spec["options"]),
        train_dataset=Dataset.from_list(read_rows("train")),
        eval_dataset=Dataset.from_list(read_rows("eval")),
        processing_class=tokenizer,
    )

    def evaluate() -> dict[str, float]:
        trainer.evaluate()
        logs = trainer.state.log_history[-1]
        return {ours: logs[f"eval_{n}"] for n, ours in _NAMES.items() if f"eval_{n}" in logs}

    return trainer, evaluate


def main() -> None:
    spec = json.loads(Path("spec.json").read_text())
    Path("run").mkdir()
    # On a CPU, TRL lacks two savings that have nothing to do with its trainers.
    _lent = _SETUP["lend_savings"](head_skip=spec["on_cpu"], onednn=spec["onednn"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(spec["model"])
    trainer, evaluate = {"grpo": grpo, "dpo": dpo}[spec["script"]](spec, tokenizer)
    versions = ", ".join(f"{name} {version(name)}" for name in ("trl", "transformers"))

    def log_held_out() -> None:
        numbers = {"rows": len(read_rows("eval"))} | evaluate()
        line = {"step": trainer.state.global_step, "versions": versions}
        append("metrics", line | {f"eval/{name}": x for name, x in numbers.items()})

    trainer.add_callback(Log())
    log_held_out()
    trainer.train()
    log_held_out()


if __name__ == "__main__":
    main()
