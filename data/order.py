"""Which rows make up each step. Nothing here knows the number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cursor:
    """A position in the data: `offset` rows of epoch `epoch` lie behind it."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Window:
    """One step's rows, and where the data stands once they are consumed."""

    rows: list[int]
    epoch: int
    after: Cursor


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    epochs: int | None  # None: without end
    shuffle_seed: int | None  # None: in the file's order

    def windows(self, start: Cursor) -> Iterator[Window]:
        epoch, first = start.epoch, start.offset
        while self.epochs is None or epoch < self.epochs:
            order = np.arange(self.rows)
            if self.shuffle_seed is not None:
                # RandomState's stream is frozen across NumPy versions. Generator's is not.
                np.random.RandomState([self.shuffle_seed, epoch]).shuffle(order)
            for offset in range(first, self.rows, self.batch_size):
                end = offset + self.batch_size
                after = Cursor(epoch, end) if end < self.rows else Cursor(epoch + 1, 0)
                yield Window(order[offset:end].tolist(), epoch, after)
            epoch, first = epoch + 1, 0
