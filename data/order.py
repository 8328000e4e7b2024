"""The order of the rows, and a position in it. Nothing here knows the number of ranks."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

Seed = tuple[int, ...] | None  # None: in the files' order
Item = TypeVar("Item")


@dataclass(frozen=True)
class Place:
    """A position in one source: `offset` rows of its epoch `epoch` lie behind it."""

    epoch: int = 0
    offset: int = 0
    token: int = 0  # of the next document, where a window ended inside it
    block: tuple[int, ...] = ()  # of a stream: the rows before it, its file's number, and its mark in that file
    drawn: int = 0  # samples, in all epochs


@dataclass(frozen=True)
class Cursor:
    """A position in all the data: `offset` samples of epoch `epoch` lie behind it."""

    epoch: int = 0
    offset: int = 0
    places: tuple[Place, ...] = ()

    def place(self, source: int) -> Place:
        """A cursor without places is at the start, or is from a checkpoint of version 1, which had one source."""
        return self.places[source] if self.places else Place(self.epoch, self.offset)


def shuffled(items: np.ndarray, seed: Seed, *salt: int) -> np.ndarray:
    if seed is not None:
        # RandomState's stream is frozen across NumPy versions. Generator's is not.
        np.random.RandomState([*seed, *salt]).shuffle(items)
    return items


def walk_rows(rows: np.ndarray, start: Place, seed: Seed) -> Iterator[tuple[int, Place]]:
    """Each row and the place after it, epoch after epoch."""
    epoch, first = start.epoch, start.offset
    while True:
        order = shuffled(rows.copy(), seed, epoch)
        for offset in range(first + 1, len(order) + 1):
            yield int(order[offset - 1]), Place(epoch, offset) if offset < len(order) else Place(epoch + 1)
        epoch, first = epoch + 1, 0


def mix(
    sources: Sequence[Iterator[tuple[Item, Place]]], weights: Sequence[float], start: Cursor
) -> Iterator[tuple[Item, Cursor]]:
    """Draw from the source that lags its share most. An epoch ends when each has been through once more."""
    cursor, places = start, [start.place(index) for index in range(len(sources))]
    while True:
        _, index = min(_due(place.drawn, weights, index) for index, place in enumerate(places))
        item, place = next(sources[index])
        places[index] = replace(place, drawn=places[index].drawn + 1)
        epoch = min(place.epoch for place in places)
        cursor = Cursor(epoch, cursor.offset + 1 if epoch == cursor.epoch else 0, tuple(places))
        yield item, cursor


def count_draws(sizes: Sequence[int], weights: Sequence[float], epochs: int) -> int:
    """How many samples `mix` gives in so many epochs, from sources of these sizes."""
    last = max(_due(epochs * size - 1, weights, index) for index, size in enumerate(sizes))
    return sum(
        bisect.bisect_right(range(2**62), last, key=lambda drawn, index=index: _due(drawn, weights, index))  # type: ignore[misc]
        for index in range(len(sizes))
    )


def _due(drawn: int, weights: Sequence[float], index: int) -> tuple[float, int]:
    return (drawn + 0.5) / weights[index], index
