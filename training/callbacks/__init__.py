"""The points at which something may watch the training loop. Every rank calls them."""

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from data.schedule import Step

if TYPE_CHECKING:
    from training.loop import Trainer


@dataclass(frozen=True)
class Result:
    number: int  # of the step, from 1
    loss: float
    grad_norm: float  # before clipping
    lr: float
    parts: dict[str, float]  # the step's other metrics. A callback may add its own

    @classmethod
    def mean(cls, updates: list["Result"]) -> "Result":
        first = updates[0]
        parts = {name: fmean(one.parts[name] for one in updates) for name in first.parts}
        loss, grad_norm = fmean(one.loss for one in updates), fmean(one.grad_norm for one in updates)
        return cls(first.number, loss, grad_norm, first.lr, parts)


class Callback:
    def on_start(self, trainer: "Trainer") -> None:
        """Before the first step, or the first after a resume."""

    def on_rows(self, step: Step) -> None:
        """A step's rows have arrived. If all were dropped, no update follows."""

    def on_gradients(self, step: Step, result: Result) -> None:
        """The gradients are complete, and not yet clipped."""

    def on_update(self, step: Step, result: Result) -> None:
        """The weights have been updated."""

    def on_position(self, step: Step) -> None:
        """The step's rows are consumed, with an update or without, and the trainer's position says so."""

    def on_end(self) -> None:
        """Training has ended, perhaps by an error, so other ranks may be gone."""
