import json
import random
from collections import Counter

import pytest
from tiny import IM_END, make_tokenizer

from data import Example, Sample
from infra.rows.loader import Loader, preview
from infra.text.tokenizer import load_tokenizer


class Rows:
    """A data set whose rows are their index and one draw of the augmentation's RNG."""

    def __init__(self, *sizes, weights=()):
        self.sizes, self.weights = sizes, weights

    def __len__(self):
        return sum(self.sizes)

    def read(self, index, rng):
        return Example(index, {"noise": rng.random()}, [0])


def stream(loader, steps):
    return [example.index for _ in range(steps) for example in loader.next()]


def test_each_epoch_is_a_fresh_seeded_permutation():
    rows = stream(Loader(Rows(4, 6), 4, seed=0), 5)
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert list(range(10)) != rows[:10] != rows[10:]
    assert rows == stream(Loader(Rows(4, 6), 5, seed=0), 4)
    assert rows != stream(Loader(Rows(4, 6), 4, seed=-1), 5)


def test_without_shuffle_rows_come_in_order_and_batches_stay_full():
    assert stream(Loader(Rows(1, 2), 4, seed=0, shuffle=False), 2) == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    "rows, steps, sizes", [(5, 3, [4, 4, 2, 4, 4]), (6, 3, [4] * 5), (1, 1, [2, 4])]
)
def test_only_the_batch_that_completes_the_epochs_is_short(rows, steps, sizes):
    loader = Loader(Rows(rows), 4, seed=0, epochs=2)
    assert (loader.steps, [len(loader.next()) for _ in sizes]) == (steps, sizes)


@pytest.mark.parametrize("weights", [(), (1, 2)])
@pytest.mark.parametrize("stop", range(9))
def test_resuming_at_any_step_continues_the_same_rows_and_augmentation(weights, stop):
    whole, first, second = (Loader(Rows(5, 3, weights=weights), 2, 7, epochs=2) for _ in range(3))
    batches = [first.next() for _ in range(stop)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert batches + [second.next() for _ in range(stop, 10)] == [whole.next() for _ in range(10)]


def test_each_read_has_its_own_randomness_and_leaves_the_global_rng_alone():
    before = random.getstate()
    noise = {e.row["noise"] for seed in (0, 1) for e in Loader(Rows(2), 6, seed).next()}
    assert len(noise) == 12 and random.getstate() == before


def test_a_mixture_follows_its_weights_while_each_source_cycles():
    loader = Loader(Rows(3, 37, weights=(3, 1)), 8, seed=0)
    batches = [stream(loader, 1) for _ in range(37)]
    assert all(sum(index < 3 for index in batch) == 6 for batch in batches)
    for own in (range(3), range(3, 40)):
        drawn = [index for batch in batches for index in batch if index in own]
        laps = [drawn[i : i + len(own)] for i in range(0, len(drawn), len(own))]
        assert all(sorted(lap) == list(own) for lap in laps) and laps.count(laps[0]) < len(laps)


def test_a_weight_too_small_for_one_epoch_is_still_met():
    rows = stream(Loader(Rows(1, 1, 1, weights=(0.7, 0.01, 0.29)), 100, seed=0), 3)
    assert Counter(rows) == {0: 210, 1: 3, 2: 87}


def test_preview_marks_what_is_trained(tmp_path):
    tokenizer = load_tokenizer(str(make_tokenizer(tmp_path)))
    prompt = [*b"q", IM_END]

    def show(*samples, **fields):
        return preview(
            Example(0, {}, prompt, [Sample(prompt, *s) for s in samples], **fields), tokenizer
        )

    assert show() == "q<|im_end|>"
    assert show(([*b"aub"], [True, False, True])) == "q<|im_end|>⟦a⟧u⟦b⟧"
    assert show(([*b"a"],), ([*b"b"],)) == "chosen:\nq<|im_end|>⟦a⟧\nrejected:\nq<|im_end|>⟦b⟧"
    assert show(([*b"abc"],), labels=[1, 0], step_ends=[2, 3]).endswith("⟦ab⟧⟦c⟧\nlabels: 1 0")
    long = show(([*b"a" * 500, *b"b" * 500],))
    assert long == f"q<|im_end|>⟦{'a' * 200} [… 600 characters …] {'b' * 200}⟧"
