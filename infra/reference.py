"""A frozen model's log-probability of each response in a data set, computed once per row."""

import gc
import hashlib
import itertools
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from data import Example
from infra.dist import ranks
from infra.dist.rank_batches import collect, micro_batches
from infra.errors import notify, require
from infra.inputs import Inputs
from infra.run import Run
from infra.stats import phase
from infra.storage import atomic
from infra.storage.files import cache_folder
from model import Transformer

_SAVE_SECONDS = 180  # of a pass up front: the most that a kill can cost


class ReferenceLogps:
    """Reads `ref_model`, `precompute_ref`, `data` and `compute` from a script's `Args`."""

    def __init__(self, args: Any, inputs: Inputs, run: Run) -> None:
        require(
            not inputs.train.augmented,
            "the task's augment() changes rows at every read, so their reference "
            "log-probabilities cannot be kept; have its rows() list the variants instead",
        )
        self._inputs, self._run, self._name = inputs, run, args.ref_model
        # A line per training row, then per held-out row; NaN until it is known.
        self.table = torch.full((len(inputs.train) + len(inputs.held_out), 2), torch.nan)
        self._model: Transformer | None = None
        if args.precompute_ref:
            with run.setup():
                self._precompute(args.data.cache_dir)
            # Resuming overwrites `table`, perhaps with the gaps of a run without this flag.
            self._precomputed = self.table.clone()
        else:
            self._model = inputs.load_reference(self._name)

    @torch.no_grad()
    def __call__(self, pairs: list[Example], held_out: bool = False) -> Tensor:
        """The summed log-probabilities of each pair's responses: [P, 2]."""
        self._run.check_signals()
        lines = torch.tensor([pair.index for pair in pairs]) + held_out * len(self._inputs.train)
        new = self.table[lines].isnan().any(dim=1)
        if self._model is None:
            self.table[lines[new]] = self._precomputed[lines[new]]
        elif new.any():
            samples = [s for i in new.nonzero()[:, 0] for s in pairs[i].samples]
            budget, device = self._inputs.compute.micro_batch_tokens, self._model.device
            with phase("reference"):
                # Packed as the policy's pass is, so that equal models give a margin of exactly 0.
                batches = micro_batches(samples, budget, device, together=2)
                logp = collect([(b.rows, b.sum(self._model(b).logp)) for b in batches])
            # One write, which a signal cannot split, and one value for a row that came twice.
            known = dict(zip(lines[new].tolist(), logp.view(-1, 2), strict=True))
            self.table[list(known)] = torch.stack(list(known.values()))
        return self.table[lines].to(self._inputs.compute.torch_device)

    def _precompute(self, cache_dir: str | None) -> None:
        inputs = self._inputs
        inputs.check_reference(self._name)
        key = repr((sorted(inputs.fingerprints.items()), inputs.compute.torch_dtype))
        name = f"reference-{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
        file = cache_folder(cache_dir) / name
        self.table.copy_(ranks.first(self._read, file))  # other nodes may have other caches
        if not self.table.isnan().any():
            notify(f"Reference log-probabilities come from {file}.")
            return

        self._model = inputs.load_reference(self._name)
        train = ((pairs, False) for pairs in (inputs.first_epoch() if inputs.steps else ()))
        held = ((pairs, True) for pairs in inputs.held_out_batches())
        saved_at = time.monotonic()
        try:
            for pairs, held_out in itertools.chain(train, held):
                self(pairs, held_out)
                if time.monotonic() - saved_at >= _SAVE_SECONDS:
                    self._save(file)
                    saved_at = time.monotonic()
        finally:  # an interrupted pass keeps what it has
            self._model = None
            gc.collect()  # a sharded, compiled or recomputing model refers to itself
            self._save(file)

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
