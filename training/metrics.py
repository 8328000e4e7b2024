"""Writes metrics.jsonl, and shows each row as progress."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from data.feed import Step
from ops.device import peak_memory_mib
from parallel.mesh import Mesh
from training.callbacks import Callback, Result
from training.progress import Progress


class Metrics(Callback):
    def __init__(
        self, path: Path, progress: Progress | None, mesh: Mesh, flops: Callable[[Step], float], peak_tflops: float
    ) -> None:
        """Only the rank with a `progress` writes. `peak_tflops` is that of all devices together."""
        self.path, self.progress, self.mesh, self.flops, self.peak_tflops = path, progress, mesh, flops, peak_tflops
        self.started = time.perf_counter()

    def on_update(self, step: Step, result: Result) -> None:
        memory = max(self.mesh.exchange(peak_memory_mib(self.mesh.device)))
        now = time.perf_counter()
        seconds, self.started = now - self.started - result.parts.get("validation_s", 0), now
        if self.progress is None:
            return
        row = {
            "step": result.number,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens": step.tokens,
            "label_tokens": step.labels,
            "tokens_per_s": step.tokens / seconds,
            "mfu": self.flops(step) / seconds / (self.peak_tflops * 1e12),
            "peak_memory_mib": round(memory, 1),
        } | result.parts
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.progress.show(row)

    def amend(self, figures: dict[str, float]) -> None:
        """Add to the last step's row."""
        if self.progress:
            *earlier, last = self.path.read_text().splitlines(keepends=True)
            row = json.loads(last) | figures
            self.path.write_text("".join(earlier) + json.dumps(row) + "\n")
            self.progress.show(row)

    def on_end(self) -> None:
        if self.progress:
            self.progress.close()
