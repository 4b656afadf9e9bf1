"""Rows with no prompt, for an environment whose `reset` writes it. The default with --env."""


def rows(split: str) -> list[dict]:
    """`reset(self, seed, **row)` can draw its problem from the seed, so that a group shares it."""
    return [{"seed": seed} for seed in (range(64) if split == "eval" else range(64, 1088))]
