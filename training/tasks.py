"""What a run learns from its rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from conf.tasks import TaskSpec, accepts_prepared_tokens
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import Sample, SampleEncoder
from data.schedule import Step
from ops.predictions import Predictions


class Scored(NamedTuple):
    loss: Tensor
    metrics: tuple[Tensor, ...]  # sums, which are divided as the loss is


class Task(Protocol):
    """It may also have a `spec`, a `conf.tasks.TaskSpec`, and `start` and `state`, as `PolicyTask` has them."""

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        """A row's sequences. Packing keeps them together, in this order."""

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        """Where the batches come from."""

    def divisor(self, step: Step) -> float:
        """What the sum of a whole step's losses is divided by."""

    def loss(self, predictions: Predictions, batch: Batch) -> Tensor | Scored:
        """One micro-batch's summed loss. A filler has no labels, and its loss must be zero."""


class SupervisedFineTuning:
    @accepts_prepared_tokens
    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        return encoder.encode_apart(conversation)

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        return feed.steps(start)

    def divisor(self, step: Step) -> float:
        return step.labels

    def loss(self, predictions: Predictions, batch: Batch) -> Tensor:
        return predictions.cross_entropy()


@dataclass(frozen=True)
class Pretraining(SupervisedFineTuning):
    """The same loss, on every token. The feed joins the documents, and cuts them into sequences."""

    attend_across_documents: bool

    @property
    def spec(self) -> TaskSpec:
        return TaskSpec(reads="text", attends_across_documents=self.attend_across_documents)

    @accepts_prepared_tokens
    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        return [encoder.encode_whole(conversation)]
