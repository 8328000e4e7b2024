"""What all readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from conf.schema import Reading
from data.records import Mark, Record


class Reader(ABC):
    def __init__(self, path: Path, keys: Reading, start: Mark) -> None:
        self.path, self.name, self.keys, self.start, self.rows = path, str(path), keys, start, start.rows

    @abstractmethod
    def __iter__(self) -> Iterator[Record]: ...

    @abstractmethod
    def mark(self) -> Mark:
        """The place after the record that was given last."""

    @abstractmethod
    def share_read(self) -> float: ...

    def _record(self, line: int, content: str, is_broken: bool = False) -> Record:
        self.rows += 1
        return Record(self.name, self.rows, line, content, is_broken)
