"""The one training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from checkpointing.checkpointer import Checkpointer
from checkpointing.format import Position
from checkpointing.state import collect_state
from conf.errors import BetweenSteps, RunError
from conf.tasks import spec_of, state_of
from data.feed import Feed
from data.schedule import Step
from training.callbacks import Callback, Result
from training.engine import Engine
from training.tasks import Task


@dataclass
class Trainer:
    engine: Engine
    task: Task
    feed: Feed
    optimizer: torch.optim.Optimizer
    schedule: Callable[[int], float]
    lr_scales: list[float]  # of each parameter group: its own starting rate, over optimizer.lr
    steps: int
    max_grad_norm: float | None
    position: Position
    checkpointer: Checkpointer
    ends_early: bool = False  # a callback sets this, on all ranks alike

    @property
    def is_complete(self) -> bool:
        return self.ends_early or self.position.step >= self.steps

    def state(self) -> dict[str, Tensor]:
        """This rank's tensors in a checkpoint."""
        return collect_state(self.engine.stage, self.optimizer) | state_of(self.task)

    def train(self, callbacks: Sequence[Callback], should_stop: Callable[[], bool]) -> bool:
        """Return whether the run is complete. `should_stop` must give all ranks the same answer."""
        try:
            for callback in callbacks:
                callback.on_start(self)
            for step in () if self.is_complete else self.task.steps(self.feed, self.position.cursor):
                for callback in callbacks:
                    callback.on_rows(step)
                number = self.position.step + bool(step.batches)
                problem = self._step(step, number, callbacks) if step.batches else None
                self.position = self.position.at(number, step.window.after)
                for callback in callbacks:
                    callback.on_position(step)
                if problem:
                    raise problem
                if self.is_complete:
                    break
                if should_stop():
                    return False
            return True
        finally:
            for callback in callbacks:
                callback.on_end()

    def _step(self, step: Step, number: int, callbacks: Sequence[Callback]) -> RunError | None:
        """What stops the validation is returned: the weights have moved, so the step must be completed."""
        results = [self._update(step, number, callbacks) for _ in range(spec_of(self.task).updates)]
        result, problem = Result.mean(results), None
        for callback in callbacks:
            try:
                callback.on_update(step, result)
            except BetweenSteps as error:
                problem = error
        return problem

    def _update(self, step: Step, number: int, callbacks: Sequence[Callback]) -> Result:
        metrics, grad_norm = self.engine.compute_gradients(self.task, step, number)
        loss = metrics.pop("loss")
        if not math.isfinite(loss + grad_norm):
            raise RunError(
                f"Step {number} has loss {loss} and gradient norm {grad_norm}, so training stops before the update. "
                "Lower optimizer.lr, or check the model's weights."
            )
        result = Result(number, loss, grad_norm, self.schedule(number), {**step.metrics, **metrics})
        for callback in callbacks:
            callback.on_gradients(step, result)
        if self.max_grad_norm is not None and grad_norm > self.max_grad_norm:
            self.engine.scale_gradients(self.max_grad_norm / grad_norm)
        for group, scale in zip(self.optimizer.param_groups, self.lr_scales, strict=True):
            group["lr"] = result.lr * scale
        self.engine.update(self.optimizer)
        return result
