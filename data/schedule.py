"""Which rows make up each step: the sources' orders, their mixture, the windows and the steps' size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from data.dataset import Dataset, Row
from data.order import Cursor, Place, count_draws, mix
from data.samples import RowSize
from data.steps import Step, StepSize, Windows, row_units

Measure = Callable[[int, Iterator[tuple[Row, Place]]], Iterator[tuple[RowSize, Place]]]  # one source's rows


@dataclass(frozen=True)
class Schedule:
    dataset: Dataset
    size: StepSize
    windows: Windows | None
    epochs: int | None  # None: without end
    seed: int | None  # None: in the files' order

    def steps(self, start: Cursor, measure: Measure) -> Iterator[Step]:
        sources = []
        for index in range(len(self.dataset.sources)):
            sizes = measure(index, self._rows(index, start.place(index)))
            sources.append(self.windows.cut(sizes, start.place(index)) if self.windows else row_units(sizes))
        return self.size.cut(mix(sources, self.dataset.weights, start), start, self.epochs)

    def count_steps(self, samples: Sequence[int], samples_a_step: int) -> int:
        """From each source's number of samples."""
        assert self.epochs is not None
        ends = [0, *(count_draws(samples, self.dataset.weights, epoch + 1) for epoch in range(self.epochs))]
        return sum(math.ceil((end - start) / samples_a_step) for start, end in itertools.pairwise(ends))

    def _rows(self, source: int, place: Place) -> Iterator[tuple[Row, Place]]:
        seed = None if self.seed is None else (self.seed, source) if source else (self.seed,)
        for key, after in self.dataset.sources[source].walk(place, seed):
            yield Row(source, key, place.epoch), after
            place = after
