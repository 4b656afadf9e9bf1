"""Prompts in, scored responses out: generation, rewards, and the record of both."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from data import Example
from infra import ranks
from infra.errors import UsageError, notify, require
from infra.flags import Count, NonNegative, Size
from infra.inputs import Inputs
from infra.loss_scale import overflow_advice
from infra.parallel import gathered, infer
from infra.quantize import int8_projections
from infra.reward_model import StepScorer
from infra.rewards import Rewards
from infra.rollout_flags import note_unused
from infra.run import Run
from infra.stats import Stats, phase
from kernels.cpu_linear import thin_linears
from model import Output, Response, Sampling, Transformer, generate

_Scored = tuple[list[Response], Tensor]  # P x G responses, and their scores
_Filter = Callable[[Tensor], Tensor]  # from scores [P, G], which groups to keep [P]

_UNSCORED_BATCHES = 20
_FREE_PADDING = 2**15  # cache positions that are not worth decoding in two batches for


@dataclass(frozen=True)
class SamplerArgs:
    """Rollouts and their record."""

    # Responses that a rank generates at once, but at least one whole group. It changes memory
    # and speed, and the result only by rounding, which can change a sampled token.
    rollout_batch_size: Size = 256
    eval_temperature: NonNegative | None = None  # In evaluation; by default --temperature.
    log_samples: Count = 4  # Responses per training step to write to samples.jsonl.


class Sampler:
    """Reads `sampling`, `sampler`, `rewards` and `compute` from a script's `Args`."""

    def __init__(
        self,
        args: Any,
        inputs: Inputs,
        run: Run,
        process_reward: str | None = None,
        step_separator: str = "\n\n",
        unjudged_score: float = 0.25,
        respond: Callable[..., _Scored] | None = None,
    ) -> None:
        """With a `process_reward`, a response to which no reward applies gets `unjudged_score`.

        A `respond` like grpo.py's takes the place of one generation in `sample` and `evaluate`.
        """
        self.args: SamplerArgs = args.sampler
        self.inputs, self.run = inputs, run
        self._batch_size, self._respond = args.batch_size, respond
        self.tokenizer = tokenizer = inputs.tokenizer
        self.sampling: Sampling = replace(args.sampling, stop_ids=tokenizer.stop_ids)
        fits = self.sampling.min_new_tokens <= self.sampling.max_new_tokens
        require(fits, "--min-new-tokens must be at most --max-new-tokens")
        require(all(self.sampling.stop), "--stop cannot be empty text")
        if any("\\n" in text for text in self.sampling.stop):
            notify("--stop holds a backslash and an n. For a line break in bash, write $'\\n'.")

        note_unused(args, inputs.reward_specs)

        self._steps, self._unjudged_score = None, unjudged_score
        if process_reward:
            self._steps = StepScorer(process_reward, tokenizer, args.compute, step_separator)
        self._rewards = None
        if inputs.reward_specs or not process_reward:
            self._rewards = Rewards(args.rewards, tokenizer, args.compute, inputs.reward_specs)
            for dataset in filter(len, (inputs.train, inputs.held_out)):
                self._rewards.check(dataset[0])
        elif run.args.patience:
            raise UsageError("--patience goes by the held-out outcome reward; give a --reward")
        elif getattr(args, "dynamic_sampling", False):
            raise UsageError("--dynamic-sampling goes by the outcome reward; give a --reward")
        self.reward_models: list[str] = self._rewards.models if self._rewards else []

    def next_batch(self) -> list[Example]:
        """The next --batch-size training rows."""
        return self.inputs.loader.next()

    def held_out_batches(self, group_size: int) -> Iterator[list[Example]]:
        """The held-out rows, as many at a time as the ranks generate for."""
        size = max(1, self.args.rollout_batch_size // group_size) * ranks.world.size
        return self.inputs.held_out_batches(size)

    def generate(
        self,
        policy: Transformer,
        prompts: list[list[int]],
        group_size: int = 1,
        stop: Sequence[str] = (),
    ) -> list[Response]:
        """P x G responses, which also end at `stop`. Every rank calls it alike, and gets all."""
        sampling = self._eval_sampling if self.run.evaluating else self.sampling
        sampling = replace(sampling, stop=(*sampling.stop, *stop))
        return self._draw(policy, prompts, group_size, sampling) if prompts else []

    def score(self, examples: list[Example], responses: list[Response], stats: Stats) -> Tensor:
        """Score and record a group of responses for each example: [P * G], NaN for no score."""
        scores = self._record(examples, responses, stats)
        if not self.run.evaluating:
            self._end_training_batch(scores, stats)
        return scores

    def infer(self, model: Transformer, responses: Sequence[Response]) -> Output:
        """A model's output [n] for the responses, at --temperature and without gradient."""
        budget = self.inputs.compute.micro_batch_tokens
        return infer(model, responses, budget, self.sampling.temperature)

    def sample(
        self, policy: Transformer, group_size: int, stats: Stats
    ) -> tuple[list[Response], Tensor]:
        """`next_batch`, `generate` and `score` in one."""
        examples = self.next_batch()
        if self._respond:
            return self._respond(policy, examples, group_size, self, stats)
        responses = self.generate(policy, [example.prompt for example in examples], group_size)
        return responses, self.score(examples, responses, stats)

    def fill(
        self,
        draw: Callable[[], _Scored],
        keep: _Filter,
        group_size: int,
        max_draws: int,
        stats: Stats,
    ) -> _Scored:
        """Draw batches until --batch-size groups are kept, and drop the surplus."""
        kept, kept_scores = list[Response](), []
        for draws in range(1, max_draws + 1):
            responses, scores = draw()
            keeps = keep(scores.view(-1, group_size)).repeat_interleave(group_size)
            stats.add(no_signal=~keeps)
            kept += [responses[row] for row in keeps.nonzero()[:, 0]]
            kept_scores.append(scores[keeps])
            if len(kept) >= (wanted := self._batch_size * group_size):
                stats.add(draws=draws)
                return kept[:wanted], torch.cat(kept_scores)[:wanted]
        raise UsageError(
            f"after {max_draws} draws only {len(kept) // group_size} of {self._batch_size} groups "
            "have scores that differ: the task is too hard or too easy. Raise --max-draws or "
            "--group-size"
        )

    def sample_scored(
        self,
        policy: Transformer,
        group_size: int,
        stats: Stats,
        keep: _Filter | None = None,
        max_draws: int = 32,
    ) -> _Scored:
        """`sample`, or with `keep` a `fill` of samples, less the responses that have no score.

        If none has one, it takes a new batch.
        """
        draw = partial(self.sample, policy, group_size, stats)
        if keep is not None:
            draw = partial(self.fill, draw, keep, group_size, max_draws, stats)
        for _ in range(_UNSCORED_BATCHES):
            responses, scores = draw()
            if scored := (~scores.isnan()).nonzero()[:, 0].tolist():
                return [responses[i] for i in scored], scores[scored]
        raise UsageError(
            f"the rewards returned None for all responses of {_UNSCORED_BATCHES} batches in a row; "
            "give a --reward that applies to these rows"
        )

    def evaluate(self, policy: Transformer, group_size: int, stats: Stats) -> Tensor:
        """Respond to every held-out prompt. Returns the scores [rows, G]."""
        scores = []
        for examples in self.held_out_batches(group_size):
            if self._respond:
                scores.append(self._respond(policy, examples, group_size, self, stats)[1])
                continue
            prompts = [example.prompt for example in examples]
            responses = self._draw(policy, prompts, group_size, self._eval_sampling)
            scores.append(self._record(examples, responses, stats))
        return torch.cat(scores).view(-1, group_size)

    @phase("reward")
    def score_steps(
        self, responses: Sequence[Response], sampled_only: bool = False
    ) -> list[tuple[list[int], Tensor]]:
        """Per response: the tokens up to each step's end, and each step's logit.

        With `sampled_only`, tokens that were inserted, such as a tool's, are not counted.
        """
        assert self._steps is not None
        device, steps = self.inputs.compute.torch_device, []
        for r, (ends, logits) in zip(responses, self._steps(responses), strict=True):
            if sampled_only and r.trained:
                ends = [sum(r.trained[:end]) for end in ends]
            steps.append((ends, logits.to(device)))
        return steps

    @property
    def _eval_sampling(self) -> Sampling:
        if self.args.eval_temperature is None:
            return self.sampling
        return replace(self.sampling, temperature=self.args.eval_temperature)

    def _end_training_batch(self, scores: Tensor, stats: Stats) -> None:
        del stats.samples[self.args.log_samples :]
        stats.add(kl=torch.empty(0))  # logged as null unless the script has a reference model
        if scores.isnan().all():
            notify(f"No reward applies to any response of a batch in step {self.run.step + 1}.")

    def _draw(
        self, policy: Transformer, prompts: list[list[int]], group_size: int, sampling: Sampling
    ) -> list[Response]:
        generating = self._generate if ranks.world.mesh is None else self._generate_shares
        with phase("generate"):
            responses = generating(policy, prompts, group_size, sampling)
        self.run.check_signals()
        if not torch.cat([r.output.logp for r in responses]).isfinite().all():
            raise UsageError(
                "the policy's logits are not finite; lower --lr, or check --model"
                + overflow_advice(policy.compute_dtype)
            )
        return responses

    def _record(self, examples: list[Example], responses: list[Response], stats: Stats) -> Tensor:
        tokenizer, group_size = self.tokenizer, len(responses) // len(examples)
        scores = self._score([e for e in examples for _ in range(group_size)], responses, stats)
        stats.count_tokens(responses)
        stats.add(
            entropy=torch.cat([r.output.entropy for r in responses]),
            response_len=torch.tensor([r.length for r in responses]),
            cut_off=torch.tensor([not r.stopped for r in responses]),
        )
        stats.samples += [
            {
                "prompt": tokenizer.decode(r.prompt, skip_special=False),
                "response": tokenizer.decode(r.response),
                "reward": None if score.isnan() else score.item(),
                "prompt_ids": r.prompt,
                "response_ids": r.response,
                "logprobs": r.output.logp.tolist(),
            }
            | ({} if r.trained is None else {"trained": r.trained})
            for r, score in zip(responses, scores, strict=True)
        ]
        return scores.to(responses[0].output.logp.device)

    def _generate(
        self, policy: Transformer, prompts: list[list[int]], group_size: int, sampling: Sampling
    ) -> list[Response]:
        decode, responses = partial(self.tokenizer.decode, skip_special=False), []
        budget = self.inputs.compute.micro_batch_tokens
        size = max(1, self.args.rollout_batch_size // group_size)
        int8 = "rollout" in self.inputs.compute.quantize and not self.run.evaluating
        with int8_projections(policy, int8), thin_linears(policy):
            for chunk in _chunks(prompts, size):
                responses += generate(policy, chunk, sampling, group_size, decode, budget)
        return responses

    def _generate_shares(
        self, policy: Transformer, prompts: list[list[int]], group_size: int, sampling: Sampling
    ) -> list[Response]:
        """Each rank decodes a run of the prompts with a whole copy, and all get every response."""
        run = ranks.my_run([len(p) + group_size * sampling.max_new_tokens for p in prompts])

        def skip(count: int) -> None:
            """Draw what `generate` would for these prompts, so that samples are one process's."""
            torch.rand(count * group_size, sampling.max_new_tokens, dtype=torch.float64)

        def share() -> tuple[list[tuple[list[int], bool]], Tensor]:
            skip(run.start)
            mine = prompts[run.start : run.stop]
            own = self._generate(copy, mine, group_size, sampling) if mine else []
            skip(len(prompts) - run.stop)
            outputs = [torch.stack(r.output) for r in own] or [torch.empty(len(Output._fields), 0)]
            return [(r.response, r.stopped) for r in own], torch.cat(outputs, dim=1).cpu()

        with gathered(policy) as copy:
            shares = ranks.each(share)
        written = [response for own, _ in shares for response in own]
        outputs = torch.cat([own for _, own in shares], dim=1).to(policy.device)
        parts = outputs.split([len(ids) for ids, _ in written], dim=1)
        return [
            Response(prompts[i // group_size], ids, output=Output(*parts[i]), stopped=stopped)
            for i, (ids, stopped) in enumerate(written)
        ]

    @phase("reward")
    def _score(self, examples: list[Example], responses: list[Response], stats: Stats) -> Tensor:
        total, parts = torch.full((len(responses),), torch.nan), {}
        if self._rewards is not None:
            self._rewards.step = self.run.step
            scores = self._rewards(examples, responses)
            total, parts = scores.total, scores.parts
        unscored = total.isnan()
        if self._steps is not None:
            total = total.nan_to_num(self._unjudged_score)
        stats.add(reward=total[~total.isnan()], unscored=unscored)
        stats.add(**{f"reward/{name}": part[~part.isnan()] for name, part in parts.items()})
        return total


def _chunks(prompts: list[list[int]], size: int) -> Iterator[list[list[int]]]:
    """At most `size` prompts each. The cache pads them to the longest, so an outlier cuts early."""
    chunk: list[list[int]] = []
    for prompt in prompts:
        lengths = [*map(len, chunk), len(prompt)]
        padding = max(lengths) * len(lengths) - sum(lengths)
        if len(chunk) == size or padding > max(sum(lengths), _FREE_PADDING):
            yield chunk
            chunk = []
        chunk.append(prompt)
    yield chunk
