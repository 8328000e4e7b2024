"""Follows which validated step is the best, and ends a run that has stopped gaining."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from conf.errors import UserError, invalid_choice
from conf.schema import Settings
from data.schedule import Step
from run_folder.best import SET, Best, find_best, name_metric, read_validations
from run_folder.export_record import holds_better
from run_folder.names import EXPORT, METRICS
from training.callbacks import Callback, Result
from training.loop import Trainer

log = logging.getLogger("upslope")


@dataclass
class BestStep(Callback):
    trainer: Trainer
    settings: Settings
    validation_set: int
    kept: Best | None = None  # of the steps that have a checkpoint, or are about to get one
    earlier: list[int] = field(default_factory=list)  # the best steps on the run's former validation data
    scores: dict[str, float] = field(default_factory=dict)  # of a validation that has just ended
    parts: dict[str, float] = field(default_factory=dict)  # of the last step, with those of the user's callbacks
    rows: list[dict[str, Any]] = field(default_factory=list)
    saved: set[int] = field(default_factory=set)

    def on_start(self, trainer: Trainer) -> None:
        rows = read_validations(self.settings.output_dir / METRICS) if dist.get_rank() == 0 else []
        rows, self.saved = self._agreed((rows, {*trainer.checkpointer.saved_steps(), trainer.position.step}))
        self.rows = [row for row in rows if row.get(SET, self.validation_set) == self.validation_set]
        for other in {row.get(SET, self.validation_set) for row in rows} - {self.validation_set}:
            best = find_best([row for row in rows if row.get(SET) == other], self.settings.best_by, self.saved)
            self.earlier += [best.step] if best else []
        best = self._judge()
        if dist.get_rank() == 0 and rows and rows[-1] not in self.rows:
            log.warning(
                "The validation data has changed, so the best step is chosen afresh. The earlier best stays on disk."
            )
        if dist.get_rank() == 0 and best and best != self.kept and self.settings.checkpoint:
            log.warning(
                f"Step {best.step} is the best so far, but this folder has no checkpoint of it. "
                "The best of those that it has, or will have, is kept."
            )

    @property
    def kept_steps(self) -> list[int]:
        return self.earlier + ([self.kept.step] if self.kept else [])

    def export_beats(self, step: int) -> bool:
        """Whether the export is of a better step than this, whose checkpoint has gone."""
        return bool(
            self._agreed(holds_better(self.settings.output_dir / EXPORT, self.rows, self.settings.best_by, step))
        )

    def on_update(self, step: Step, result: Result) -> None:
        self.parts = result.parts

    def on_position(self, step: Step) -> None:
        if not self.scores:
            return
        row, self.scores = self._agreed(self.parts | self.scores), {}
        if (name := name_metric(self.settings.best_by, row)) not in row:
            raise UserError(
                f"No callback gave {name} at a validation. {invalid_choice('checkpoint.best_by', name, row)}"
            )
        metric = {name: float(row[name]), "step": self.trainer.position.step}
        self.rows.append(row | metric)
        self.saved.add(self.trainer.position.step)
        self._judge()

    def _judge(self) -> Best | None:
        best_by, patience = self.settings.best_by, self.settings.train.patience
        best, self.kept = find_best(self.rows, best_by), find_best(self.rows, best_by, self.saved)
        if best and patience and best.later >= patience and self.trainer.position.step < self.trainer.steps:
            self.trainer.ends_early = True
            if dist.get_rank() == 0:
                log.info(
                    f"The run ends early: {best.later} validation(s) have not beaten step {best.step}, whose "
                    f"{best.metric} is {best.value:.4g}."
                )
        return best

    def _agreed(self, value: Any) -> Any:
        return self.trainer.engine.stage.mesh.all_gather_object(value)[0]
