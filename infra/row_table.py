"""Numbers that are computed once per row of a data set, such as a reference model's."""

import hashlib
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from data import Example
from infra.dist import ranks
from infra.errors import notify, require
from infra.inputs import Setup
from infra.run import Run
from infra.storage import atomic
from infra.storage.files import cache_folder

_SAVE_SECONDS = 180  # of a pass up front: the most that a kill can cost
_Batches = Iterator[tuple[list[Example], bool]]  # rows, and whether they are held out


class RowTable:
    """`width` numbers for each row. Give `table` to `run.resumable`."""

    def __init__(self, setup: Setup, run: Run, width: int) -> None:
        require(
            not setup.train.augmented,
            "the task's augment() changes rows at every read, so their reference "
            "log-probabilities cannot be kept; have its rows() list the variants instead",
        )
        self._setup, self._run = setup, run
        # A line per training row, then per held-out row; NaN until it is known.
        self.table = torch.full((len(setup.train) + len(setup.held_out), width), torch.nan)
        self._ahead: Tensor | None = None

    def _lines(self, rows: list[Example], held_out: bool) -> list[int]:
        return [row.index + held_out * len(self._setup.train) for row in rows]

    def missing(self, rows: list[Example], held_out: bool) -> list[Example]:
        """Those whose numbers are not known yet."""
        self._run.check_signals()
        lines = torch.tensor(self._lines(rows, held_out))
        if self._ahead is not None:  # resuming overwrites `table`, perhaps with gaps
            gaps = lines[self.table[lines].isnan().any(dim=1)]
            self.table.data[gaps] = self._ahead[gaps]
        return list(itertools.compress(rows, self.table[lines].isnan().any(dim=1)))

    def write(self, rows: list[Example], held_out: bool, values: Tensor) -> None:
        """In one write, which a signal cannot split, and one value for a row that came twice."""
        # Through `data`, so as not to count as a change: a filled gap may be saved at any moment.
        known = dict(zip(self._lines(rows, held_out), values.view(len(rows), -1), strict=True))
        self.table.data[list(known)] = torch.stack(list(known.values())).cpu()

    def read(self, rows: list[Example], held_out: bool) -> Tensor:
        """[rows, width]"""
        return self.table[self._lines(rows, held_out)].to(self._setup.compute.torch_device)

    @contextmanager
    def filling(self, ref_model: str | None, cache_dir: str | None) -> Iterator[_Batches | None]:
        """Every batch, to fill the table from `ref_model` up front; None if it is on disk already.

        What the block writes is kept on disk, even if it is interrupted.
        """
        setup = self._setup
        with self._run.setup():
            setup.check_reference(ref_model)
            key = repr((sorted(setup.fingerprints.items()), setup.compute.torch_dtype))
            name = f"reference-{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
            file = cache_folder(cache_dir) / name
            self.table.copy_(ranks.first(self._read, file))  # other nodes may have other caches
            if self.table.isnan().any():
                try:
                    yield self._batches(file)
                finally:
                    setup.has_dropped_model = True
                    self._save(file)
            else:
                notify(f"Reference log-probabilities come from {file}.")
                yield None
        self._ahead = self.table.clone()

    def _batches(self, file: Path) -> _Batches:
        setup, saved_at = self._setup, time.monotonic()
        train = ((rows, False) for rows in (setup.first_epoch() if setup.steps else ()))
        for batch in itertools.chain(train, ((rows, True) for rows in setup.held_out_batches())):
            yield batch
            if time.monotonic() - saved_at >= _SAVE_SECONDS:
                self._save(file)
                saved_at = time.monotonic()

    def _read(self, file: Path) -> Tensor:
        with suppress(OSError, SafetensorError, KeyError, RuntimeError):  # none yet, or damaged
            self.table.copy_(load(file.read_bytes())["logp"])
        return self.table

    def _save(self, file: Path) -> None:
        if ranks.world.rank > 0:
            return
        try:
            with atomic.replacing(file) as scratch:
                scratch.write_bytes(save({"logp": self.table}))
        except OSError as error:
            notify(f"Reference log-probabilities are not cached: {error}")
