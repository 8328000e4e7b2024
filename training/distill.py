"""Distillation: the student learns a teacher's distribution at each token of an answer, a given one or its own."""

from collections.abc import Iterator
from typing import Any

import torch

from checkpointing.shards import ShardFiles
from conf.tasks import DistillConfig, TaskSpec
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import Sample, SampleEncoder
from data.schedule import Step
from ops.predictions import Predictions, Teacher
from training.policy import TaskContext
from training.rollouts.task import Group, RolloutTask
from training.tasks import Scored


class Distill(RolloutTask):
    keys: DistillConfig

    def __init__(self, **given: Any) -> None:
        self.keys = keys = DistillConfig.of(given)
        self.spec = TaskSpec(dropout=False)
        if keys.generates:
            self.spec = TaskSpec(
                reads="prompt",
                step_metrics=("completion_tokens",),
                dropout=False,
                rollout_rows=keys.rollout_batch_size,
                new_tokens=keys.max_new_tokens,
            )

    def start(self, context: TaskContext, saved: ShardFiles | None) -> None:
        super().start(context, saved)
        self.teacher = context.companions["task.teacher"]
        self.teacher_head = self.teacher.whole_head()

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        return [self.with_room(conversation, encoder) if self.keys.generates else encoder.encode(conversation)]

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        for step in self._sampled(feed, start) if self.keys.generates else feed.steps(start):
            if step.batches and (states := self.teacher.states(step.batches)):  # only the last stage gets them
                pairs = zip(step.batches, states, strict=True)
                step = step._replace(batches=[batch.noting(teacher=own) for batch, own in pairs])
            yield step

    def divisor(self, step: Step) -> float:
        return step.labels

    def loss(self, predictions: Predictions, batch: Batch) -> Scored:
        keys, tempered, head = self.keys, predictions.at(self.keys.temperature), self.teacher_head
        assert head is not None
        cap = self.teacher.engine.stage.logit_form.cap
        teacher = Teacher(batch.notes["teacher"] / keys.temperature, head, keys.beta, cap and cap / keys.temperature)
        loss = tempered.divergence(teacher)
        with torch.no_grad():
            return Scored(loss, (self.gaps(tempered.log_probs(), batch).abs().sum(),) if self.servers else ())

    def _sampled(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        for step, written in self.rollouts(feed, start):
            if step.sizes:
                step = self.with_batches(feed, step, list(map(Group, step.sizes, self.stage.mesh.join_shares(written))))
                step = step._replace(metrics={"completion_tokens": step.labels / len(step.sizes)})
            yield step
