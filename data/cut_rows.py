"""How a row that is not trained on whole is named and counted."""

from collections import Counter
from typing import Any

from data.records import Record
from data.samples import RowSize


def describe_loss(record: Record, size: RowSize) -> dict[str, Any]:
    place = {"file": record.file, "row": record.row, "line": record.line or None}
    place |= {"turn": record.turn} if record.turn else {}
    if size.problem:
        return place | {"action": "skipped", "problem": size.problem.encode(errors="replace").decode()}
    action, kept = ("cut", size.tokens) if size.labels else ("dropped", 0)
    return place | {"action": action, "tokens": size.uncut_tokens, "kept_tokens": kept}


def summarise(counts: Counter[str], max_length: int) -> str:
    return (
        f"{counts['cut']:,} row(s) were cut to data.max_length={max_length}, {counts['dropped']:,} dropped as too long "
        f"or for want of a label, and {counts['skipped']:,} skipped as bad."
    )
