"""Reads the rows of a JSON array or a JSONL file one at a time, in constant memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from conf.errors import UserError

MAX_ROW_CHARACTERS = 64 * 2**20
_READ_CHARACTERS = 2**20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# A number in a row is text to a language model, so its spelling is kept: 1.50 stays "1.50".
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Each row, after the number of the line on which it starts."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding) as text:
            yield from _Scanner(text, path).rows()
    except UnicodeError:
        raise UserError(f"data.path: {path} is not UTF-8 text. Save it as JSON or JSONL in UTF-8.") from None


class _Scanner:
    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.position, self.line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, Any]]:
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield self._row()

    def _array(self) -> Iterator[tuple[int, Any]]:
        self.position += 1
        while self._peek() not in ("]", ""):
            yield self._row()
            if self._peek() == ",":
                self.position += 1
            elif self._peek() not in ("]", ""):
                raise self._error("a comma is missing before this row. Add it.")
        if not self._peek():
            raise self._error("the file ends before the array's closing ]. Was it copied whole?")
        self.position += 1

    def _row(self) -> tuple[int, Any]:
        while True:
            try:
                row, end = _DECODER.raw_decode(self.text, self.position)
            except RecursionError:
                raise self._error("this row is nested too deeply. Flatten or remove it.") from None
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault before the last line read is not for want of more text.
                if self.text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self.line + self.text.count("\n", self.position, error.pos)
                place = f" on line {line}" if line > self.line else ""
                raise self._error(f"this row is not valid JSON ({error.msg}{place}). Mend or remove it.") from None
            line = self.line
            self._advance(end)
            return line, row

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        pending = len(self.text) - self.position
        if pending >= MAX_ROW_CHARACTERS:
            raise self._error(f"this row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")
        more = self.file.read(max(_READ_CHARACTERS, pending))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}")
