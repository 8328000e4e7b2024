"""Brings each step's micro-batches to one rank, ahead of time.

Each rank measures a share of the coming rows, and the sizes are exchanged. All ranks then form and deal the steps
in the same way, and each loads only the rows that it was dealt.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from conf.errors import BadRow, UserError
from data.batch import Batch, collate, distinct_pictures
from data.dataset import Dataset, Loader, Row
from data.order import Cursor, Place
from data.packing import Pack, Packer
from data.samples import RowSize, Sample
from data.schedule import Schedule, Step
from data.workers import Workers


@dataclass(frozen=True)
class FeedRank:
    """The rank that a feed serves."""

    index: int
    world_size: int
    dp_rank: int
    needs_pixels: bool


@dataclass(frozen=True)
class Feed:
    loader: Loader
    schedule: Schedule
    packer: Packer
    rank: FeedRank
    all_gather_object: Callable[[Any], list[Any]]  # gives every rank's value, in rank order
    workers: int
    rows_at_once: int  # are measured together: about a step's worth

    def steps(self, start: Cursor) -> Iterator[Step]:
        return _timed(self._steps(start))

    def _steps(self, start: Cursor) -> Iterator[Step]:
        # Only this thread exchanges, and workers run a fixed distance ahead, so all ranks keep one order.
        with Workers(self, self.workers) as workers:
            steps = self.schedule.steps(start, lambda source, rows: self._measured(source, rows, workers))
            for step, batches in workers.ahead("load", ((step, self._deal(step)) for step in steps)):
                self.loader.stop_at_bad_rows(step.dropped)
                # Only the rank that decodes a picture learns that it is bad.
                problem = str(batches) if isinstance(batches, BadRow) else None
                has_images = any(size.image_tokens for size in step.sizes)
                if has_images and (first := next(filter(None, self.all_gather_object(problem)), None)):
                    raise BadRow(first)
                if problem:  # of a row that was good when it was measured
                    raise UserError(problem)
                yield step._replace(batches=batches)

    def rows(self, start: Cursor) -> Iterator[Step]:
        """The steps without their batches, for a task that makes its own samples of the rows."""
        measuring = replace(self, loader=replace(self.loader, decodes_early=True))
        with Workers(measuring, self.workers) as workers:
            for step in _timed(self.schedule.steps(start, lambda source, rows: self._measured(source, rows, workers))):
                self.loader.stop_at_bad_rows(step.dropped)
                yield step

    def batches(self, step: Step, samples: Callable[[Any], list[Sample]]) -> list[Batch]:
        """This rank's micro-batches of such samples, which `step.sizes` describe. A group's picture is read once."""
        return [self._batch(pack, with_tower, samples, shares_pictures=True) for pack, with_tower in self._deal(step)]

    def once_through(self, dataset: Dataset) -> "Feed":
        """A feed of other data, in the files' order."""
        schedule = replace(self.schedule, dataset=dataset, epochs=1, seed=None)
        return replace(self, loader=replace(self.loader, dataset=dataset), schedule=schedule)

    def measure(self, rows: list[Row]) -> list[RowSize]:
        return [replace(self.loader.measure(row), row=None) for row in rows]  # all ranks know the rows

    def load(self, packs: list[tuple[Pack, bool]]) -> list[Batch] | BadRow:
        try:
            return [self._batch(pack, with_tower, self.loader.samples) for pack, with_tower in packs]
        except BadRow as error:
            return error

    def _measured(
        self, source: int, rows: Iterator[tuple[Row, Place]], workers: Workers
    ) -> Iterator[tuple[RowSize, Place]]:
        weights, rank, ranks = self.schedule.dataset.weights, self.rank.index, self.rank.world_size
        count = math.ceil(self.rows_at_once * weights[source] / sum(weights))
        groups = iter(lambda: list(itertools.islice(rows, count)), [])
        for group, share in workers.ahead("measure", ((g, [row for row, _ in g[rank::ranks]]) for g in groups)):
            shares = self.all_gather_object(share)
            for index, (row, place) in enumerate(group):
                yield replace(shares[index % ranks][index // ranks], row=row), place

    def _deal(self, step: Step) -> list[tuple[Pack, bool]]:
        if not step.sizes:
            return []
        dealt = self.packer.deal(step.sizes)
        # Ranks that share the tower's weights must all run it, or none. Their last pass reduces its gradients.
        with_tower = [any(size.image_tokens for pack in packs for size in pack) for packs in zip(*dealt, strict=True)]
        with_tower[-1] = any(with_tower) if self.packer.ranks > 1 else with_tower[-1]
        packs = zip(dealt[self.rank.dp_rank], with_tower, strict=True)
        return [(pack, tower and self.rank.needs_pixels) for pack, tower in packs]

    def _batch(
        self, pack: Pack, with_tower: bool, load: Callable[[Any], list[Sample]], shares_pictures: bool = False
    ) -> Batch:
        samples, decoded = [], []
        for size in pack:
            loaded = load(size.row)
            if tuple(len(sample.ids) for sample in loaded) != size.lengths:
                raise UserError(f"{self.schedule.dataset.name} has changed since the run started. Start it again.")
            samples += loaded
            decoded += self.loader.pixels(size.row, loaded) if with_tower and not shares_pictures else []
        images = self.loader.images
        if images and with_tower and shares_pictures:
            decoded = list(map(images.decode, distinct_pictures(samples)))
        pixels = images.pixels(decoded) if images and with_tower else None
        return collate(samples, images, self.packer.packing, pixels, shares_pictures)._replace(
            rows=[size.row for size in pack]
        )


def _timed(steps: Iterator[Step]) -> Iterator[Step]:
    asked = time.perf_counter()
    for step in steps:
        yield step._replace(waited=time.perf_counter() - asked)
        asked = time.perf_counter()
