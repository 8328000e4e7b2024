"""Kahneman-Tversky optimisation, on single answers that are marked desirable or not."""

from collections.abc import Iterator
from typing import Any

import torch

from conf.tasks import KtoConfig, TaskSpec
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import RowSize, Sample, SampleEncoder
from data.schedule import Step
from ops.predictions import Predictions
from training.policy import PolicyTask
from training.tasks import Scored


class Kto(PolicyTask):
    spec = TaskSpec(
        reads="unpaired",
        metrics=("chosen_reward", "rejected_reward", "accuracy", "chosen_share", "rejected_share"),
        shares=(("chosen_reward", "chosen_share"), ("rejected_reward", "rejected_share")),
        step_metrics=("kl",),
        scoring_passes=3,
        dropout=False,
        keeps_reference=True,
    )

    def __init__(self, **keys: Any) -> None:
        self.keys = KtoConfig.of(keys)

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        return [encoder.encode(conversation)]

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        for step in feed.steps(start):
            yield self._with_notes(feed, step) if step.batches else step

    def divisor(self, step: Step) -> float:
        return len(step.sizes)

    def loss(self, predictions: Predictions, batch: Batch) -> Scored:
        keys, notes = self.keys, batch.notes
        ratios, is_good = batch.sum_by_sample(predictions.log_probs() - notes["reference"]), notes["is_desirable"]
        gains = keys.beta * (ratios - notes["baseline"])
        losses = torch.where(
            is_good, keys.desirable_weight * (-gains).sigmoid(), keys.undesirable_weight * gains.sigmoid()
        )
        rewards = keys.beta * ratios.detach()
        of_rows = (
            rewards * is_good,
            rewards * ~is_good,
            torch.where(is_good, rewards > 0, rewards < 0),
            is_good,
            ~is_good,
        )
        return Scored(losses.sum(), tuple(metric.float().sum() for metric in of_rows))

    def _with_notes(self, feed: Feed, step: Step) -> Step:
        mesh, mismatched = self.stage.mesh, self._mismatched(feed, step)
        drift: Any = sum(part.sum() for part in self.engine.log_probs(mismatched))
        with self.as_reference():
            drift = drift - sum(part.sum() for part in self.engine.log_probs(mismatched))
            batches = self.noting_log_probs("reference", step.batches)
        verdicts = [[feed.schedule.dataset.read(row).is_desirable for row in batch.rows] for batch in batches]
        total, rows = sum(mesh.gather_from_replicas(float(drift))), len(step.sizes)
        # Over the whole step, and so the same under any layout. A lone row has no other's answer.
        baseline = max(total / rows, 0.0) if rows > 1 else 0.0
        batches = [
            batch.noting(is_desirable=torch.tensor(own, dtype=torch.bool), baseline=torch.tensor(baseline))
            for batch, own in zip(batches, verdicts, strict=True)
        ]
        return step._replace(batches=batches, metrics={"kl": baseline})

    def _mismatched(self, feed: Feed, step: Step) -> list[Batch]:
        """Each prompt with the answer of the row before it."""
        own = {}
        for batch in step.batches:
            for row, sample in zip(batch.rows, batch.samples, strict=True):
                start = int(sample.labelled.argmax())
                own[row] = start, sample.ids[start:], sample.labelled[start:]
        split = {row: parts for share in self.stage.mesh.gather_from_replicas(own) for row, parts in share.items()}
        answers, sizes, longest = {}, [], max(feed.packer.max_length, *(size.tokens for size in step.sizes))
        for size, before in zip(step.sizes, step.sizes[-1:] + step.sizes[:-1], strict=True):
            start = split[size.row][0]
            ids, labelled = answers[size.row] = [part[: longest - start] for part in split[before.row][1:]]
            sizes.append(RowSize(size.row, (start + len(ids),), int(labelled.sum()), size.image_tokens, 0))

        def mismatch(row: Any) -> list[Sample]:
            return [feed.loader.samples(row)[0].cut_at(split[row][0]).followed_by(*answers[row])]

        return feed.batches(step._replace(sizes=sizes), mismatch)
