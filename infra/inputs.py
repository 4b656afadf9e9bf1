"""What a run starts from: tokenizer, data and models, each checked before any weights load."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch

from data import Example, Sample
from infra.accel.allocator import keep_freed_memory
from infra.accel.lora import Lora, WithoutAdapters
from infra.dist import ranks
from infra.errors import UsageError, notify, require
from infra.flags import Count, Positive, only_with
from infra.hf import weights
from infra.memory_checks import check_memory_options
from infra.rows.dataset import DataArgs, Dataset, load_data
from infra.rows.loader import Loader, preview
from infra.rows.tasks import find_task
from infra.scoring.reward_specs import find_function, is_model
from infra.storage.model_files import ModelFiles
from infra.storage.progress import progress
from infra.storage.urls import redact
from infra.text.tokenizer import load_tokenizer
from model import Transformer

if TYPE_CHECKING:
    from infra.optim import CriticOptimArgs, Optimizer
    from infra.run import Run

_BASE = "the model under the adapters"


@dataclass(frozen=True)
class ModelArgs:
    """The model and its tokenizer."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Hub id, folder or fsspec URL.
    from_scratch: bool = False  # Start from random weights; --model needs only a config.json.
    tokenizer: str | None = None  # A tokenizer other than the model's own.
    # auto (chats only), always (strings too, as a user's turn), none, or a Jinja file.
    chat_template: str = "auto"
    system_prompt: str | None = None  # Put before every chat that has none.
    lora_rank: Count = 0  # Train adapters of this rank on frozen weights; 0 trains the weights.
    lora_alpha: Positive = 32.0  # An adapter's output is scaled by this over --lora-rank.

    def __post_init__(self) -> None:
        only_with(self, "lora_rank", "lora_alpha")


class Inputs:
    """Reads `models`, `data`, `compute`, `run` and `batch_size` from a script's `Args`."""

    def __init__(
        self,
        args: Any,
        run: Run,
        kind: Any,
        targets: Callable[[Example, Any], list[Sample]] = lambda row, args: row.samples,
        **data_options: Any,
    ) -> None:
        """`targets` gives the samples that the script makes of a row, to show the first."""
        models: ModelArgs = args.models
        self.models, self.compute, self.seed = models, args.compute, args.run.seed
        self.batch_size: int = args.batch_size
        _check_quantize(args, kind)
        self._lora = Lora(models.lora_rank, models.lora_alpha) if models.lora_rank else None
        self._int8_base = "base" in self.compute.quantize
        self._adapted: Transformer | None = None  # the policy, where it is the reference too
        self._policy_taken = False
        if self.compute.torch_device.type == "cpu":
            keep_freed_memory()
        head: Any = "any" if kind == "labelled" else "lm"
        self.config = weights.check_model(models.model, head, models.from_scratch)
        self.compute.checked_head(self.config.hidden_size)  # refuses kernels that cannot run here
        self.tokenizer = load_tokenizer(
            models.tokenizer or models.model,
            models.chat_template,
            models.system_prompt,
            args.sampling.stop_ids if kind == "prompts" else (),
            now=run.started,
            model=models.model,
        )
        if self.tokenizer.vocab_size > self.config.vocab_size:
            raise UsageError(
                f"the tokenizer has {self.tokenizer.vocab_size} tokens, but {models.model} embeds "
                f"only {self.config.vocab_size}; use the --tokenizer that the model was made for"
            )

        rewards = args.rewards.reward if kind == "prompts" else ()
        with ranks.one_per_node_first():  # which downloads and tokenises
            self.train, self.held_out = load_data(
                args.data,
                self.tokenizer,
                kind,
                seed=self.seed,
                max_positions=self.config.max_positions,
                task=_task_for_files(args.data.task, rewards),
                **data_options,
            )
        if not len(self.held_out) and (args.run.steps == 0 or args.run.eval_every):
            raise UsageError("there are no rows to evaluate; give --eval-data or --eval-split")
        epochs = (args.run.epochs or 1) if args.run.steps is None else None
        self._shuffle = args.data.shuffle
        self.loader = Loader(self.train, self.batch_size, self.seed, self._shuffle, epochs)
        self.steps: int = args.run.steps if epochs is None else self.loader.steps
        notify(
            f"{len(self.train):,} training rows, {len(self.held_out):,} held out; "
            f"{self.steps:,} steps on {ranks.describe(self.compute.torch_device)}, "
            f"in {str(self.compute.torch_dtype).removeprefix('torch.')}. "
            "The first example:\n"
            + preview(replace(self.train[0], samples=targets(self.train[0], args)), self.tokenizer)
        )
        # What --resume must find unchanged, since checkpoints do not hold it.
        self.fingerprints = {"the training data": self.train.fingerprint}
        self.fingerprints["the held-out data"] = self.held_out.fingerprint
        ranks.require_same(self.fingerprints, "give all nodes the same files")
        self.reward_specs = list(rewards or _task_reward(args.data)) if kind == "prompts" else []
        self._process_reward: str | None = getattr(args, "process_reward", None)
        check_memory_options(args, self.train, any(map(is_model, self._all_rewards())))
        if "reward" in self.compute.quantize and not any(map(is_model, self._all_rewards())):
            raise UsageError("--quantize reward needs a reward model in --reward")
        if self._lora:
            self.fingerprints[_BASE] = self._fingerprint(None)
            if head == "lm":
                self._warn_of_new_end_tokens()

    def _all_rewards(self) -> list[str]:
        return [*self.reward_specs, *filter(None, [self._process_reward])]

    def _warn_of_new_end_tokens(self) -> None:
        """A base model may never have been trained on the token that ends a chat's turn."""
        files, first = ModelFiles(self.models.model), self.train[0]
        new = set(first.prompt).union(*(s.response for s in first.samples)) & self.tokenizer.end_ids
        for name in ("config.json", "generation_config.json"):
            own = (files.read_json(name) or {}).get("eos_token_id")
            new -= set(own) if isinstance(own, list) else {own}
        if new:
            notify(
                f"Warning: the data ends turns with {self.tokenizer.decode(sorted(new), False)}, "
                f"which is not an end token of {redact(self.models.model)}. LoRA trains neither "
                "the embedding nor the head, so the model may never learn to stop; start from a "
                "chat model, or run sft.py without --lora-rank first."
            )

    def reward_fingerprints(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those of the reward models, and of the reward functions' files. Servers have none."""
        models, files = {}, {}
        for spec in self._all_rewards():
            if is_model(spec):
                models[f"the reward model {redact(spec)}"] = weights.fingerprint(spec)
            elif found := find_function(spec):
                file = Path(str(found[1].__file__))
                files[str(file)] = hashlib.sha256(file.read_bytes()).hexdigest()
        return models, files

    def held_out_batches(self, size: int | None = None) -> Iterator[list[Example]]:
        """The held-out rows in order, by default a step's worth at a time."""
        return _batches(self.held_out, size or self.batch_size, "evaluating")

    def first_epoch(self) -> Iterator[list[Example]]:
        """Every training row, in the batches that training will take where that is possible."""
        loader = Loader(self.train, self.batch_size, self.seed, self._shuffle, epochs=1)
        steps = range(math.ceil(len(self.train) / self.batch_size))
        yield from (loader.next() for _ in progress("reference", steps))
        yield from _batches(self.train, self.batch_size, "the rest")  # a mixture can miss rows

    def load_policy(self) -> Transformer:
        torch.manual_seed(self.seed)  # from scratch, the reference gets the same weights
        if self._adapted is None or self._policy_taken:
            policy = self._load_policy()
        else:  # `load_reference` has loaded it
            policy = self._adapted
        self._adapted, self._policy_taken = policy if self._lora else None, True
        return policy

    def _load_policy(self) -> Transformer:
        name, from_scratch = self.models.model, self.models.from_scratch
        return weights.load_lm(
            name, self.compute, True, from_scratch, lora=self._lora, int8=self._int8_base
        )

    def check_reference(self, name: str | None) -> str:
        """Check the reference model (default: the initial policy) and return its fingerprint."""
        if name is not None:
            self._check_beside_policy("--ref-model", name, "lm")
        is_base = self._lora is not None and name is None
        fingerprint = self.fingerprints[_BASE] if is_base else self._fingerprint(name)
        if self._int8_base if is_base else "reference" in self.compute.quantize:
            fingerprint += " int8"  # its log-probabilities differ, and DPO caches those
        self.fingerprints["the reference model"] = fingerprint
        return fingerprint

    def _fingerprint(self, name: str | None) -> str:
        if self.models.from_scratch and name is None:
            # Checkpoints from before these fields hold the text without them.
            return f"{self.config} {self.seed}".replace(", qkv_bias=False, qk_norm=False", "")
        return weights.fingerprint(name or self.models.model)

    def load_reference(self, name: str | None) -> Transformer:
        """With LoRA and no `name`, this is the policy with its adapters off."""
        if "the reference model" not in self.fingerprints:  # checking reads every weight
            self.check_reference(name)
        torch.manual_seed(self.seed)
        if self._lora and name is None:
            self._adapted = self._adapted or self._load_policy()
            return cast(Transformer, WithoutAdapters(self._adapted))
        from_scratch = self.models.from_scratch and name is None
        int8 = "reference" in self.compute.quantize
        return weights.load_lm(
            name or self.models.model, self.compute, False, from_scratch, int8=int8
        )

    def check_critic(self, critic: str, reward_models: Sequence[str]) -> str | None:
        """The model that `--critic` stands for; None for a head on the policy."""
        if critic in ("shared", "policy"):
            return None if critic == "shared" else self.models.model
        if critic == "reward":
            if len(reward_models) != 1:
                raise UsageError(
                    f"--critic reward needs one reward model in --reward, not "
                    f"{len(reward_models)}; use --critic shared, policy or a model's name"
                )
            critic = reward_models[0]
        self._check_beside_policy("--critic", critic, "any")
        return critic

    def attach_critic(
        self, name: str | None, policy: Transformer, optimizer: Optimizer, args: CriticOptimArgs
    ) -> Transformer:
        """Load what `check_critic` named, and have `optimizer` train it.

        For None, the policy gets a value head and is its own critic.
        """
        if name is None:
            optimizer.add_critic(policy.add_scalar_head(), args, shared=True)
            return policy
        critic = self.load_scalar(name)
        optimizer.add_critic(critic, args, shared=False)
        return critic

    def has_scalar_head(self) -> bool:
        return not self.models.from_scratch and weights.has_scalar_head(self.models.model)

    def load_scalar(self, name: str) -> Transformer:
        """A critic or reward model to train. A language model gets a new head of zeros."""
        torch.manual_seed(self.seed)
        from_scratch = self.models.from_scratch and name == self.models.model
        if self._lora and name != self.models.model:
            self.fingerprints["the critic under its adapters"] = weights.fingerprint(name)
        return weights.load_scalar(
            name, self.compute, True, True, from_scratch, lora=self._lora, int8=self._int8_base
        )

    def _check_beside_policy(self, flag: str, name: str, head: Any) -> None:
        """A model that reads the policy's token ids must mean the same by them."""
        size, files = weights.check_model(name, head).vocab_size, ModelFiles(name)
        if size < self.config.vocab_size:
            raise UsageError(
                f"{flag} {name} embeds {size} tokens and the policy {self.config.vocab_size}; "
                "take a model with the policy's vocabulary"
            )
        has_tokenizer = files.find("tokenizer.json") or files.find("tokenizer.model")
        if has_tokenizer and not self.tokenizer.same_vocabulary(load_tokenizer(name, "none")):
            raise UsageError(
                f"{flag} {name} has another tokenizer than the policy, so it would misread the "
                "policy's tokens; take a model with the same vocabulary"
            )


def _check_quantize(args: Any, kind: Any) -> None:
    """Refuse to quantise what the run does not have."""
    asked, lora = args.compute.quantize, bool(args.models.lora_rank)
    if "base" in asked:
        require(lora, "--quantize base needs --lora-rank, since int8 weights cannot train")
        require("rollout" not in asked, "--quantize base already samples in int8; drop rollout")
    if "reference" in asked:
        has_one = hasattr(args, "ref_model") and bool(getattr(args, "kl_coeff", True))
        require(has_one, "--quantize reference: this run has no reference model; leave it out")
        require(
            not lora or args.ref_model is not None or "base" in asked,
            "--quantize reference: with LoRA the reference is the base; use --quantize base",
        )
    if "rollout" in asked:
        require(kind == "prompts", "--quantize rollout: this script samples nothing; leave it out")
        require(
            hasattr(args, "max_importance"),
            "--quantize rollout needs a script that corrects for the sampler's error; copy "
            "max_importance and the lines that use it from ppo.py or grpo.py",
        )
    elif hasattr(args, "max_importance"):
        unread = args.max_importance != type(args).max_importance
        require(not unread, "--max-importance needs --quantize rollout")


def _task_reward(data: DataArgs) -> list[str]:
    """The task whose own reward is meant, if there is one."""
    named = [data.task] if data.task else dict.fromkeys([*data.data, *data.eval_data])
    tasks = [name for name in named if hasattr(find_task(name), "reward")]
    if len(tasks) > 1:
        raise UsageError(
            f"{' and '.join(tasks)} each have a reward that would misjudge the other's rows; give "
            "a --reward for all rows, or several that return None where they do not apply"
        )
    return tasks


def _task_for_files(task: str | None, rewards: Sequence[str]) -> ModuleType | None:
    """The task that prepares plain files: --task, or else one with a `prepare` in --reward."""
    names = [task] if task else [r.rpartition(":")[0] or r for r in rewards if "://" not in r]
    return next((t for t in map(find_task, names) if task or hasattr(t, "prepare")), None)


def _batches(dataset: Dataset, size: int, label: str) -> Iterator[list[Example]]:
    for start in progress(label, range(0, len(dataset), size)):
        yield [dataset[i] for i in range(start, min(start + size, len(dataset)))]
