"""DPO's reference pass, from when it was not in the script."""

from typing import Any

import torch
from torch import Tensor

from data import Example
from infra.dist.rank_batches import collect, micro_batches
from infra.inputs import Setup
from infra.row_table import RowTable
from infra.run import Run
from infra.stats import phase


class ReferenceLogps(RowTable):
    def __init__(self, args: Any, inputs: Setup, run: Run) -> None:
        super().__init__(inputs, run, width=2)
        name = getattr(args, "ref_model", None)
        if not getattr(args, "precompute_ref", False):
            self._model = inputs.load_reference(name)
            return
        with self.filling(name, args.data.cache_dir) as batches:
            if batches:
                self._model = inputs.load_reference(name)
                for pairs, held_out in batches:
                    self(pairs, held_out)
                del self._model

    @torch.no_grad()
    def __call__(self, pairs: list[Example], held_out: bool = False) -> Tensor:
        if new := self.missing(pairs, held_out):
            samples = [sample for pair in new for sample in pair.samples]
            budget = self._setup.compute.micro_batch_tokens
            with phase("reference"):
                batches = micro_batches(samples, budget, self._model.device, together=2)
                logp = collect([(b.rows, b.sum(self._model(b).logp)) for b in batches])
            self.write(new, held_out, logp)
        return self.read(pairs, held_out)
