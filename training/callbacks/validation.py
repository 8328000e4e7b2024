"""Scores the validation data every so many steps, and after the last."""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from conf.errors import UserError
from conf.schema import TrainConfig
from conf.tasks import spec_of
from data.feed import Feed
from data.order import Cursor
from data.schedule import Step
from run_folder.best import SET
from training.callbacks import Callback, Result
from training.callbacks.best import BestStep
from training.callbacks.cut_rows import CutRows
from training.callbacks.metrics import Metrics
from training.loop import Trainer


@dataclass
class Validation(Callback):
    trainer: Trainer
    feeds: Sequence[Feed]
    keys: TrainConfig
    metrics: Metrics
    cut_rows: CutRows | None
    best: BestStep
    scored_step: int = 0

    def on_update(self, step: Step, result: Result) -> None:
        if result.number % self.keys.validate_steps == 0 or result.number == self.trainer.steps:
            result.parts.update(self._score(result.number))

    def on_position(self, step: Step) -> None:
        """Dropped rows may end the data before the planned number of steps."""
        number = self.trainer.position.step
        if step.window.after.epoch == self.trainer.feed.schedule.epochs and number != self.scored_step:
            self.metrics.amend(self._score(number))

    def _score(self, number: int) -> dict[str, float]:
        task, started, divisor, rows = self.trainer.task, time.perf_counter(), 0.0, 0
        sums: dict[str, float] = defaultdict(float)
        of_rows: dict[str, float] = defaultdict(float)
        for feed in self.feeds:
            for batch in itertools.islice(task.steps(feed, Cursor()), self.keys.validation_batches):
                if self.cut_rows and number <= self.keys.validate_steps:  # later passes hold the same rows
                    self.cut_rows.record(batch, feed)
                if batch.batches:
                    for name, value in self.trainer.engine.summed_metrics(task, batch).items():
                        sums[name] += value
                    for name, value in batch.metrics.items():
                        of_rows[name] += value * len(batch.sizes)
                    divisor, rows = divisor + task.divisor(batch), rows + len(batch.sizes)
        if not divisor:
            raise UserError("No validation row has a label within data.max_length. Raise that, or give more rows.")
        self.scored_step = number
        means = spec_of(task).over_own_rows({name: total / divisor for name, total in sums.items()})
        means |= {name: total / rows for name, total in of_rows.items()}
        means["s"] = time.perf_counter() - started
        self.best.scores = {f"validation_{name}": value for name, value in means.items()} | {
            SET: self.best.validation_set
        }
        return self.best.scores
