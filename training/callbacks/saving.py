"""Decides when a checkpoint is saved, and which ones are kept."""

import time
from dataclasses import dataclass

from conf.schema import CheckpointConfig
from data.schedule import Step
from training.callbacks import Callback
from training.callbacks.best import BestStep
from training.loop import Trainer


@dataclass
class Saving(Callback):
    trainer: Trainer
    keys: CheckpointConfig
    best: BestStep
    saved_step: int
    seconds: float = 0.0

    def take_seconds(self) -> float:
        """For how long saving has held training up, since this was last asked."""
        seconds, self.seconds = self.seconds, 0.0
        return seconds

    def on_start(self, trainer: Trainer) -> None:
        if trainer.position.step in self.best.kept_steps:  # as that of another folder's checkpoint may be
            self.save()

    def on_position(self, step: Step) -> None:
        self.trainer.checkpointer.wait(blocks=False)
        position, steps, epochs = self.trainer.position, self.keys.save_steps, self.keys.save_epochs
        ends_epochs = epochs and not position.offset and position.epoch % epochs == 0
        if (steps and position.step % steps == 0) or ends_epochs or position.step in self.best.kept_steps:
            started = time.perf_counter()
            self.save()
            self.seconds += time.perf_counter() - started

    def on_end(self) -> None:
        self.trainer.checkpointer.finish_quietly()

    def save(self) -> None:
        checkpointer, position = self.trainer.checkpointer, self.trainer.position
        if position.step != self.saved_step:
            checkpointer.save(self.trainer.state(), position)
            newest = sorted({position.step, *checkpointer.saved_steps()}, reverse=True)
            checkpointer.prune(keep=newest[: self.keys.keep_max] + self.best.kept_steps)
            self.saved_step = position.step
