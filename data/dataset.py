"""All the sources that a run trains or validates on, and the name of one row among them."""

from dataclasses import dataclass
from typing import NamedTuple

from data.conversation import Conversation
from data.records import Record
from data.sources.source import Key, Source


class Row(NamedTuple):
    source: int
    key: Key
    epoch: int = 0  # of its source


@dataclass(frozen=True)
class Dataset:
    sources: list[Source]
    weights: list[float]

    @property
    def name(self) -> str:
        return " + ".join(source.name for source in self.sources)

    @property
    def rows(self) -> int | None:
        counts = [source.rows for source in self.sources]
        return None if None in counts else sum(filter(None, counts))

    def read(self, row: Row) -> Conversation:
        return self.sources[row.source].read(row.key)

    def record(self, row: Row) -> Record:
        return self.sources[row.source].record(row.key)
