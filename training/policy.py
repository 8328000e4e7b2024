"""For tasks that run the model themselves, and may compare it with the policy that the run began with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from checkpointing.shards import ShardFiles
from conf.errors import UserError
from conf.tasks import TaskSpec
from data.batch import Batch
from data.feed import Feed
from data.samples import SampleEncoder
from models.building import stored_tensors
from ops.linear import local
from training.callbacks import Callback
from training.companion import FrozenModel
from training.engine import Engine

if TYPE_CHECKING:
    from training.rollouts.servers import Servers


@dataclass(frozen=True)
class TaskContext:
    """What a task's `start` is given."""

    engine: Engine
    encoder: SampleEncoder
    stop_ids: frozenset[int]
    feeds: Sequence[Feed]  # to train on, then those to validate on
    steps: int
    validation_batches: int | None
    output_dir: Path
    companions: Mapping[str, FrozenModel]  # by the keys that `TaskConfig.companions` gives
    servers: "Servers | None"  # None: the ranks generate


class PolicyTask(Callback):
    """The reference is a copy of only those shards that train, which take the policy's place for a pass."""

    spec = TaskSpec(scoring_passes=1, dropout=False, keeps_reference=True)

    def start(self, context: TaskContext, saved: ShardFiles | None) -> None:
        """`saved` is the checkpoint that the run resumes from."""
        self.context, self.engine, self.stage = context, context.engine, context.engine.stage
        stage = self.stage
        self.policy = {
            name: weight
            for name, weight in stored_tensors(stage.model).items()
            if self.spec.keeps_reference and (weight.requires_grad or not isinstance(weight, torch.nn.Parameter))
        }
        # The model computes in its precision anyway, so the copy loses nothing by it.
        self.reference = {
            name: weight.detach().to(stage.dtype if weight.requires_grad else weight.dtype, copy=True)
            for name, weight in self.policy.items()
        }
        if saved:
            saved.read_into({f"reference.{name}": weight for name, weight in self.reference.items()})

    def state(self) -> dict[str, Tensor]:
        """For a checkpoint, which then needs no other file to go on with the same reference."""
        return {
            f"reference.{name}": self.reference[name] for name in self.stage.own_weights() if name in self.reference
        }

    def noting_log_probs(self, name: str, batches: Sequence[Batch], temperature: float = 1) -> list[Batch]:
        scores = self.engine.log_probs(batches, temperature)
        noted = [batch.noting(**{name: log_probs}) for batch, log_probs in zip(batches, scores, strict=False)]
        return noted or list(batches)  # only the last stage has them

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Between two steps, where the policy can wait in the room of the gradients."""
        if self.spec.dropout or not self.spec.keeps_reference:
            raise UserError(
                f"{type(self).__name__} uses a reference model. Give its spec keeps_reference=True and dropout=False."
            )
        shards = {name: local(weight.detach()) for name, weight in self.policy.items()}
        waiting = {name: shard.clone() for name, shard in shards.items()}
        for name, shard in shards.items():
            shard.copy_(local(self.reference[name]))
        yield
        for name, shard in shards.items():
            shard.copy_(waiting[name])
