"""What a task asks of the loop and of the devices, beyond one sequence a row and one update a step."""

from typing import NamedTuple


class Demands(NamedTuple):
    figures: tuple[str, ...] = ()  # the names of those that its loss gives
    updates: int = 1
    dropout: bool = True
    sequences_together: int = 1  # in one micro-batch
    sequences_a_row: int = 1
    keeps_reference: bool = False
    rollout_rows: int = 0  # that are generated at once


def demands_of(task: object) -> Demands:
    return getattr(task, "demands", Demands())
