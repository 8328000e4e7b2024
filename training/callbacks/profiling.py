"""Profiles a window of steps, with their waits for data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from data.schedule import Step
from ops.profiling import make_profiler
from training.callbacks import Callback
from training.loop import Trainer


@dataclass
class Profiler(Callback):
    first: int
    last: int
    folder: Path
    running: Any = None

    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._switch()

    def on_position(self, step: Step) -> None:
        self._switch()

    def on_end(self) -> None:
        running, self.running = self.running, None
        if running:
            running.stop()

    def _switch(self) -> None:
        if not self.first <= self.trainer.position.step + 1 <= self.last:
            self.on_end()
        elif self.running is None:
            self.running = make_profiler(self.trainer.engine.stage.mesh.device, self.folder, f"rank_{dist.get_rank()}")
            self.running.start()
