"""What a run learns from its rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from conf.errors import UserError
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed, Step
from data.order import Cursor
from data.samples import Sample, SampleEncoder
from ops.predictions import Predictions


class Scored(NamedTuple):
    loss: Tensor
    figures: tuple[Tensor, ...]  # sums, which are divided as the loss is


class Task(Protocol):
    """It may also have `demands`, and `reads`, a `data.conversation.Kind`. Without that, it reads chats."""

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        """A row's sequences. Packing keeps them together, in this order."""

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        """Where the batches come from."""

    def divisor(self, step: Step) -> float:
        """What the sum of a whole step's losses is divided by."""

    def loss(self, predictions: Predictions, batch: Batch) -> Tensor | Scored:
        """One micro-batch's summed loss. A filler has no labels, and its loss must be zero."""


class SupervisedFineTuning:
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
    reads = "text"

    def __post_init__(self) -> None:
        if not isinstance(self.attend_across_documents, bool):
            raise UserError("task.attend_across_documents must be true or false.")

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        return [encoder.encode_whole(conversation)]
