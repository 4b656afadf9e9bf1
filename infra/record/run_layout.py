"""The names in a run's folder, on disk and at a URL alike."""

from pathlib import Path

LOGS = ("metrics.jsonl", "samples.jsonl")
OUTPUTS = ("checkpoints", "final", "best", "exports")  # a run replaces and deletes in these


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def step_folders(parent: Path) -> list[Path]:
    """The `step-N` folders in `parent`, oldest first."""
    found = [path for path in parent.glob("step-*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: step_of(path.name))
