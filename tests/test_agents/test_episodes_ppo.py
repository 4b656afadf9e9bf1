"""ppo.py on episodes, against the naive PPO that test_ppo.py has."""

import pytest
from agents import CODE, stretches
from launcher import torchrun
from scripts import run, steps
from test_scripts.test_ppo import STOP, Naive, files, samples, settings, spelled  # noqa: F401


class NaiveEpisodes(Naive):
    """It sees the whole token sequence, and works out each turn's pay from its ids."""

    def __init__(self, flags):
        super().__init__(flags)
        self.process = True  # so that `step_rewards` is asked
        for trunk in self.policy.model, self.trunk:  # the pad token ends our turns, and is trained
            trunk.embed_tokens.padding_idx = None

    def read(self, model, s):
        return [x[s["trained"]] for x in super().read(model, s)]

    def values(self, s):
        return super().values(s)[s["trained"]]

    def step_rewards(self, s):
        rewards = []
        for turn in stretches(s, True):
            pay = turn.count(ord("a")) / 2 - 0.25 if turn[-1] == STOP else 0
            rewards += [0] * (len(turn) - 1) + [pay]
        return rewards

    def score(self, s):
        finished = sum(turn[-1] == STOP for turn in stretches(s, True))
        assert s["reward"] == pytest.approx(finished / 4 + sum(self.step_rewards(s)))
        return finished / 4 if s["ending"] == "done" else self.f["no_stop_penalty"]


@pytest.mark.parametrize(
    "ranks, budget, critic", [(1, 1, "shared"), (1, 2048, "policy"), (2, 150, "shared")]
)
def test_ppo_equals_the_naive_one_with_rewards_per_turn(ranks, budget, critic, files, tmp_path):  # noqa: F811
    (tmp_path / "mine.py").write_text(CODE)
    own = {"env": f"{tmp_path}/mine.py:Parrot", "reward": None, "max_new_tokens": 70, "lr": 0.01}
    own |= {"group_size": 5, "gamma": 0.9, "no_stop_penalty": -1.0, "normalize_reward": True}
    flags = settings(files, micro_batch_tokens=budget, critic=critic, **own)
    words = "ppo", *spelled(flags), "--out-dir", tmp_path / "run"
    torchrun(ranks, *words).succeeded() if ranks > 1 else run(*words)
    NaiveEpisodes(flags).check(tmp_path / "run")
    assert {"done", "no_room"} <= {sample["ending"] for sample in samples(tmp_path / "run")}
    assert all(line["turns"] > 1.2 for line in steps(tmp_path / "run"))
