"""Counts and names every row that was cut, dropped or skipped."""

import json
import logging
from collections import Counter
from pathlib import Path

from data.cut_rows import describe_loss, summarise
from data.dataset import Row
from data.feed import Feed
from data.schedule import Step
from training.callbacks import Callback

log = logging.getLogger("upslope")


class CutRows(Callback):
    def __init__(self, path: Path, feed: Feed) -> None:
        self.path, self.feed = path, feed
        earlier = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        self.counts = Counter(json.loads(line)["action"] for line in earlier)

    def on_rows(self, step: Step) -> None:
        self.record(step, self.feed)

    def record(self, step: Step, feed: Feed) -> None:
        for size in [*step.dropped, *(size for size in step.sizes if size.tokens < size.uncut_tokens)]:
            row: Row = size.row
            if row.epoch == 0:  # later epochs hold the same rows
                loss = describe_loss(feed.schedule.dataset.record(row), size)
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(loss, ensure_ascii=False) + "\n")
                self.counts[loss["action"]] += 1

    def on_end(self) -> None:
        if self.counts:
            log.warning(f"{summarise(self.counts, self.feed.packer.max_length)} {self.path} names them.")
