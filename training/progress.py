"""A live bar on a terminal, and plain lines in the log."""

import logging
import sys
from collections.abc import Mapping

from rich import progress

log = logging.getLogger("upslope")


class Progress:
    def __init__(self, done: int, steps: int, log_steps: int) -> None:
        self.steps, self.log_steps = steps, log_steps
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            disable=not sys.stdout.isatty(),
        )
        self.task = self.bar.add_task("", total=steps, completed=done)
        self.bar.start()
        # A rank may be killed at any moment, and must not leave the terminal without its cursor.
        self.bar.console.show_cursor(True)

    def show(self, row: Mapping[str, float]) -> None:
        brief = f"loss {row['loss']:.4f}  {row['tokens_per_s']:,.0f} tokens/s  MFU {row['mfu']:.0%}"
        brief += "".join(f"  {name} {row[name]:.3f}" for name in ("reward", "accuracy") if name in row)
        self.bar.update(self.task, completed=row["step"], description=brief)
        if row["step"] % self.log_steps == 0 or row["step"] in (1, self.steps) or "validation_loss" in row:
            line = f"step {row['step']}/{self.steps}  {brief}  grad norm {row['grad_norm']:.3g}  lr {row['lr']:.3g}"
            scored = "reward" if "reward" in row else "loss"
            line += f"  validation {scored} {row[f'validation_{scored}']:.4f}" if "validation_loss" in row else ""
            log.info(line, extra={"file_only": not self.bar.disable and "validation_loss" not in row})

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
