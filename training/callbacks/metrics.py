"""Writes metrics.jsonl, and shows each row on the console, in TensorBoard and in Weights & Biases."""

import hashlib
import json
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import yaml
from rich import progress

from data.schedule import Step
from ops.device import peak_memory_mib
from parallel.mesh import Mesh
from run_folder.files import spell_duration
from run_folder.names import CONFIG, MARKS, TENSORBOARD
from training.callbacks import Callback, Result

_TIMED_STEPS = 2000  # enough to hold some saves and validations

log = logging.getLogger("upslope")


class Display(Protocol):
    def show(self, row: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resume repeats the steps after its checkpoint, whose earlier values are to be hidden.
        self.writer = SummaryWriter(str(run / TENSORBOARD), purge_step=done + 1, flush_secs=10)

    def show(self, row: Mapping[str, float]) -> None:
        for name in (name for name in row if name != "step" and isinstance(row[name], int | float)):
            self.writer.add_scalar(name, row[name], row["step"])

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, run: Path, project: str) -> None:
        import wandb

        config = yaml.safe_load(path.read_bytes()) if (path := run / CONFIG).exists() else {}  # with no secret
        identity = hashlib.sha256(bytes(run)).hexdigest()[:16]
        self.run = wandb.init(
            project=project, dir=run, name=f"{run.parent.name}/{run.name}", id=identity, resume="allow", config=config
        )
        self.run.define_metric("*", step_metric="step")

    def show(self, row: Mapping[str, float]) -> None:
        self.run.log(dict(row))

    def close(self) -> None:
        self.run.finish()


class Progress:
    def __init__(self, done: int, steps: int, log_steps: int) -> None:
        self.steps, self.log_steps = steps, log_steps
        self.marks = deque([(done, time.monotonic())], _TIMED_STEPS)
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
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
        (step, then), now = self.marks[len(self.marks) > 1], time.monotonic()  # the first step warms up
        left = (now - then) / max(row["step"] - step, 1) * (self.steps - row["step"])
        self.marks.append((int(row["step"]), now))
        self.bar.update(self.task, completed=row["step"], description=f"{spell_duration(left)} left  {brief}")
        if row["step"] % self.log_steps == 0 or row["step"] in (1, self.steps) or "validation_loss" in row:
            line = f"step {row['step']}/{self.steps}  {brief}  grad norm {row['grad_norm']:.3g}  lr {row['lr']:.3g}"
            scored = "reward" if "reward" in row else "loss"
            line += f"  validation {scored} {row[f'validation_{scored}']:.4f}" if "validation_loss" in row else ""
            line += f"  {spell_duration(left)} left" if row["step"] < self.steps else ""
            log.info(line, extra={"file_only": not self.bar.disable and "validation_loss" not in row})

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()


@dataclass
class Metrics(Callback):
    path: Path
    displays: Sequence[Display]  # only the rank that has some writes
    mesh: Mesh
    flops: Callable[[Step], float]  # this rank's
    peak_tflops: float  # of all devices together
    take_save_seconds: Callable[[], float]
    started: float = field(default_factory=time.perf_counter)
    waited: float = 0

    def on_rows(self, step: Step) -> None:
        self.waited += step.waited

    def on_update(self, step: Step, result: Result) -> None:
        own = peak_memory_mib(self.mesh.device), self.take_save_seconds(), self.waited
        flops, *others = zip(*self.mesh.all_gather_object((self.flops(step), *own)), strict=True)
        memory, saving, waiting = map(max, others)
        now = time.perf_counter()
        seconds, self.started, self.waited = now - self.started - result.parts.get("validation_s", 0), now, 0
        saving, waiting = min(saving, seconds), min(waiting, max(seconds - saving, 0))  # of different ranks, perhaps
        row = {
            "step": result.number,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens": step.tokens,
            "label_tokens": step.labels,
            "tokens_per_s": step.tokens / seconds,
            "mfu": sum(flops) / seconds / (self.peak_tflops * 1e12),
            "peak_memory_mib": round(memory, 1),
            "data_wait_s": waiting,
            "compute_s": seconds - waiting - saving,
            "checkpoint_s": saving,
        } | result.parts
        if self.displays:
            line = json.dumps(row, default=float)  # a callback may give a tensor
            with self.path.open("a") as file:
                file.write(line + "\n")
            for display in self.displays:
                display.show(json.loads(line))

    def amend(self, metrics: dict[str, float]) -> None:
        """Add to the last step's row."""
        if self.displays:
            *earlier, last = self.path.read_text().splitlines(keepends=True)
            row = json.loads(last) | metrics
            draft = self.path.with_name(f"{MARKS}-{self.path.name}")  # so that a kill leaves the file whole
            draft.write_text("".join(earlier) + json.dumps(row) + "\n")
            draft.replace(self.path)
        for display in self.displays:
            display.show(row)

    def on_end(self) -> None:
        for display in self.displays:
            display.close()
