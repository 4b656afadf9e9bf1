"""Token ids -> packed batches: no padding, and each prompt once.

Every algorithm asks one question: for these responses to these prompts, what is each response
token's log-probability, entropy or value? One batch type answers it. Two responses to one prompt:

    tokens     p0 p1 p2 | a0 a1 | b0        a and b see the prompt and themselves, not each other
    positions   0  1  2 |  3  4 |  3
    sources     2  3  4    2  5             the state that predicts each target
    targets    a0 a1 a2   b0 b1             a response's last token predicts nothing: it is not fed

Per-token quantities are flat [n] tensors in the order of `targets`, so nothing needs a mask.
Here, `rows` are always indices into a list of samples, such as those of one minibatch.
Reading files and tokenising them is plumbing: `infra/rows/` turns `--data` into `Example`s.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    """A prompt of at least one token, and one response to it."""

    prompt: list[int]
    response: list[int]
    # Which response tokens count; None for all. The others (a user's later turn, a tool's
    # output) are context only, and have no entry in any [n] tensor.
    trained: list[bool] | None = None
    # The rest of the response, where it cannot follow these tokens: a chat template may rewrite
    # earlier turns, so that a later reply needs a prompt of its own. All parts count as one.
    later: tuple["Sample", ...] = field(default=(), kw_only=True)

    @property
    def parts(self) -> tuple["Sample", ...]:
        """Each run of tokens that the model reads. Nearly always there is one."""
        return (self, *self.later)

    @property
    def length(self) -> int:
        """The number of tokens that count."""
        return sum(len(p.response) if p.trained is None else sum(p.trained) for p in self.parts)


@dataclass(frozen=True)
class Example:
    """One row of a data set, tokenised."""

    index: int  # its place in the data set
    row: dict[str, Any]  # its columns, as reward functions get them
    prompt: list[int]
    samples: list[Sample] = field(default_factory=list)  # none, one, or (chosen, rejected)
    labels: list[float] = field(default_factory=list)  # a pair's win rates, or one label per step
    step_ends: list[int] = field(default_factory=list)  # response tokens up to each step's end


@dataclass(frozen=True)
class Batch:
    """T tokens that hold B responses, of which n tokens count."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sizes: list[int]  # `tokens` is cut into segments of these sizes
    parents: list[int | None]  # per segment: the earlier segment that it also attends to
    sources: Tensor  # [n] index into `tokens` of the hidden state to read for each target
    targets: Tensor  # [n]
    lengths: Tensor  # [B] targets per response
    rows: Tensor  # [B] picks this batch out of a per-response tensor over all samples
    index: Tensor  # [n] picks this batch out of a per-token tensor over all samples

    def sum(self, x: Tensor) -> Tensor:
        """Sum over each response: [n] -> [B]."""
        return torch.stack([part.sum() for part in x.split(self.lengths.tolist())])


def _shared(sample: Sample) -> list[int] | None:
    """The prompt, if it is worth sharing. A lone BOS is not: unshared rows need no mask."""
    return sample.prompt if len(sample.prompt) > 1 else None


def pack(
    samples: Sequence[Sample],
    device: torch.device | str = "cpu",
    rows: Sequence[int] | None = None,
    shift: bool = True,
    share: bool = True,
) -> Batch:
    """Pack the given rows of `samples` (default: all). Neighbours `share` equal prompts.

    With `shift`, a target's source is the state before it, which predicts it: the view of a
    policy or a critic. Without, it is the state that has read it: the view of a reward model.
    """
    rows = range(len(samples)) if rows is None else rows
    tokens: list[int] = []
    positions: list[int] = []
    sizes: list[int] = []
    parents: list[int | None] = []
    sources: list[int] = []
    targets: list[int] = []
    parts = [part for row in rows for part in samples[row].parts]

    def group_key(i: int) -> list[int] | int:
        shared = _shared(parts[i]) if share else None
        return i if shared is None else shared  # its own index puts a part in a group of one

    for _, neighbours in groupby(range(len(parts)), group_key):
        group = [parts[i] for i in neighbours]
        prompt = group[0].prompt
        tokens += prompt
        positions += range(len(prompt))
        prompt_end, prompt_segment = len(tokens) - 1, len(sizes)
        sizes.append(len(prompt))
        parents.append(None)

        for sample in group:
            fed = sample.response[:-1] if shift else sample.response
            states = list(range(len(tokens), len(tokens) + len(fed)))
            states = [prompt_end, *states] if shift else states
            for t, target in enumerate(sample.response):
                if sample.trained is None or sample.trained[t]:
                    sources.append(states[t])
                    targets.append(target)
            tokens += fed
            positions += range(len(prompt), len(prompt) + len(fed))
            if len(group) == 1:  # nothing to share: one plain causal segment
                sizes[-1] += len(fed)
            elif fed:
                sizes.append(len(fed))
                parents.append(prompt_segment)

    def tensor(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    starts = [0, *accumulate(sample.length for sample in samples)]
    return Batch(
        tokens=tensor(tokens),
        positions=tensor(positions),
        sizes=sizes,
        parents=parents,
        sources=tensor(sources),
        targets=tensor(targets),
        lengths=tensor([samples[row].length for row in rows]),
        rows=tensor(rows),
        index=tensor([i for row in rows for i in range(starts[row], starts[row + 1])]),
    )


def packed_size(
    samples: Sequence[Sample], rows: Sequence[int], shift: bool = True, after: Sequence[int] = ()
) -> int:
    """The tokens that these rows add to a batch which holds the rows `after`."""
    total, previous = 0, _shared(samples[after[-1]].parts[-1]) if after else None
    for sample in (part for row in rows for part in samples[row].parts):
        total += 0 if sample.prompt == previous else len(sample.prompt)
        total += max(len(sample.response) - shift, 0)  # with `shift`, the last is not fed
        previous = _shared(sample)
    return total


def micro_batches(
    samples: Sequence[Sample],
    max_tokens: int,
    device: torch.device | str = "cpu",
    rows: Sequence[int] | None = None,
    shift: bool = True,
    together: int = 1,
) -> Iterator[Batch]:
    """Pack rows, in the order of `samples`, into batches of at most `max_tokens` tokens.

    A group that does not fit is split and its prompt repeated. Every `together` rows (2 for
    preference pairs) stay in one batch, and run alone if they are over the budget.
    """
    rows = range(len(samples)) if rows is None else sorted(rows)
    held: list[int] = []
    used = 0
    for start in range(0, len(rows), together):
        unit = rows[start : start + together]
        if held and used + packed_size(samples, unit, shift, held) > max_tokens:
            yield pack(samples, device, held, shift)
            held, used = [], 0
        used += packed_size(samples, unit, shift, held)
        held += unit
    if held:
        yield pack(samples, device, held, shift)
