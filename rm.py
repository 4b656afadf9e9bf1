"""Reward models: a scalar head on a language model, for ppo.py's --reward and --critic.

The rows pick the loss. Chosen and rejected responses train a pairwise model (Ouyang et al. 2022);
a response with a label, a pointwise one (Cobbe et al. 2021); steps with a label each, a process
reward model (Lightman et al. 2023). A logit is read at the last token of what it judges.
The default task brings settings that differ from Args: see SETTINGS in tasks/sentiment.py.

    python rm.py
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Example, Sample
from infra.accel.compute import Compute
from infra.cli import launch
from infra.dist.rank_batches import micro_batches
from infra.errors import require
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
    every_token: bool = False  # Train a label on all tokens of its response or step, not the last.
    head_init: Literal["zeros", "random"] = "zeros"  # Of a new head; a reward model keeps its own.
    step_separator: str = "\n\n"  # The text that ends a step.
    add_eos: bool = True  # End plain-text responses with the end token.

    models: ModelArgs = ModelArgs()
    data: DataArgs = DataArgs()
    optim: OptimArgs = OptimArgs(lr=1e-5)
    compute: Compute = Compute()
    run: RunArgs = RunArgs()


# The maths. Each loss comes with a margin, which is positive where the model is right.


def pairwise_loss(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Bradley-Terry, from the chosen and rejected logits [P, 2] (Ouyang et al. 2022, eq. 1)."""
    margin = logits[:, 0] - logits[:, 1]
    return -F.logsigmoid(margin), margin


def pointwise_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Binary cross-entropy of logits [n] against labels [n] from 0 to 1."""
    losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return losses, torch.where(labels >= 0.5, logits, -logits)


def is_pair(row: Example) -> bool:
    return len(row.samples) == 2


def token_labels(row: Example, every_token: bool) -> dict[int, float]:
    """The label at each labelled place in the response. A pointwise row is a single step."""
    steps = zip(pairwise([0, *row.step_ends]), row.labels, strict=True)
    return {
        t: y for (start, end), y in steps for t in range(start if every_token else end - 1, end)
    }


def targets(row: Example, args: Args) -> list[Sample]:
    """The row's responses, with the tokens marked whose logits the loss reads."""
    require(not (args.every_token and is_pair(row)), "--every-token needs labels, not pairs")
    samples = []
    for sample in row.samples:
        length = len(sample.response)
        read = {length - 1} if is_pair(row) else token_labels(row, args.every_token).keys()
        samples.append(replace(sample, trained=[t in read for t in range(length)]))
    return samples


# The algorithm


def run_rows(model: Transformer, rows: list[Example], args: Args, stats: Stats) -> None:
    """Measure the loss of a batch and, unless gradients are off, accumulate its gradient."""
    samples = [sample for row in rows for sample in targets(row, args)]
    paired = is_pair(rows[0])
    labelled = [] if paired else [token_labels(row, args.every_token) for row in rows]
    labels = torch.tensor([y for row in labelled for y in row.values()], device=model.device)
    count = len(rows) if paired else len(labels)  # one divisor for all micro-batches
    stats.count_tokens(samples)

    budget, together = args.compute.micro_batch_tokens, len(rows[0].samples)
    for batch in micro_batches(samples, budget, model.device, shift=False, together=together):
        logits = model(batch).value  # [n]
        if paired:
            losses, margin = pairwise_loss(logits.view(-1, 2))
        else:
            losses, margin = pointwise_loss(logits, labels[batch.index])
        if losses.requires_grad:
            (losses.sum() / count).backward()
        stats.add(loss=losses, accuracy=margin > 0, margin=margin)


def main(args: Args) -> None:
    run = Run(args)
    setup = Setup(run, args.models, args.compute, head="any")
    options = {"add_eos": args.add_eos, "step_separator": args.step_separator}
    setup.load_data(args.data, "labelled", args.batch_size, partial(targets, args=args), **options)
    setup.check_memory(args.optim)
    if args.head_init == "random":
        require(not setup.has_scalar_head(), "--head-init random would erase --model's own head")
    model = setup.load_scalar(args.models.model)
    if args.head_init == "random":  # logits of about unit size (Stiennon et al. 2020)
        assert model.score is not None
        torch.nn.init.normal_(model.score.weight, std=(model.config.hidden_size + 1) ** -0.5)
    optimizer = Optimizer(model, args.optim, setup.steps)

    def evaluate() -> None:
        with run.evaluation(seed=args.run.seed + 1) as stats, torch.no_grad():
            for rows in setup.held_out_batches():
                run_rows(model, rows, args, stats)

    with run.resumable(setup, model, optimizer):
        if run.evaluation_due():
            evaluate()
        for _ in run.steps():
            stats = Stats()
            with phase("update"):
                run_rows(model, setup.loader.next(), args, stats)
                stats.add(**optimizer.step())
            run.log(stats)
            if run.evaluation_due():
                evaluate()


if __name__ == "__main__":
    launch(main, Args, "rm", default_task="sentiment", description=__doc__)
