"""JSON arrays, JSONL, and objects that simply follow one another."""

import json
import re
from collections.abc import Iterator

from data.readers.decoding import TextReader
from data.records import TOO_DEEP, Mark, Record

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_NEXT_ROW = re.compile(r"\n\{")
_SKIMMER = json.JSONDecoder(parse_int=len, parse_float=len)


class JsonReader(TextReader):
    def mark(self) -> Mark:
        return super().mark()._replace(in_array=int(self.in_array))

    def _records(self) -> Iterator[Record]:
        self._go_to_start()
        self.in_array = bool(self.start.in_array)
        while first := self._peek():
            if first == ("]" if self.in_array else "["):
                self.position, self.in_array = self.position + 1, not self.in_array
                continue
            record = self._row()
            if self.in_array and (after := self._peek()) not in ("]", ""):
                if after != ",":
                    raise self._error("a comma is missing before this row. Add it.")
                self.position += 1
            yield record
        if self.in_array:
            raise self._error("the file ends before the array's closing ]. Was it copied whole?")

    def _row(self) -> Record:
        while True:
            try:
                end = _SKIMMER.raw_decode(self.text, self.position)[1]
            except RecursionError:
                return self._broken(TOO_DEEP)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                # No JSON token spans lines, so a fault before the last line read is not for want of more text.
                if self.text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                place = f" on line {line}" if line > self.line else ""
                return self._broken(f"this row is not valid JSON ({error.msg}{place}). Mend or remove it.")
            record = self._record(self.line, self.text[self.position : end])
            self._advance(end)
            return record

    def _broken(self, problem: str) -> Record:
        """Between lines, the next row can be found again. In an array it cannot."""
        if self.in_array:
            raise self._error(problem)
        record = self._record(self.line, problem, is_broken=True)
        while not (match := _NEXT_ROW.search(self.text, self.position)) and self._read_more():
            pass
        self._advance(match.start() if match else len(self.text))
        return record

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
