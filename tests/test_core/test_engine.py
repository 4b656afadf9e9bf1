"""The generator under random schedules: against the released loop, and sequences run one by one."""

import random

import pytest
import torch
from trees import by_definition, random_prompts, tiny

from generate import Engine, KVPool, Sampling, generate
from infra.retired.lockstep import KVCache, generate_in_lockstep


def letters(ids):
    return "".join(chr(65 + i) for i in ids)


def random_pool(rng, windows=None):
    """With rounds of several tokens, filled tiles, and too little memory, as on a GPU."""

    class Pool(KVPool):
        ROUND = rng.choice([1, 1, 5])

        def __init__(self, *args):
            super().__init__(*args)
            self.capacity = int(self.capacity * rng.choice([1, 1, 0.5, 0.1]))
            self.tile, self.windows = rng.choice([None, 3]), windows or self.windows

    return Pool


def count_passes(model):
    passes = []
    model.embed_tokens.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    return passes


@pytest.mark.parametrize("seed", range(30))
def test_samples_are_those_of_the_released_loop_whatever_the_schedule(monkeypatch, seed):
    rng = random.Random(seed)
    model, prompts, size = tiny(rng.choice([None, 3, 30])), random_prompts(rng), rng.randint(1, 3)
    filters = rng.choice([{}, {"top_k": 9, "top_p": 0.9}, {"repetition_penalty": 1.4}])
    limit, least = rng.choice([1, 2, 30, 30]), rng.choice([0, 0, 7])
    sampling = Sampling(limit, least, 0.8, stop=("B", "CD"), stop_ids=(5, 6), **filters)
    torch.manual_seed(seed)
    expected = generate_in_lockstep(model, prompts, sampling, size, letters)
    after = torch.get_rng_state()

    model.new_pool = random_pool(rng)
    monkeypatch.setattr(Engine, "HEADROOM", rng.choice([1, 64]))
    torch.manual_seed(seed)
    budget, places = rng.choice([None, 7, 50]), rng.choice([None, 1, 2, 5])
    responses = generate(model, prompts, sampling, size, letters, budget, places)
    assert torch.equal(torch.get_rng_state(), after)
    for got, want in zip(responses, expected, strict=True):
        assert (got.prompt, got.response, got.stopped) == (want.prompt, want.response, want.stopped)
        torch.testing.assert_close(got.output, want.output, atol=1e-4, rtol=0)


def converse(model, prompts, rng, places=None):
    """Rows take inserted tokens after each stop, in an order and after a wait that `rng` picks."""
    torch.manual_seed(0)
    engine = Engine(model, prompts, Sampling(50, stop_ids=tuple(range(8))), 2, None, 20, places)
    paused = []
    while engine.ready or paused:
        if engine.ready and (not paused or rng.random() < 0.6):
            paused += engine.step()
            continue
        row = paused.pop(rng.randrange(len(paused)))
        inserted = [row.index] * ((row.index + len(row.own.tokens)) % 7)
        if len(row.own.tokens) + len(inserted) < 50:
            engine.resume(row, inserted)
        else:
            engine.finish(row)
    assert engine.pool.used == 0
    return engine.responses()


@pytest.mark.parametrize("seed", range(12))
def test_rows_that_pause_and_take_tokens_equal_sequences_run_one_by_one(seed):
    rng, model = random.Random(seed), tiny()
    prompts, windows = random_prompts(rng), rng.choice([[None, None], [4, None], [30, 2]])
    runs = []
    for places in (None, rng.randint(1, 4)):
        model.new_pool = random_pool(rng, windows)
        runs.append(converse(model, prompts, rng, places))
    assert [r.response for r in runs[0]] == [r.response for r in runs[1]]
    assert any(r.trained for r in runs[0])
    for r in runs[0] + runs[1]:
        expected = by_definition(model, r, windows=windows)
        torch.testing.assert_close(torch.stack(r.output), expected, atol=1e-4, rtol=0)


def test_no_token_is_computed_twice_and_no_pass_is_over_the_budget():
    model, opening = tiny(), [9] * 40
    passes, prompts = count_passes(model), [opening + [i] * 10 for i in range(5)]
    responses = converse(model, prompts, random.Random(0), places=3)
    assert sum(passes) == 40 + 5 * 10 + sum(len(r.response) - 1 for r in responses)
    assert max(passes) == 20


def test_a_waiting_row_takes_the_first_place_that_is_free_and_memory_follows_the_tokens():
    model, running = tiny(), []
    torch.manual_seed(0)
    engine = Engine(model, [[i, i] for i in range(60)], Sampling(999, stop_ids=(0, 1, 2)), places=8)
    most, passes = 0, count_passes(model)
    while engine.ready:
        ended = engine.step()
        running += [len(engine.running) + len(ended)] * bool(engine.waiting)
        most = max(most, engine.pool.used)
        for row in ended:
            engine.finish(row)
    assert set(running) == {8} and engine.pool.size <= 1 + most * 5 // 4 + 1
    lengths = [r.length for r in engine.responses()]
    assert len(passes) < sum(lengths) / 8 + max(lengths)  # prompts have no passes of their own


@pytest.mark.parametrize("seed", range(10))
def test_it_stops_at_enough_groups_and_takes_the_rest_up_under_new_weights(seed):
    rng, old, new = random.Random(seed), tiny(), tiny()
    with torch.no_grad():
        new.layers[0].mlp.up_proj.weight.neg_()
    old.new_pool, new.new_pool = random_pool(rng), random_pool(rng)
    prompts = [*random_prompts(rng), [1, 2], [3], [4, 5]]
    call = prompts, Sampling(80, stop_ids=(0, 1, 2)), 2, None, 20, rng.choice([None, 3])
    torch.manual_seed(seed)
    whole = generate(old, *call)
    torch.manual_seed(seed)
    begun = generate(old, *call, enough=1)
    done = [a.finished and b.finished for a, b in zip(begun[::2], begun[1::2], strict=True)]
    assert any(done) and not all(done)
    for part, full in zip(begun, whole, strict=True):
        assert part.response == full.response[: part.length]
        assert part.finished == (part.response == full.response)

    for part, r in zip(begun, generate(new, *call, begun=begun), strict=True):
        assert r.finished and r.response[: part.length] == part.response
        assert (r.length == part.length) == part.finished
        expected = by_definition(new, r)
        expected[:, : part.length] = by_definition(old, r)[:, : part.length]
        torch.testing.assert_close(torch.stack(r.output), expected, atol=1e-4, rtol=0)


def test_a_small_pool_is_not_overfilled():
    class Small(KVPool):
        def __init__(self, model, tokens, rows):
            super().__init__(model, 150, rows)
            pools.append(self)

    model, pools = tiny(), []
    model.new_pool = Small
    responses = generate(model, [[1, 2, 3]], Sampling(100), 6)
    assert [r.length for r in responses] == [100] * 6 and pools[0].size <= 151


def test_rows_that_must_wait_again_free_their_prompts():
    model, prompts = tiny(), [[i] * 50 for i in range(4)]
    engine = Engine(model, prompts, Sampling(100))
    engine.pool.capacity, engine.HEADROOM = 210, 1
    while engine.ready:
        for row in engine.step():
            engine.finish(row)
    assert engine.pool.size <= 211


def test_begun_rows_go_first_wherever_their_prompts_stand_in_the_tree():
    model, prompts = tiny(), [[7] * 20 + [i] for i in (9, 8, 1, 2)]
    begun = generate(model, prompts[:2], Sampling(3), enough=0)
    responses = generate(model, prompts, Sampling(3), places=1, enough=1, begun=begun)
    assert [r.finished for r in responses] == [True, False, False, False]


def test_inserted_tokens_are_penalised_too():
    sampling = Sampling(99, temperature=0, repetition_penalty=50.0, stop_ids=tuple(range(60)))
    engine = Engine(tiny(), [[1, 2]], sampling)
    (row,) = engine.step()
    engine.resume(row, list(range(10, 60)))
    engine.step()
    (alone,) = generate(tiny(), [[1, 2, *row.own.tokens[:-1]]], sampling)
    assert row.own.tokens[-1] == alone.response[0] < 10


def test_a_cache_that_an_older_program_plugs_in_is_used():
    class Silent(KVCache):
        def decode(self, layer, q, k, v):
            return 0 * super().decode(layer, q, k, v)

    model, greedy = tiny(), Sampling(20, temperature=0)
    (before,) = generate(model, [[1, 2]], greedy)
    model.new_cache = Silent
    (after,) = generate(model, [[1, 2]], greedy)
    assert before.output.logp[0] == pytest.approx(after.output.logp[0].item(), abs=1e-5)
    assert not torch.allclose(before.output.logp[1:], after.output.logp[1:], atol=1e-3)
