"""--tracker: send the metrics to W&B and TensorBoard. A tracker's failure never ends a run."""

import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from infra.errors import UsageError, notify
from infra.storage.urls import HIDDEN, redact


class Trackers:
    def __init__(self, names: Sequence[str]) -> None:
        for name in names:
            if importlib.util.find_spec(name) is None:
                raise UsageError(f"--tracker {name} is not installed; run pip install {name}")
        self._trackers: dict[str, _Wandb | _TensorBoard] = {
            name: _Wandb() if name == "wandb" else _TensorBoard() for name in names
        }

    def start(self, folder: Path, name: str, run_id: str, flags: dict, step: int) -> None:
        self._each(lambda tracker: tracker.start(folder, name, run_id, flags, step))

    def log(self, line: dict[str, Any]) -> None:
        self._each(lambda tracker: tracker.log(line["step"], _numbers(line)))

    def close(self, failed: bool = False) -> None:
        """Only the first call counts."""
        self._each(lambda tracker: tracker.close(failed))
        self._trackers = {}

    def _each(self, call: Callable[["_Wandb | _TensorBoard"], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._trackers[name]
                notify(
                    f"{name} failed ({error}); the run goes on, with metrics.jsonl as its record."
                )


def _numbers(line: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in line.items() if value is not None and name != "step"}


class _Wandb:
    def start(self, folder: Path, name: str, run_id: str, flags: dict, step: int) -> None:
        import wandb

        run_id = os.environ.get("WANDB_RUN_ID") or hashlib.sha256(run_id.encode()).hexdigest()[:16]
        argv, sys.argv = sys.argv, redact(sys.argv, HIDDEN)  # W&B records the command too
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "plainrlhf"),
                name=flags.get("run_name") or os.environ.get("WANDB_NAME") or name,
                id=run_id,
                resume="allow",
                dir=os.environ.get("WANDB_DIR", folder.absolute()),
                config=flags,
            )
        finally:
            sys.argv = argv
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self.run.log({"step": step} | numbers)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class _TensorBoard:
    def start(self, folder: Path, name: str, run_id: str, flags: dict, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hide what was logged after the checkpoint. That can include its own step's evaluation,
        # and only whole steps can be hidden, so what the log kept of that step is sent again.
        self.writer = SummaryWriter(str(folder / "tensorboard" / name), purge_step=step)
        if (folder / "metrics.jsonl").exists():
            with (folder / "metrics.jsonl").open(encoding="utf-8") as file:
                for line in map(json.loads, file):
                    if line["step"] == step:
                        self.log(step, _numbers(line))

    def log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()
