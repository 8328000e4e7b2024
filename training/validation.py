"""Scores the validation data every so many steps, and after the last."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from conf.errors import UserError
from conf.schema import Train
from data.feed import Feed, Step
from data.order import Cursor
from training.callbacks import Callback, Result
from training.cut_rows import CutRows
from training.loop import Trainer
from training.metrics import Metrics


@dataclass
class Validation(Callback):
    trainer: Trainer
    feeds: Sequence[Feed]
    keys: Train
    metrics: Metrics
    cut_rows: CutRows | None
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
        trainer, started, total, divisor = self.trainer, time.perf_counter(), 0.0, 0.0
        for feed in self.feeds:
            for batch in itertools.islice(feed.steps(Cursor()), self.keys.validation_batches):
                if self.cut_rows and number <= self.keys.validate_steps:  # later passes hold the same rows
                    self.cut_rows.record(batch, feed)
                if batch.batches:
                    total += trainer.engine.summed_loss(trainer.task, batch)
                    divisor += trainer.task.divisor(batch)
        if not divisor:
            raise UserError("No validation row has a label within data.max_length. Raise that, or give more rows.")
        self.scored_step = number
        return {"validation_loss": total / divisor, "validation_s": time.perf_counter() - started}
