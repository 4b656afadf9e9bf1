"""Random trees of prompts against sequences that run one by one, and what sharing costs."""

import random
from os.path import commonprefix

import pytest
import torch
from probes import assert_same_gradient, gradients
from torch.utils._python_dispatch import TorchDispatchMode
from trees import by_definition, random_prompts, tiny

from data import Sample, micro_batches, pack
from infra.dist.rank_batches import deal


def random_samples(rng):
    samples = []
    for prompt in random_prompts(rng):
        for _ in range(rng.choice([1, 1, 2, 4])):
            response = rng.choices(range(60), k=rng.choice([1, 2, 9, 70, 150]))
            trained = rng.choice([None, [True] + [rng.random() < 0.6 for _ in response[1:]]])
            samples.append(Sample(prompt, response, trained))
    return samples


@pytest.mark.parametrize("seed", range(24))
def test_outputs_and_gradients_equal_those_of_sequences_run_one_by_one(seed):
    rng = random.Random(seed)
    samples, window = random_samples(rng), rng.choice([None, None, 1, 20, 100])
    shared, alone = tiny(window), tiny(window)
    budget, shift = rng.choice([1, 60, 300, 9999]), rng.random() < 0.7
    expected = torch.cat([by_definition(alone, sample, shift) for sample in samples], dim=1)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    for batch in micro_batches(samples, budget, shift=shift):
        out = torch.stack(shared(batch))
        torch.testing.assert_close(out, expected[:, batch.index], atol=1e-4, rtol=0)
        out.backward(upstream[:, batch.index])
    assert_same_gradient(gradients(shared), gradients(alone), 1e-4)


def test_a_batch_holds_each_long_opening_once_in_any_order_of_its_rows():
    for seed in range(100):
        prompts = random_prompts(random.Random(seed))
        own = 0
        for i, prompt in enumerate(prompts):
            common = max((len(commonprefix([prompt, other])) for other in prompts[:i]), default=0)
            own += len(prompt) - common * (common >= 16)
        assert len(pack([Sample(prompt, [0]) for prompt in prompts]).tokens) <= own, seed


@pytest.mark.parametrize("prompt", [500, 2000, 9000])
def test_a_prompt_is_shared_whatever_its_length(prompt):
    samples = [Sample([1] * prompt, [i] * 91) for i in range(16)]
    assert [len(b.tokens) for b in micro_batches(samples, 2048)] == [prompt + 16 * 90]
    assert sum(len(hand) > 0 for hands in deal(samples, 2048, 2) for hand in hands) <= 2


def test_a_batch_passes_its_budget_only_by_what_it_shares_if_that_is_over_half():
    for prompt, sizes in [(1000, [2000] * 3 + [1500]), (1500, [3500, 3000]), (3000, [6000, 3500])]:
        samples = [Sample([1] * prompt, [i] * 501) for i in range(7)]
        assert [len(b.tokens) for b in micro_batches(samples, 2048)] == sizes
    unrelated = [Sample([i] * 1500, [0] * 2) for i in range(3)]
    assert [len(b.tokens) for b in micro_batches(unrelated, 2048)] == [1501] * 3


def test_ranks_count_a_common_opening_once_per_batch():
    samples = [Sample([1] * 400 + [i] * 20, [j] * 21) for i in range(16) for j in range(4)]
    (hands,) = deal(samples, 1200, 2)
    assert [len(pack(samples, rows=hand).tokens) for hand in hands] == [1200, 1200]


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor):
            self.size = max(self.size, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize(("prompt", "response"), [(20, 3000), (2000, 1500)])
def test_sharing_makes_nothing_quadratic(prompt, response):
    samples, sizes = [Sample([1] * prompt, [i] * response) for i in range(2)], []
    for share in (True, False):
        with Largest() as largest:
            tiny()(pack(samples, share=share)).logp.sum().backward()
        sizes.append(largest.size)
    assert sizes[0] <= sizes[1]


def test_cutting_a_rollout_looks_at_each_sample_a_few_times():
    looks = []

    class Watched(Sample):
        @property
        def length(self):
            looks.append(self)
            return super().length

    samples = [Watched([i, i], [0] * 5) for i in range(300)]
    assert len(list(micro_batches(samples, 6))) == 300 and len(looks) <= 3 * 300
