"""Brings each step's micro-batches to one rank, ahead of time.

Each rank measures a share of a step's rows, and the sizes are exchanged. All ranks then deal the step
in the same way, and each loads only the rows that it was dealt.
"""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch.utils.data import DataLoader, Dataset

from conf.errors import UserError
from data.batch import Batch, collate
from data.conversation import Conversation
from data.images import ImageEncoder, decode_picture
from data.order import Cursor, Order, Window
from data.packing import Pack, Packer
from data.samples import RowSize, Sample
from data.store import RowStore


class Step(NamedTuple):
    window: Window
    sizes: list[RowSize]  # of the whole step's rows, on every rank alike
    dropped: list[RowSize]  # the rows that the length limit left without a label
    batches: list[Batch]  # this rank's; none where every row was dropped

    @property
    def tokens(self) -> int:
        return sum(size.tokens for size in self.sizes)

    @property
    def labels(self) -> int:
        return sum(size.labels for size in self.sizes)


@dataclass(frozen=True)
class Reader:
    """The rank that a feed serves."""

    rank: int
    world_size: int
    dp_rank: int
    needs_pixels: bool
    pin_memory: bool


@dataclass(frozen=True)
class Feed:
    store: RowStore
    encode: Callable[[Conversation], list[Sample]]
    images: ImageEncoder | None
    order: Order
    packer: Packer
    reader: Reader
    exchange: Callable[[Any], list[Any]]  # gives every rank's value, in rank order
    workers: int

    def steps(self, start: Cursor) -> Iterator[Step]:
        # Only this thread exchanges, and each loader runs a fixed distance ahead, so all ranks keep one order.
        measured = self._in_workers(self.measure, self.order.windows(start), pin_memory=False)
        steps = (self._join(window, share) for window, share in measured)
        return self._in_workers(self.load, steps, self.reader.pin_memory)

    def measure(self, window: Window) -> tuple[Window, list[RowSize]]:
        rows = window.rows[self.reader.rank :: self.reader.world_size]
        return window, [RowSize.of(row, self.samples(row)) for row in rows]

    def load(self, step: Step) -> Step:
        if not step.sizes:
            return step
        dealt = self.packer.deal(step.sizes)
        # Ranks that share the tower's weights must all run it, or none. Their last pass reduces its gradients.
        with_tower = [any(size.image_tokens for pack in packs for size in pack) for packs in zip(*dealt, strict=True)]
        with_tower[-1] = any(with_tower) if self.packer.ranks > 1 else with_tower[-1]
        packs = zip(dealt[self.reader.dp_rank], with_tower, strict=True)
        return step._replace(batches=[self._batch(pack, tower and self.reader.needs_pixels) for pack, tower in packs])

    def samples(self, row: int) -> list[Sample]:
        with self.store.blame(row):
            return self.encode(self.store[row])

    def _join(self, window: Window, share: list[RowSize]) -> Step:
        by_row = {size.row: size for sizes in self.exchange(share) for size in sizes}
        sizes = [by_row[row] for row in window.rows]
        return Step(window, [size for size in sizes if size.labels], [size for size in sizes if not size.labels], [])

    def _batch(self, pack: Pack, with_tower: bool) -> Batch:
        samples, decoded = [], []
        for size in pack:
            for sample in self.samples(size.row):
                samples.append(sample)
                with self.store.blame(size.row):
                    decoded += [decode_picture(picture) for _, picture in sample.pictures if with_tower]
        pixels = self.images.pixels(decoded) if self.images and with_tower else None
        return collate(samples, self.images, self.packer.packing, pixels)

    def _in_workers(self, function: Callable[[Any], Any], items: Iterable[Any], pin_memory: bool) -> Iterator[Any]:
        ahead: dict[str, Any] = {"prefetch_factor": 1, "multiprocessing_context": "fork"} if self.workers else {}
        loader = DataLoader(
            _Apply(function),
            batch_size=None,
            sampler=cast(Any, items),
            num_workers=self.workers,
            collate_fn=_ByValue if self.workers else lambda result: result,
            pin_memory=pin_memory,
            worker_init_fn=_outlive_stop_requests,
            **ahead,
        )
        for result in loader:
            if isinstance(result, UserError):
                raise result
            yield result


def _outlive_stop_requests(_: int) -> None:
    """Slurm signals every process of a job, and the rank needs its workers to finish the step. Only it ends them."""
    signals = {signal.SIGTERM, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def watch() -> None:
        while signal.sigwaitinfo(signals).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


@dataclass(frozen=True)
class _Apply(Dataset[Any]):
    function: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except UserError as error:
            return error  # a loader would wrap a raised one in the worker's traceback


@dataclass(frozen=True)
class _ByValue:
    """Arrives as its content. A loader would otherwise keep a file open for each tensor, and hang at the limit."""

    content: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.content),)
