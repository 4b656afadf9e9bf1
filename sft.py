"""Supervised fine-tuning: next-token cross-entropy on demonstrations (Ouyang et al. 2022, step 1).

The loss covers every assistant turn and its end token. Rows are packed with no padding, and none
attends to another. With --from-scratch, the same loss trains a new model from a config.
The default task brings settings that differ from Args: see SETTINGS in tasks/sentiment.py.

    python sft.py
"""

from dataclasses import dataclass
from functools import partial
from os.path import commonprefix

import torch

from data import Example, Sample
from infra.accel.compute import Compute
from infra.cli import launch
from infra.dist.rank_batches import micro_batches
from infra.flags import Size
from infra.inputs import ModelArgs, Setup
from infra.optim import OptimArgs, Optimizer
from infra.rows.dataset import DataArgs
from infra.run import Run, RunArgs
from infra.stats import Stats, phase
from model import Transformer


@dataclass(frozen=True)
class Args:
    batch_size: Size = 32  # Rows per step.
    train_on_prompt: bool = False  # Train on every token, the prompt's and the user's turns too.
    add_eos: bool = True  # End plain-text responses with the end token.

    models: ModelArgs = ModelArgs()
    data: DataArgs = DataArgs()
    optim: OptimArgs = OptimArgs(lr=2e-5)
    compute: Compute = Compute()
    run: RunArgs = RunArgs()


def targets(row: Example, args: Args) -> list[Sample]:
    """The row with the tokens to train on as its response. Nothing predicts the very first."""
    if not args.train_on_prompt:
        return row.samples
    samples, before = [], row.prompt[:1]
    for s in row.samples:  # a chat may be several, and what they open with alike is trained once
        start = max(1, len(commonprefix([before, s.prompt])))
        samples.append(Sample(s.prompt[:start], s.prompt[start:] + s.response))
        before = s.prompt + s.response
    return samples


def run_rows(policy: Transformer, rows: list[Example], args: Args, stats: Stats) -> None:
    """Measure the loss of a batch and, unless gradients are off, accumulate its gradient."""
    samples = [sample for row in rows for sample in targets(row, args)]
    tokens = sum(sample.length for sample in samples)  # one divisor for all micro-batches
    stats.count_tokens(samples)
    for batch in micro_batches(samples, args.compute.micro_batch_tokens, policy.device):
        logp, entropy, _ = policy(batch)  # [n]
        if logp.requires_grad:
            (-logp.sum() / tokens).backward()
        stats.add(loss=-logp, entropy=entropy)


def main(args: Args) -> None:
    run = Run(args)
    setup = Setup(run, args.models, args.compute)
    shown = partial(targets, args=args)
    setup.load_data(args.data, "demonstrations", args.batch_size, shown, add_eos=args.add_eos)
    setup.check_memory(args.optim)
    policy = setup.load_policy()
    optimizer = Optimizer(policy, args.optim, setup.steps)

    def evaluate() -> None:
        with run.evaluation(seed=args.run.seed + 1) as stats, torch.no_grad():
            for rows in setup.held_out_batches():
                run_rows(policy, rows, args, stats)

    with run.resumable(setup, policy, optimizer):
        if run.evaluation_due():
            evaluate()
        for _ in run.steps():
            stats = Stats()
            with phase("update"):
                run_rows(policy, setup.loader.next(), args, stats)
                stats.add(**optimizer.step())
            run.log(stats)
            if run.evaluation_due():
                evaluate()


if __name__ == "__main__":
    launch(main, Args, "sft", default_task="sentiment", description=__doc__)
