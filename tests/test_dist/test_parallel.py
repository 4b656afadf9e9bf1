"""How rows are dealt to ranks."""

import random
import subprocess
import sys

import pytest
from scripts import ROOT

from data import Sample, micro_batches, pack
from infra.dist import ranks
from infra.dist.rank_batches import deal


def groups(rng, count, size, longest=30):
    prompts = [[i] * rng.randint(1, longest) for i in range(count)]
    return [Sample(p, [0] * rng.randint(1, longest)) for p in prompts for _ in range(size)]


def tokens(samples, rows, shift=True):
    return len(pack(samples, rows=rows, shift=shift).tokens)


@pytest.mark.parametrize("seed", range(40))
def test_each_row_is_dealt_once_within_the_budget_and_pairs_stay_whole(seed):
    rng = random.Random(seed)
    together, shift, count = rng.choice([1, 2]), rng.random() < 0.5, rng.randint(1, 5)
    samples = groups(rng, rng.randint(1, 9), together * rng.randint(1, 4))
    units = [u for u in range(0, len(samples), together) if rng.random() < 0.8]
    rows, budget = [u + i for u in units for i in range(together)], rng.randint(1, 200)
    passes = deal(samples, budget, count, rows[::-1], shift, together)
    assert sorted(row for hands in passes for hand in hands for row in hand) == rows
    for hands in passes:
        assert len(hands) == count and hands[0]
        for hand in hands:
            assert hand == [u + i for u in hand[::together] for i in range(together)]
            assert all(u in units for u in hand[::together])
            assert len(hand) == together or tokens(samples, hand, shift) <= budget


def test_ranks_finish_together_and_groups_that_fit_stay_whole():
    samples = groups(random.Random(0), 64, 8, longest=300)
    passes = deal(samples, 4096, 8)
    slowest = sum(max(tokens(samples, hand) for hand in hands) for hands in passes)
    assert slowest < 1.05 * tokens(samples, None) / 8
    assert len(passes) <= len(list(micro_batches(samples, 4096))) / 8 + 1
    shared = [[row for row in h if len(samples[row].prompt) > 1] for hs in passes for h in hs]
    assert all(len(rows) == 8 * len({row // 8 for row in rows}) for rows in shared)


def test_one_group_is_cut_so_that_no_rank_idles():
    [hands] = deal([Sample([1, 2], [3] * 50)] * 8, 4096, 4)
    assert list(map(len, hands)) == [2] * 4


@pytest.mark.parametrize(
    ("costs", "sizes"), [([1] * 6, [2, 2, 2]), ([9, 1, 1, 3, 4, 9], [1, 4, 1]), ([5], [0, 1, 0])]
)
def test_runs_follow_one_another_and_are_cut_by_cost(monkeypatch, costs, sizes):
    runs = []
    for rank in range(3):
        monkeypatch.setattr(ranks.world, "size", 3)
        monkeypatch.setattr(ranks.world, "rank", rank)
        runs.append(ranks.my_run(costs))
    assert [i for run in runs for i in run] == list(range(len(costs)))
    assert list(map(len, runs)) == sizes
    for rank in range(6):
        monkeypatch.setattr(ranks.world, "size", 6)
        monkeypatch.setattr(ranks.world, "rank", rank)
        assert ranks.my_run(costs, together=2) == runs[rank // 2]


def test_one_process_does_not_import_the_sharding_engine():
    code = "import sys, ppo; assert not [m for m in sys.modules if 'distributed.tensor' in m]"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=200)
