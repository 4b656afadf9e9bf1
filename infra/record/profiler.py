"""--profile: a Chrome trace of a few training steps."""

from pathlib import Path

import torch

_STEPS = 3


class Profiler:
    def __init__(self, file: Path) -> None:
        self._file, self._left = file, 0
        self._profile: torch.profiler.profile | None = None

    def start(self) -> None:
        profile = torch.profiler.profile()
        profile.start()
        self._profile, self._left = profile, _STEPS

    def end_step(self) -> None:
        self._left -= 1
        if self._left == 0:
            self.stop()

    def stop(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            profile.export_chrome_trace(str(self._file))
