"""The order in which a run sees its rows: a function of the seed and the position alone."""

import math
import random
from fractions import Fraction
from itertools import groupby

import numpy as np

from data import Example, Sample
from infra.rows.dataset import Dataset
from infra.text.tokenizer import Tokenizer

_PREVIEW_CHARS = 600  # per stretch of trained or untrained text


class Loader:
    """An endless stream of batches. An epoch is `len(dataset)` rows, in a fresh order.

    Batches run across epochs and are full, but for the one that completes `epochs`.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        seed: int,
        shuffle: bool = True,
        epochs: int | None = None,
    ) -> None:
        assert len(dataset) > 0 and batch_size > 0
        self._dataset, self._batch_size = dataset, batch_size
        self._seed, self._shuffle = seed % 2**64, shuffle
        self._end = None if epochs is None else epochs * len(dataset)
        self._position = 0  # rows given out so far
        self._epoch, self._order = -1, np.empty(0, np.int64)

    @property
    def steps(self) -> int:
        """The number of batches in `epochs`."""
        assert self._end is not None, "only a loader with `epochs` has a number of steps"
        return math.ceil(self._end / self._batch_size)

    def next(self) -> list[Example]:
        start, stop = self._position, self._position + self._batch_size
        if self._end is not None and start < self._end:
            stop = min(stop, self._end)
        batch = [self._read(position) for position in range(start, stop)]
        self._position = stop
        return batch

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]

    def _read(self, position: int) -> Example:
        epoch, offset = divmod(position, len(self._dataset))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._epoch_order(epoch)
        rng = random.Random(f"{self._seed} {position}")
        return self._dataset.read(int(self._order[offset]), rng)

    def _epoch_order(self, epoch: int) -> np.ndarray:
        total, weights = len(self._dataset), self._dataset.weights
        sizes, weights = (self._dataset.sizes, weights) if weights else ((total,), (1.0,))
        starts, stops = _apportion(epoch * total, weights), _apportion((epoch + 1) * total, weights)
        rows, times = [], []
        for source, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            if stop > start:
                rows.append(sum(sizes[:source]) + self._cycle(source, sizes[source], start, stop))
                # Spread evenly over the epoch, so that every batch is close to the weights.
                times.append((np.arange(stop - start) + 0.5) / (stop - start))
        return np.concatenate(rows)[np.concatenate(times).argsort(kind="stable")]

    def _cycle(self, source: int, size: int, start: int, stop: int) -> np.ndarray:
        """Draws `start` to `stop` of a source, which goes through all of its rows in each lap."""
        if not self._shuffle:
            return np.arange(start, stop) % size
        laps = range(start // size, math.ceil(stop / size))
        orders = [np.random.default_rng([source, n, self._seed]).permutation(size) for n in laps]
        return np.concatenate(orders)[start % size :][: stop - start]


def _apportion(total: int, weights: tuple[float, ...]) -> list[int]:
    """Each source's part of the first `total` draws. No part shrinks as `total` grows."""
    exact = [Fraction(weight) for weight in weights]
    parts = []
    for i, weight in enumerate(exact):
        parts.append(math.floor(total * weight / sum(exact[i:]) + Fraction(1, 2)))
        total -= parts[-1]
    return parts


def preview(example: Example, tokenizer: Tokenizer) -> str:
    """The example as the model sees it, with trained tokens between ⟦ and ⟧."""
    if not example.samples:
        return _elide(tokenizer.decode(example.prompt, skip_special=False))

    def show(*samples: Sample) -> str:
        texts = [_marked(p, example.step_ends, tokenizer) for s in samples for p in s.parts]
        numbered = (f"sample {n} of {len(texts)}:\n{text}" for n, text in enumerate(texts, 1))
        return "\n".join(numbered if len(texts) > 1 else texts)

    first, *others = example.samples
    if len(others) == 1 and (example.labels or first.prompt == others[0].prompt):
        return f"chosen:\n{show(first)}\nrejected:\n{show(*others)}"
    if example.labels:
        return f"{show(first)}\nlabels: {' '.join(f'{label:g}' for label in example.labels)}"
    return show(first, *others)


def _marked(sample: Sample, step_ends: list[int], tokenizer: Tokenizer) -> str:
    ids = sample.prompt + sample.response
    trained = sample.trained or [True] * len(sample.response)
    marks = [(False, 0)] * len(sample.prompt)
    marks += [(on, sum(end <= t for end in step_ends)) for t, on in enumerate(trained)]
    text = tokenizer.decode(ids, skip_special=False)
    pieces, tokens, start = [], 0, 0
    for (on, _), run in groupby(marks):
        tokens += len(list(run))
        # Decode from the start: a piece decoded alone can lose its leading space.
        stop = len(tokenizer.decode(ids[:tokens], skip_special=False))
        piece, start = _elide(text[start:stop]), stop
        pieces.append(f"⟦{piece}⟧" if on else piece)
    return "".join(pieces)


def _elide(text: str) -> str:
    if len(text) <= _PREVIEW_CHARS:
        return text
    kept = _PREVIEW_CHARS // 3
    return f"{text[:kept]} [… {len(text) - 2 * kept:,} characters …] {text[-kept:]}"
