"""--patience: which evaluation was the best, its model in best/, and when to give up."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from infra.dist import ranks
from infra.record.run_layout import step_folders, step_name
from infra.storage import atomic


class EarlyStopping:
    def __init__(self, run_folder: Path, patience: int, min_delta: float) -> None:
        self._folder, self._patience, self._min_delta = run_folder / "best", patience, min_delta
        self.best: float | None = None  # higher is better
        self.best_step = 0
        self.since_best = 0  # evaluations
        self.saved_best_step = 0  # as the newest checkpoint has it: resuming needs that model

    @property
    def out_of_patience(self) -> bool:
        return 0 < self._patience <= self.since_best

    def best_model(self) -> Path | None:
        folder = self._folder / step_name(self.best_step)
        return folder if self.best is not None and folder.exists() else None

    def judge(self, step: int, numbers: dict[str, Any], export: Callable[[Path], None]) -> None:
        """Take an evaluation's reward, or else its loss, and export the model if it is the best."""
        if not self._patience:
            return
        value, loss = numbers.get("reward"), numbers.get("loss")
        if value is None and loss is not None:
            value = -loss
        self.since_best += 1
        if value is not None and (self.best is None or value > self.best + self._min_delta):
            self.best, self.best_step, self.since_best = value, step, 0
            export(self._folder / step_name(step))
            ranks.first(self._remove_worse)

    def _remove_worse(self) -> None:
        for folder in step_folders(self._folder):
            if folder.name not in (step_name(self.best_step), step_name(self.saved_best_step)):
                atomic.remove(folder)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "since_best": self.since_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.since_best = state["best"], state["since_best"]
        self.best_step = self.saved_best_step = state["best_step"]
