"""Trains a sequence classifier to score a pair's chosen answer above its rejected one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from conf.tasks import RewardModellingConfig, TaskSpec
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import Sample, SampleEncoder
from data.schedule import Step
from ops.predictions import Predictions
from training.tasks import Scored


class RewardModelling:
    spec = TaskSpec(
        reads="pair",
        metrics=("chosen_reward", "rejected_reward", "margin", "accuracy"),
        dropout=False,
        sequences_together=2,
        sequences_a_row=2,
    )

    def __init__(self, **keys: Any) -> None:
        self.keys = RewardModellingConfig.of(keys)

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        """A score is of a whole answer, so a pair with a side that is too long is dropped."""
        assert conversation.rejected is not None
        sides = [
            encoder.encode_whole(side).for_a_score(encoder.chat.pad_id)
            for side in (conversation, conversation.rejected)
        ]
        is_whole = all(encoder.holds(len(side.ids)) for side in sides)
        return [replace(side, labelled=side.labelled & is_whole) for side in sides]

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        return feed.steps(start)

    def divisor(self, step: Step) -> float:
        return len(step.sizes)

    def loss(self, predictions: Predictions, batch: Batch) -> Scored:
        chosen, rejected = predictions.logits().view(-1, 2).unbind(1)
        losses = self.keys.center_rewards_coefficient * (chosen + rejected).square() - F.logsigmoid(chosen - rejected)
        better, worse = chosen.detach(), rejected.detach()
        return Scored(losses.sum(), (better.sum(), worse.sum(), (better - worse).sum(), (better > worse).float().sum()))
