"""Plain text, as one document a line, a paragraph or a file."""

import json
from collections.abc import Iterator

from data.readers.decoding import TextReader
from data.records import MAX_ROW_CHARACTERS, TOO_LONG, Record


class PlainReader(TextReader):
    def _records(self) -> Iterator[Record]:
        self._go_to_start()
        unit, first, size = self.keys.split_text_by, 0, 0
        lines: list[str] = []
        for line in self._lines():
            if lines or line.strip():
                first = first if lines else self.line - 1
                lines.append(line)
                if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LONG)
            if lines and (unit == "line" or (unit == "paragraph" and not line.strip())):
                yield self._document(first, lines)
                lines, size = [], 0
        if lines:
            yield self._document(first, lines)

    def _document(self, line: int, lines: list[str]) -> Record:
        while not lines[-1].strip():
            lines.pop()
        return self._record(line, json.dumps({"text": "".join(lines)[:-1]}, ensure_ascii=False))
