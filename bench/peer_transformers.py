"""GRPO, PPO and DPO as plain loops over transformers: spec.json in, result.json out.

They are what one would write without a framework: padded batches, `generate`, SDPA, autocast, fused
AdamW, and logits for the responses only.
"""

import json
import runpy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

_SETUP = runpy.run_path(str(Path(__file__).with_name("trl_setup.py")))
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Rows(NamedTuple):
    """Prompts padded on the left, and then `width` columns of responses, padded on the right."""

    ids: Tensor
    mask: Tensor
    width: int

    def inputs(self) -> dict[str, Any]:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        given = {"input_ids": self.ids, "attention_mask": self.mask, "position_ids": positions}
        return given | {"use_cache": False}

    @property
    def trained(self) -> Tensor:
        return self.mask[:, -self.width :]


def padded(prompts: list[list[int]], responses: list[list[int]]) -> Rows:
    left, width = max(map(len, prompts)), max(map(len, responses))
    ids = torch.tensor(
        [
            [-1] * (left - len(p)) + p + r + [-1] * (width - len(r))
            for p, r in zip(prompts, responses, strict=True)
        ],
        device=_DEVICE,
    )
    return Rows(ids.clamp(min=0), (ids >= 0).long(), width)


def logps(model: Any, rows: Rows, temperature: float) -> Tensor:
    logits = model(**rows.inputs(), logits_to_keep=rows.width + 1).logits[:, :-1].float()
    targets = rows.ids[:, -rows.width :]
    losses = F.cross_entropy(
        logits.flatten(0, 1) / temperature, targets.flatten(), reduction="none"
    )
    return -losses.view_as(targets) * rows.trained


def scalars(model: Any, rows: Rows) -> Tensor:
    """The scalar head at the prompt's last token and at each of the response's."""
    hidden = model.model(**rows.inputs()).last_hidden_state
    return model.score(hidden[:, -rows.width - 1 :])[..., 0].float()


def clipped(logp: Tensor, logp_old: Tensor, advantages: Tensor) -> Tensor:
    ratio = (logp - logp_old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


class Trainer:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec, load = spec, _SETUP["load"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(spec["model"])
        self.policy = self._trainable(scalar=False)
        self.reference = None if spec["lora_rank"] else load(spec, trained=False)
        self.models = [self.policy]
        if spec["script"] == "ppo":
            self.scorer = load(spec, trained=False, scalar=True)
            critic = self._trainable(scalar=True)
            self.critic = critic.get_base_model() if spec["lora_rank"] else critic
            self.models.append(self.critic)
        weights = [p for model in self.models for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, spec["lr"], weight_decay=0.0, fused=True)
        self.phases: dict[str, float] = defaultdict(float)

    def _trainable(self, scalar: bool) -> Any:
        model = _SETUP["load"](self.spec, trained=True, scalar=scalar)
        if not self.spec["lora_rank"]:
            return model
        from peft import get_peft_model

        return get_peft_model(model, _SETUP["lora_config"](self.spec, scalar))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = _SETUP["now"]()
        mixed = torch.autocast(_DEVICE, torch.bfloat16, enabled=self.spec["bf16"])
        with torch.set_grad_enabled(name == "update"), mixed:
            yield
        if name == "update":
            for model in self.models:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.phases[name] += _SETUP["now"]() - start

    def reference_logps(self, batches: list[Rows]) -> list[Tensor]:
        adapters_off = nullcontext() if self.reference else self.policy.disable_adapter()
        with self.phase("reference"), adapters_off:
            model, temperature = self.reference or self.policy, self.spec["temperature"]
            return [logps(model, rows, temperature) for rows in batches]

    def generate(self, prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
        rows, end = padded(prompts, [[]] * len(prompts)), self.tokenizer.eos_token_id
        with self.phase("generate"):
            ids = self.policy.generate(
                input_ids=rows.ids,
                attention_mask=rows.mask,
                logits_processor=_SETUP["ending_at"](lengths, [end], rows.ids.size(1)),
                max_new_tokens=self.spec["new_tokens"],
                do_sample=True,
                temperature=self.spec["temperature"],
                top_k=0,
                eos_token_id=end,
                pad_token_id=end,
            )
            return [row[: row.index(end) + 1] for row in ids[:, rows.ids.size(1) :].tolist()]

    def grpo(self, batches: list[Rows], responses: list[list[int]]) -> None:
        reward = runpy.run_path(self.spec["reward"].rpartition(":")[0])["reward"]
        scores = torch.tensor(reward(responses), device=_DEVICE).view(-1, self.spec["group_size"])
        scores = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
        advantages = scores.view(-1, 1).split(self.spec["micro_batch"])
        references, tokens = self.reference_logps(batches), sum(map(len, responses))
        with self.phase("update"):
            for rows, logp_ref, advantage in zip(batches, references, advantages, strict=True):
                logp = logps(self.policy, rows, self.spec["temperature"])
                kl = (logp_ref - logp).expm1() + logp - logp_ref
                terms = clipped(logp, logp.detach(), advantage) + self.spec["kl_coeff"] * kl
                ((terms * rows.trained).sum() / tokens).backward()

    def ppo(self, batches: list[Rows], responses: list[list[int]]) -> None:
        """With one pass over a rollout, the old log-probabilities are the update's own."""
        references, tokens = self.reference_logps(batches), sum(map(len, responses))
        with self.phase("reward"):
            ends = [rows.trained.sum(1, keepdim=True) for rows in batches]
            scores = [
                scalars(self.scorer, x).gather(1, n) for x, n in zip(batches, ends, strict=True)
            ]
        with self.phase("critic"):
            olds = [scalars(self.critic, rows)[:, :-1] * rows.trained for rows in batches]
        with self.phase("update"):
            for rows, logp_ref, score, end, old in zip(
                batches, references, scores, ends, olds, strict=True
            ):
                logp = logps(self.policy, rows, self.spec["temperature"])
                rewards = self.spec["kl_coeff"] * (logp_ref - logp.detach())
                deltas = rewards.scatter_add(1, end - 1, score) + F.pad(old[:, 1:], (0, 1)) - old
                t = torch.arange(rows.width, device=_DEVICE)
                advantages = deltas @ (0.95 ** (t[:, None] - t)).tril()
                terms = clipped(logp, logp.detach(), advantages)
                (
                    (terms * rows.trained).sum() / tokens
                ).backward()  # one model's activations at a time
                terms = 0.1 * (scalars(self.critic, rows)[:, :-1] - advantages - old) ** 2 / 2
                ((terms * rows.trained).sum() / tokens).backward()

    def dpo(self, batches: list[Rows], responses: list[list[int]]) -> None:
        references = self.reference_logps(batches)
        with self.phase("update"):
            for rows, logp_ref in zip(batches, references, strict=True):
                chosen, rejected = (logps(self.policy, rows, 1.0) - logp_ref).sum(1).view(-1, 2).T
                (-F.logsigmoid(0.1 * (chosen - rejected)).sum() * 2 / len(responses)).backward()

    def step(self, number: int) -> list[tuple[int, list[int]]]:
        """Returns the lengths that it has run."""
        spec, encode, end = self.spec, self.tokenizer.encode, self.tokenizer.eos_token_id
        lengths, group = spec["lengths"][number], spec["group_size"]
        first = number * len(lengths) % len(spec["rows"])
        rows, size = spec["rows"][first : first + len(lengths)], spec["micro_batch"]
        prompts = [ids for row in rows for ids in [encode(row["prompt"])] * group]
        if spec["script"] == "dpo":
            responses = [[*encode(row[key]), end] for row in rows for key in ("chosen", "rejected")]
            size *= 2
        else:
            responses = self.generate(prompts, [n for _, due in lengths for n in due])
        starts = range(0, len(prompts), size)
        batches = [padded(prompts[i : i + size], responses[i : i + size]) for i in starts]
        getattr(self, spec["script"])(batches, responses)
        starts = range(0, len(prompts), group)
        return [(len(prompts[i]), list(map(len, responses[i : i + group]))) for i in starts]


def main() -> None:
    spec, now = json.loads(Path("spec.json").read_text()), _SETUP["now"]
    _SETUP["lend_savings"](head_skip=False, onednn=False)
    trainer, starts, seconds, phases, lengths = Trainer(spec), [], [], [], []
    for number in range(spec["steps"]):
        starts.append(now())
        lengths.append(trainer.step(number))
        seconds.append(now() - starts[-1])
        phases.append(dict(trainer.phases))
        trainer.phases.clear()
    _SETUP["write_result"](spec, ["transformers"], starts[0], seconds, phases, lengths)


if __name__ == "__main__":
    main()
