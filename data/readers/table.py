"""CSV and TSV, with a header. Every cell is text, and an empty one is a missing value."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from data.conversation import RowError
from data.forms.fields import structure
from data.readers.decoding import TextReader
from data.records import MAX_ROW_CHARACTERS, Record

_DELIMITERS = ",\t;|"
_EXCEL_HINT = re.compile(r"sep=(.)\n", re.IGNORECASE)
_TURNS = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_IF_UNQUOTED = "If a quote is plain text in this file, set data.quoted_cells=false."
_QUOTED = re.compile(r'"[^"]*"')


class TableReader(TextReader):
    def _records(self) -> Iterator[Record]:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        filled = (line for line in self._lines() if line.strip(f'{_DELIMITERS}" \n'))
        header = next(filled, "")
        if hint := _EXCEL_HINT.fullmatch(header):
            delimiter, header = hint[1], next(filled, "")
        else:
            # A header with one column has none of them.
            usual = "\t" if ".tsv" in self.name.lower() else ","
            delimiter = max(usual + _DELIMITERS, key=_QUOTED.sub("", header).count)
        columns = [name.strip() for name in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])]
        named = [name.lower() for name in columns if name]
        if twice := {name for name in named if named.count(name) > 1}:
            raise self._error(f'the header above has the column "{min(twice)}" twice. Rename one.')
        self._go_to_start()
        quoting: Any = csv.QUOTE_MINIMAL if self.keys.quoted_cells else csv.QUOTE_NONE
        is_spaced = header.count(f"{delimiter} ") == len(columns) - 1 > 0
        rows = csv.reader(self._lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
        while True:
            line = self.line
            try:
                cells = next(rows, None)
            except csv.Error as error:
                self.line = line
                raise self._error(f"the quotes of this row do not match ({error}). {_IF_UNQUOTED}") from None
            if cells is None:
                return
            if any(cell.strip() for cell in cells) and cells != columns:
                yield self._row(line, columns, cells, delimiter)

    def _row(self, line: int, columns: list[str], cells: list[str], delimiter: str) -> Record:
        if any(cell.strip() for cell in cells[len(columns) :]) or any(columns[len(cells) :]):
            problem = (
                f"it has {len(cells)} cell(s), but the first line names {len(columns)}: {', '.join(columns)[:80]}. "
                f"That line must be the header, and a cell that holds {delimiter!r} must be in quotes."
            )
            return self._record(line, problem, is_broken=True)
        lines = delimiter.join(cells).split("\n")
        if delimiter == "\t" and lines[1:] and all(text.count("\t") == len(columns) - 1 > 0 for text in lines):
            return self._record(
                line, f"a quote joins {len(lines)} lines that each look like a row. {_IF_UNQUOTED}", True
            )
        row = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
        try:
            row |= {name: structure(cell, name) for name, cell in row.items() if _holds_turns(name, cell)}
            return self._record(line, json.dumps(row))
        except (RowError, TypeError) as error:
            return self._record(line, str(error), is_broken=True)


def _holds_turns(column: str, cell: str) -> bool:
    """These columns may be text or turns, and in a table both are strings."""
    return column.lower() in ("prompt", "completion", "chosen", "rejected") and bool(_TURNS.match(cell))
