"""Sends each row of metrics to TensorBoard, or to Weights & Biases."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import yaml


class Display(Protocol):
    def show(self, row: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resume repeats the steps after its checkpoint, whose earlier values are to be hidden.
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=done + 1, flush_secs=10)

    def show(self, row: Mapping[str, float]) -> None:
        for name in (name for name in row if name != "step" and isinstance(row[name], int | float)):
            self.writer.add_scalar(name, row[name], row["step"])

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, run: Path, project: str) -> None:
        import wandb

        config = yaml.safe_load(path.read_bytes()) if (path := run / "config.yaml").exists() else {}  # with no secret
        identity = hashlib.sha256(bytes(run)).hexdigest()[:16]
        self.run = wandb.init(
            project=project, dir=run, name=f"{run.parent.name}/{run.name}", id=identity, resume="allow", config=config
        )
        self.run.define_metric("*", step_metric="step")

    def show(self, row: Mapping[str, float]) -> None:
        self.run.log(dict(row))

    def close(self) -> None:
        self.run.finish()
