"""Checks every row once, before launch, and keeps a copy in which any rank can seek any row."""

import hashlib
import itertools
import json
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.schema import Data
from data.conversation import Conversation, Picture, RowError
from data.formats import parse_row
from data.images import find_image_root, is_relative_path, measure_picture

_REPORTED_ROWS = 10
_ROWS_AT_ONCE = 256
_MAX_SHAPES = 200
_OFFSET_BYTES = array("q").itemsize


@dataclass
class RowStore:
    folder: Path
    name: str  # of the source, for messages
    rows: int = 0
    images: int = 0
    image_root: Path | None = None
    digest: str = ""  # of the rows' text and their images' names and sizes, wherever the files lie
    # The first row with each order of roles, since a chat template may refuse some.
    shapes: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, row: int) -> Conversation:
        _, messages, pictures = self._record(row)
        return Conversation(messages, [Picture(*picture) for picture in pictures])

    def line(self, row: int) -> int:
        return int(self._record(row)[0])

    @contextmanager
    def blame(self, row: int) -> Iterator[None]:
        """Name the file and the row in any `RowError`."""
        try:
            yield
        except RowError as error:
            raise UserError(_describe(self.name, row, self.line(row), error)) from None

    def _record(self, row: int) -> Any:
        with (self.folder / "offsets").open("rb") as offsets, (self.folder / "rows").open("rb") as rows:
            offsets.seek(row * _OFFSET_BYTES)
            rows.seek(array("q", offsets.read(_OFFSET_BYTES))[0])
            return json.loads(rows.readline())


def store_rows(rows: Iterable[tuple[int, Any]], settings: Data, vision: bool, folder: Path) -> RowStore:
    folder.mkdir(parents=True)
    store = RowStore(folder, str(settings.path or "the demo data"), image_root=settings.image_root)
    problems: list[str] = []
    digest = hashlib.sha256()
    with (folder / "offsets").open("wb") as offsets, (folder / "rows").open("wb") as file:
        for row, (line, parsed) in enumerate(_parse_ahead(rows, settings, vision, store)):
            try:
                if isinstance(parsed, RowError):
                    raise parsed
                messages, pictures = parsed[0], [picture.result() for picture in parsed[1]]
            except RowError as error:
                problems.append(_describe(store.name, row, line, error))
                if len(problems) == _REPORTED_ROWS:
                    raise UserError("\n".join([*problems, "Later rows were not checked."])) from None
                continue
            offsets.write(array("q", [file.tell()]))
            file.write(json.dumps([line, messages, pictures], ensure_ascii=False).encode() + b"\n")
            names = [(picture.name, picture.height, picture.width) for picture in pictures]
            digest.update(json.dumps([messages, names]).encode())
            store.rows += 1
            store.images += len(pictures)
            if len(store.shapes) < _MAX_SHAPES:
                store.shapes.setdefault("".join(turn["role"][0] for turn in messages) + "i" * len(pictures), row)
    if problems:
        raise UserError("\n".join(problems))
    if not store.rows:
        raise UserError(f"data.path: {store.name} has no rows. Name a file with conversations in it.")
    store.digest = digest.hexdigest()[:32]
    return store


def _parse_ahead(
    rows: Iterable[tuple[int, Any]], settings: Data, vision: bool, store: RowStore
) -> Iterator[tuple[int, Any]]:
    """Parse rows in groups, so that a network file system is asked for many image headers at once."""

    def measure(source: str) -> Future[Picture]:
        if store.image_root is None and settings.path and is_relative_path(source):
            store.image_root = find_image_root(settings.path, source)
        return threads.submit(measure_picture, source, store.image_root or Path())

    def parse(row: Any) -> Any:
        try:
            messages, sources = parse_row(row, settings.format, vision)
        except RowError as error:
            return error
        return messages, [measure(source) for source in sources]

    rows = iter(rows)
    with ThreadPoolExecutor(8) as threads:
        while group := [(line, parse(row)) for line, row in itertools.islice(rows, _ROWS_AT_ONCE)]:
            yield from group


def _describe(name: str, row: int, line: int, error: RowError) -> str:
    return f"{name}, row {row + 1} (line {line}): {error}"
