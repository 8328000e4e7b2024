"""Counts and names every row that the length limit cut or dropped."""

import json
import logging
from collections import Counter
from pathlib import Path

from data.feed import Step
from data.store import RowStore
from training.callbacks import Callback

log = logging.getLogger("upslope")


class CutRows(Callback):
    def __init__(self, path: Path, store: RowStore, max_length: int) -> None:
        self.path, self.store, self.max_length = path, store, max_length
        earlier = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        self.counts = Counter(json.loads(line)["action"] for line in earlier)
        self.seen = store.rows

    def on_rows(self, step: Step) -> None:
        if step.window.epoch > 0:
            return  # later epochs hold the same rows
        self.seen = step.window.after.offset or self.store.rows
        for size in [*step.dropped, *(size for size in step.sizes if size.tokens < size.uncut_tokens)]:
            action = "cut" if size.labels else "dropped"
            record = {"file": self.store.name, "row": size.row + 1, "line": self.store.line(size.row)}
            record |= {"action": action, "tokens": size.uncut_tokens, "kept_tokens": size.tokens}
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
            self.counts[action] += 1

    def on_end(self) -> None:
        if self.counts:
            log.warning(
                f"Of {self.seen:,} rows, data.max_length={self.max_length} cut {self.counts['cut']:,} and left "
                f"{self.counts['dropped']:,} with no answer, which were dropped. {self.path} names them."
            )
