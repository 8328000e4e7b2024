"""A window on a text file, in any encoding and perhaps gzipped, that knows its place in bytes."""

import codecs
import gzip
import json
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator

from conf.errors import UserError
from data.readers.reader import Reader
from data.records import MAX_ROW_CHARACTERS, TOO_LONG, Mark, Record

READ_BYTES = 2**20
_GZIP = b"\x1f\x8b"
_BYTE_ORDERS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_LINE_END = re.compile(r"\r\n|\n|\r(?=.)", re.DOTALL)


class TextReader(Reader):
    def __iter__(self) -> Iterator[Record]:
        try:
            with self.path.open("rb") as self.raw:
                self.file = gzip.GzipFile(fileobj=self.raw) if self.raw.peek(2)[:2] == _GZIP else self.raw
                self.encoding, first = _find_encoding(self.file.read(4), self.keys.encoding)
                self._seek(Mark(byte=first))
                yield from self._records()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{self.path} cannot be unpacked ({error}). Was it copied whole?") from None

    def mark(self) -> Mark:
        unread = len(self.text[self.position :].encode(self.encoding)) + len(self.decoder.getstate()[0])
        return Mark(self.rows, self.line, self.file.tell() - unread)

    def share_read(self) -> float:
        return self.raw.tell() / max(self.path.stat().st_size, 1)

    @abstractmethod
    def _records(self) -> Iterator[Record]:
        """Starts at the top of the file, and calls `_go_to_start` once it has read what it needs from there."""

    def _go_to_start(self) -> None:
        if self.start.byte:
            self._seek(self.start)

    def _seek(self, mark: Mark) -> None:
        self.file.seek(mark.byte)
        self.decoder = codecs.getincrementaldecoder(self.encoding)()
        self.text, self.position, self.line = "", 0, mark.line

    def _read_more(self) -> bool:
        pending = len(self.text) - self.position
        if pending >= MAX_ROW_CHARACTERS:
            raise self._error(TOO_LONG)
        more = self.file.read(max(READ_BYTES, pending))
        try:
            self.text, self.position = self.text[self.position :] + self.decoder.decode(more, final=not more), 0
        except UnicodeDecodeError as error:
            self.line += self.text.count("\n", self.position) + error.object.count(b"\n", 0, error.start)
            raise self._error(
                f"this is not {self.encoding.upper()} text. Name the file's encoding, as in data.encoding=gbk "
                "(Chinese Windows) or data.encoding=cp1252 (Western Windows), or save it as UTF-8."
            ) from None
        return bool(more)

    def _lines(self) -> Iterator[str]:
        """Each with the same end, whichever the file has."""
        while True:
            match = _LINE_END.search(self.text, self.position)
            if not match and self._read_more():
                continue
            if not match and self.position == len(self.text):
                return
            end, after = match.span() if match else (len(self.text),) * 2
            line, self.position, self.line = self.text[self.position : end], after, self.line + 1
            yield line.rstrip("\r").removeprefix("\ufeff") + "\n"

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}")


def _find_encoding(head: bytes, named: str | None) -> tuple[str, int]:
    """An encoding with a fixed byte order, and the length of the file's byte order mark."""
    for encoding in _BYTE_ORDERS:
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    return (named if named and not "".encode(named) else json.detect_encoding(head)), 0
