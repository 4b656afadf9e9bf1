"""TRL's side of the benchmark, run in TRL's own environment: spec.json in, result.json out.

Its trainers run as they are, without checkpointing or dropout, and each phase is timed.
"""

import functools
import json
import runpy
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from torch import Tensor, nn

Spec = dict[str, Any]

_SETUP = runpy.run_path(str(Path(__file__).with_name("trl_setup.py")))
now, load = _SETUP["now"], _SETUP["load"]


class Stopwatch(transformers.TrainerCallback):
    """Like ours, a step leaves out its logging, except in PPO, which logs before it ends."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.seconds: list[float] = []
        self.phases: list[dict[str, float]] = []
        self.lengths: list[list[tuple[int, list[int]]]] = []
        self._update_start: float | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.starts.append(now())
        self.phases.append(defaultdict(float))
        self.lengths.append([])
        self._update_start = None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        assert self._update_start is not None
        end = now()
        self.seconds.append(end - self.starts[-1])
        self.phases[-1]["update"] += end - self._update_start

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = function(*args, **kwargs)
            seconds = now() - start
            self.phases[-1][phase] += seconds
            if self._update_start is not None:  # DPO runs its reference inside the update
                self.phases[-1]["update"] -= seconds
            return result

        return wrapper

    def update_starts_with(self, module: nn.Module) -> None:
        """The update runs from this module's first pass with gradients to the step's end."""

        def hook(*_: Any) -> None:
            if torch.is_grad_enabled() and self._update_start is None:
                self._update_start = now()

        module.register_forward_pre_hook(hook)

    def follow_models(self, trainer: Any) -> None:
        """With adapters there is no reference model, and the policy's passes for it go untimed."""
        if trainer.ref_model is not None:
            trainer.ref_model.forward = self.timed("reference", trainer.ref_model.forward)
        self.update_starts_with(trainer.model.get_input_embeddings())


def common_settings(spec: Spec) -> dict[str, Any]:
    return {
        **_SETUP["plain_settings"](),
        "per_device_train_batch_size": spec["micro_batch"],
        "gradient_accumulation_steps": spec["batch"] // spec["micro_batch"],
        "bf16": spec["bf16"],
        "use_cpu": not torch.cuda.is_available(),
        "learning_rate": spec["lr"],
        "lr_scheduler_type": "constant",
        "logging_strategy": "no",
    } | spec["options"]


def grpo_config(spec: Spec) -> Any:
    return trl.GRPOConfig(
        **common_settings(spec),
        max_steps=spec["steps"],
        num_generations=spec["group_size"],
        max_completion_length=spec["new_tokens"],
        temperature=spec["temperature"],
        beta=spec["kl_coeff"],
        disable_dropout=True,
        shuffle_dataset=False,
        pad_to_multiple_of=None,
        model_init_kwargs=_SETUP["loading"](spec, trained=True),
    )


def grpo(spec: Spec, tokenizer: Any, watch: Stopwatch) -> Any:
    reward = runpy.run_path(spec["reward"].rpartition(":")[0])["reward"]
    config, rows = grpo_config(spec), Dataset.from_list(spec["rows"])
    lora = _SETUP["lora_config"](spec)
    trainer: Any = trl.GRPOTrainer(
        spec["model"], reward, config, rows, processing_class=tokenizer, peft_config=lora
    )
    if spec["bf16"] and not lora:
        for weight in trainer.ref_model.parameters():
            weight.data = weight.data.bfloat16()
    sample, ends = trainer._generate_single_turn, trainer.eos_token_ids
    model_generate = trainer.model.generate

    def generate(input_ids: Tensor, **kwargs: Any) -> Tensor:
        lengths = [n for _, group in spec["lengths"][len(watch.seconds)] for n in group]
        processors = _SETUP["ending_at"](lengths, ends, input_ids.size(1))
        return model_generate(input_ids=input_ids, logits_processor=processors, **kwargs)

    def recorded(prompts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        result = sample(prompts, *args, **kwargs)
        for prompt, group in groupby(zip(prompts, result[0], strict=True), key=lambda x: x[0]):
            watch.lengths[-1].append((len(prompt), [len(response) for _, response in group]))
        return result

    trainer.model.generate = generate
    if config.use_transformers_continuous_batching:  # it takes no processors: run to the limit
        trainer.generation_config.eos_token_id = -1
    trainer._generate_single_turn = watch.timed("generate", recorded)
    trainer._calculate_rewards = watch.timed("reward", trainer._calculate_rewards)
    watch.follow_models(trainer)
    return trainer


def dpo(spec: Spec, tokenizer: Any, watch: Stopwatch) -> Any:
    config = trl.DPOConfig(
        **common_settings(spec),
        max_steps=spec["steps"],
        max_length=None,
        pad_to_multiple_of=None,
        disable_dropout=True,
        train_sampling_strategy="sequential",
    )
    trainer: Any = trl.DPOTrainer(
        load(spec, trained=True),
        None if spec["lora_rank"] else load(spec, trained=False),
        config,
        train_dataset=Dataset.from_list(spec["rows"]),
        processing_class=tokenizer,
        peft_config=_SETUP["lora_config"](spec),
    )
    compute_loss = trainer._compute_loss

    def recorded(model: Any, inputs: dict[str, Tensor], *args: Any) -> Any:
        responses = inputs["completion_mask"].sum(dim=1).view(2, -1)  # chosen, then rejected
        prompts = inputs["attention_mask"].sum(dim=1).view(2, -1)[0] - responses[0]
        watch.lengths[-1] += zip(prompts.tolist(), responses.T.tolist(), strict=True)
        return compute_loss(model, inputs, *args)

    trainer._compute_loss = recorded
    watch.follow_models(trainer)
    return trainer


def distill(spec: Spec, tokenizer: Any, watch: Stopwatch) -> Any:
    teacher = load(spec | {"model": spec["options"].pop("teacher")}, trained=False)
    config = trl.DistillationConfig(
        **common_settings(spec),
        max_steps=spec["steps"],
        beta=1.0,  # the reverse KL
        temperature=spec["temperature"],
        max_completion_length=spec["new_tokens"],
        generation_kwargs={"min_new_tokens": spec["new_tokens"]},
        disable_dropout=True,
        shuffle_dataset=False,
        pad_to_multiple_of=None,
    )
    # It samples once for each row, so a group is a row that is repeated.
    rows = Dataset.from_list([row for row in spec["rows"] for _ in range(spec["group_size"])])
    trainer: Any = trl.DistillationTrainer(
        load(spec, trained=True), teacher, config, rows, processing_class=tokenizer
    )
    sample = trainer._generate_single_turn

    def recorded(prompts: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        responses = sample(prompts, *args, **kwargs)
        for prompt, group in groupby(zip(prompts, responses, strict=True), key=lambda x: x[0]):
            watch.lengths[-1].append((len(prompt), [len(response) for _, response in group]))
        return responses

    trainer._generate_single_turn = watch.timed("generate", recorded)
    watch.update_starts_with(trainer.model.get_input_embeddings())
    return trainer


def ppo(spec: Spec, tokenizer: Any, watch: Stopwatch) -> Any:
    from trl.experimental.ppo import PPOConfig, ppo_trainer

    # A sampled pad would cut a response short. This one has no logit, and TRL never embeds it.
    tokenizer.add_special_tokens({"pad_token": "<|benchmark pad|>"})
    tokenizer.padding_side = "left"
    config = PPOConfig(
        **common_settings(spec),
        total_episodes=spec["steps"] * spec["batch"],
        response_length=spec["new_tokens"],  # with no stop token, always reached
        temperature=spec["temperature"],
        kl_coef=spec["kl_coeff"],
        num_ppo_epochs=1,
        num_mini_batches=1,
        num_sample_generations=0,
    )
    rows = Dataset.from_list([{"input_ids": tokenizer.encode(r["prompt"])} for r in spec["rows"]])
    policy, reference = load(spec, trained=True), load(spec, trained=False)
    critic, scorer = load(spec, trained=True, scalar=True), load(spec, trained=False, scalar=True)
    trainer = ppo_trainer.PPOTrainer(config, tokenizer, policy, reference, scorer, rows, critic)

    # TRL would run these passes in float32 even with bf16=True.
    mixed = torch.autocast(trainer.accelerator.device.type, torch.bfloat16, enabled=spec["bf16"])
    generate = watch.timed("generate", mixed(ppo_trainer.batch_generation))
    get_reward = mixed(ppo_trainer.get_reward)

    def recorded(model: Any, queries: Tensor, *args: Any) -> Any:
        watch.on_step_begin()  # this trainer does not call it
        result = generate(model, queries, *args)
        real = result[0] != tokenizer.pad_token_id
        prompts, responses = (x.sum(dim=1) for x in real.tensor_split([queries.size(1)], dim=1))
        watch.lengths[-1] += zip(prompts.tolist(), responses[:, None].tolist(), strict=True)
        return result

    def score(model: Any, *args: Any) -> Any:
        return watch.timed("reward" if model is scorer else "critic", get_reward)(model, *args)

    vars(ppo_trainer).update(batch_generation=recorded, get_reward=score)
    reference.forward = watch.timed("reference", reference.forward)
    watch.update_starts_with(critic.base_model)
    return trainer


def main() -> None:
    spec, watch = json.loads(Path("spec.json").read_text()), Stopwatch()
    _lent = _SETUP["lend_savings"](spec["head_skip"], spec["onednn"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(spec["model"])
    make = {"grpo": grpo, "dpo": dpo, "distill": distill, "ppo": ppo}[spec["script"]]
    trainer = make(spec, tokenizer, watch)
    trainer.add_callback(watch)
    trainer.train()
    measured = watch.starts[0], watch.seconds, watch.phases, watch.lengths
    _SETUP["write_result"](spec, ["trl", "transformers"], *measured)


if __name__ == "__main__":
    main()
