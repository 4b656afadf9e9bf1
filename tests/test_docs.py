"""The commands in the tables of recipes are ones that the scripts accept."""

import re

import pytest
from scripts import ROOT, run, steps

RECIPES = re.findall(r"`python (grpo|dpo)\.py ([^`]+)`", (ROOT / "docs/algorithms.md").read_text())


def test_each_paper_has_a_recipe():
    assert [script for script, _ in RECIPES] == ["grpo"] * 6 + ["dpo"] * 5


@pytest.mark.parametrize(("script", "options"), RECIPES)
def test_a_recipe_trains_a_step(script, options, tiny_lm, tmp_path):
    reward = tmp_path / "varied.py"
    reward.write_text("def reward(completion_ids, **_):\n    return [i[0] for i in completion_ids]")
    scoring = ["--reward", reward] if script == "grpo" else []
    small = "--steps 1 --max-rows 8 --max-eval-rows 1 --out-dir", tmp_path / "out"
    run(script, options, "--model", tiny_lm, *scoring, *small)
    assert steps(tmp_path / "out")[0]["grad_norm"] > 0
