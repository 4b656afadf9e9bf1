"""Packing, checked by rebuilding what each target's state can see."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from data import Sample, micro_batches, pack

SEEDS = range(200)


def random_samples(rng):
    """Groups over a tiny vocabulary, so that equal prompts also meet by chance."""
    samples = []
    for _ in range(rng.randint(1, 5)):
        prompt = rng.choices(range(2), k=rng.randint(1, 4))
        for _ in range(rng.choice([1, 1, 2, 5])):
            response = rng.choices(range(9), k=rng.randint(0, 6))
            trained = rng.choice([None, [rng.random() < 0.6 for _ in response]])
            later = random_samples(rng)[0].parts if rng.random() < 0.05 else ()
            later = tuple(Sample(p.prompt, p.response, p.trained) for p in later)
            samples.append(Sample(prompt, response, trained, later=later))
    return samples


def expected(samples, shift):
    """(context, target) for each token that counts."""
    return [
        (sample.prompt + sample.response[: t if shift else t + 1], target)
        for whole in samples
        for sample in [whole, *whole.later]
        for t, target in enumerate(sample.response)
        if sample.trained is None or sample.trained[t]
    ]


def rebuilt(batch):
    """The same, read from the batch: a state sees its segment's parent and its own past."""
    segments = [range(a, b) for a, b in pairwise([0, *accumulate(batch.sizes)])]
    found = []
    for source, target in zip(batch.sources.tolist(), batch.targets.tolist(), strict=True):
        own = next(i for i, segment in enumerate(segments) if source in segment)
        parent = batch.parents[own]
        seen = [*([] if parent is None else segments[parent]), *range(segments[own][0], source + 1)]
        assert batch.positions[seen].tolist() == list(range(len(seen)))
        found.append((batch.tokens[seen].tolist(), target))
    return found


def test_two_responses_share_one_prompt_as_the_docstring_draws_it():
    batch = pack([Sample([10, 11, 12], [20, 21, 22]), Sample([10, 11, 12], [30, 31])])
    assert batch.tokens.tolist() == [10, 11, 12, 20, 21, 30]
    assert batch.positions.tolist() == [0, 1, 2, 3, 4, 3]
    assert batch.sources.tolist() == [2, 3, 4, 2, 5]
    assert batch.targets.tolist() == [20, 21, 22, 30, 31]
    assert (batch.sizes, batch.parents) == ([3, 2, 1], [None, 0, 0])
    assert batch.sum(torch.tensor([1.0, 2, 3, 4, 5])).tolist() == [6, 9]


def test_an_end_token_that_is_also_the_pad_is_trained_and_no_padding_is():
    batch = pack([Sample([1], [5, 2]), Sample([3], [5, 6, 7, 2])])
    assert batch.targets.tolist() == [5, 2, 5, 6, 7, 2]
    assert batch.lengths.tolist() == [2, 4]


@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize("share", [True, False])
def test_every_target_sees_exactly_its_own_context(shift, share):
    for seed in SEEDS:
        samples = random_samples(random.Random(seed))
        batch = pack(samples, shift=shift, share=share)
        assert rebuilt(batch) == expected(samples, shift), seed
        assert sum(batch.sizes) == len(batch.tokens) and min(batch.sizes) > 0
        assert batch.lengths.tolist() == [len(expected([sample], shift)) for sample in samples]


@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize("together", [1, 2])
def test_micro_batches_hold_each_row_once_and_fill_the_budget(shift, together):
    for seed in SEEDS:
        rng = random.Random(seed)
        samples, budget = random_samples(rng), rng.randint(1, 30)
        units = list(torch.arange(len(samples)).split(together))
        rows = [row for unit in units if rng.random() < 0.8 for row in unit.tolist()]
        shuffled = rng.sample(rows, len(rows))
        batches = list(micro_batches(samples, budget, "cpu", shuffled, shift, together))

        assert [row for batch in batches for row in batch.rows.tolist()] == rows, seed
        everything = expected(samples, shift)
        for batch in batches:
            assert rebuilt(batch) == [everything[i] for i in batch.index], seed
            assert rebuilt(batch) == expected([samples[row] for row in batch.rows], shift), seed
            assert len(batch.tokens) <= budget or len(batch.rows) <= together, seed
            assert batch.rows[0] % together == 0, seed
        for batch, following in pairwise(batches):
            more = [*batch.rows.tolist(), *following.rows[:together].tolist()]
            assert len(pack(samples, rows=more, shift=shift).tokens) > budget, seed


def test_a_group_over_the_budget_is_split_and_its_prompt_repeated():
    samples = [Sample([1, 2, 3], [token, token, 0]) for token in (4, 5, 6)]
    tokens = [batch.tokens.tolist() for batch in micro_batches(samples, 7)]
    assert tokens == [[1, 2, 3, 4, 4, 5, 5], [1, 2, 3, 6, 6]]


def test_documents_that_share_only_their_first_token_stay_plain_causal_segments():
    batch = pack([Sample([1], [4, 5, 0]), Sample([1], [6, 0])])
    assert (batch.sizes, batch.parents) == ([3, 2], [None, None])
