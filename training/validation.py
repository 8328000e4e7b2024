"""Scores the validation data every so many steps, and after the last."""

import itertools
import time
from collections.abc import Callable, Sequence

from conf.errors import UserError
from conf.schema import Train
from data.feed import Feed, Step
from data.order import Cursor
from training.callbacks import Callback, Result
from training.loop import Trainer

Record = Callable[[Step, Feed], None]


class Validation(Callback):
    def __init__(self, trainer: Trainer, feeds: Sequence[Feed], keys: Train, record_cuts: Record | None) -> None:
        self.trainer, self.feeds, self.keys, self.record_cuts = trainer, feeds, keys, record_cuts

    def on_update(self, step: Step, result: Result) -> None:
        trainer, every = self.trainer, self.keys.validate_steps
        if (
            result.number % every
            and result.number < trainer.steps
            and step.window.after.epoch != trainer.feed.schedule.epochs
        ):
            return
        started, total, divisor = time.perf_counter(), 0.0, 0.0
        for feed in self.feeds:
            for batch in itertools.islice(feed.steps(Cursor()), self.keys.validation_batches):
                if self.record_cuts and result.number <= every:  # later passes hold the same rows
                    self.record_cuts(batch, feed)
                if batch.batches:
                    total += trainer.engine.summed_loss(trainer.task, batch)
                    divisor += trainer.task.divisor(batch)
        if not divisor:
            raise UserError("No validation row has a label within data.max_length. Raise that, or give more rows.")
        result.parts.update(validation_loss=total / divisor, validation_s=time.perf_counter() - started)
