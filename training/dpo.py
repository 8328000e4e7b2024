"""Direct preference optimisation, and SimPO and ORPO, which need no reference."""

import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from checkpointing.shards import ShardFiles
from conf.errors import UserError
from conf.tasks import DpoConfig, TaskSpec
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import Sample, SampleEncoder
from data.schedule import Step
from ops.predictions import Predictions
from training.policy import PolicyTask, TaskContext
from training.tasks import Scored

_CACHE = ("reference_pairs", "reference_log_probs")

log = logging.getLogger("upslope")


@dataclass(frozen=True)
class _WithPrompt(Sample):
    """ORPO's cross-entropy covers a chosen answer's prompt too."""

    is_answer: np.ndarray  # for each label


class Dpo(PolicyTask):
    def __init__(self, **keys: Any) -> None:
        self.keys = DpoConfig.of(keys)
        self.spec = TaskSpec(
            reads="pair",
            metrics=("chosen_reward", "rejected_reward", "margin", "accuracy"),
            scoring_passes=self.keys.has_reference,
            dropout=False,
            sequences_together=2,
            sequences_a_row=2,
            keeps_reference=self.keys.has_reference and not self.keys.cache_reference,
        )
        self.cached: dict[int, list[float]] = {}

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        """A pair is dropped whole if either answer is lost."""
        assert conversation.rejected is not None
        sides = [encoder.encode(side) for side in (conversation, conversation.rejected)]
        is_whole = all(side.labelled.any() for side in sides)
        chosen, rejected = (replace(side, labelled=side.labelled & is_whole) for side in sides)
        if self.keys.loss_type == "orpo" and is_whole:
            labelled = ~chosen.is_image & (np.arange(len(chosen.ids)) > 0)
            chosen = _WithPrompt(**vars(chosen) | {"labelled": labelled}, is_answer=chosen.labelled[labelled])
        return [chosen, rejected]

    def start(self, context: TaskContext, saved: ShardFiles | None) -> None:
        super().start(context, saved)
        if self.keys.cache_reference and saved:
            tensors = {
                name: torch.empty(saved.tensors[name].size, dtype=saved.tensors[name].properties.dtype)
                for name in _CACHE
            }
            saved.read_into(tensors)
            self.cached = dict(zip(*(tensor.tolist() for tensor in tensors.values()), strict=True))
        elif self.keys.cache_reference:
            log.info("Scoring the run's pairs with the starting weights")
            for feed in context.feeds:
                steps = (step for step in feed.steps(Cursor()) if step.batches)
                for step in itertools.islice(
                    steps, context.steps if feed is context.feeds[0] else context.validation_batches
                ):
                    self._cache(step)

    def state(self) -> dict[str, Tensor]:
        cache = (torch.tensor(list(self.cached)), torch.tensor(list(self.cached.values())))
        return dict(zip(_CACHE, cache, strict=True)) if self.keys.cache_reference else super().state()

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        for step in feed.steps(start):
            yield step._replace(batches=self._with_notes(step)) if step.batches else step

    def divisor(self, step: Step) -> float:
        return len(step.sizes)

    def loss(self, predictions: Predictions, batch: Batch) -> Scored:
        keys, notes, of_labels = self.keys, batch.notes, predictions.log_probs()
        log_probs = batch.sum_by_sample(of_labels)
        answers = batch.sum_by_sample(of_labels * notes["is_answer"]) if "is_answer" in notes else log_probs
        ratios = (answers - notes["reference"]).view(-1, 2)
        ratios = ratios if keys.has_reference else ratios / notes["lengths"]
        chosen, rejected = (ratios / notes["lengths"] if keys.loss_type == "ipo" else ratios).unbind(1)
        lead = keys.beta * (chosen - rejected) - keys.simpo_gamma * (keys.loss_type == "simpo")
        if keys.loss_type == "orpo":
            losses = -keys.beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        elif keys.loss_type in ("sigmoid", "simpo"):
            losses = -(1 - keys.label_smoothing) * F.logsigmoid(lead) - keys.label_smoothing * F.logsigmoid(-lead)
        else:
            losses = F.relu(1 - lead) if keys.loss_type == "hinge" else ((lead - 0.5) / keys.beta).square()
        better, worse = (keys.beta * ratios.detach()).unbind(1)
        metrics = (better.sum(), worse.sum(), (better - worse).sum(), (better > worse).float().sum())
        return Scored(losses.sum() - notes["sft_weight"] * log_probs[::2].sum(), metrics)

    def _with_notes(self, step: Step) -> list[Batch]:
        # The SFT term is a mean over the whole step's chosen tokens, and the loss is divided by its pairs.
        chosen = sum(self.stage.mesh.gather_from_replicas(sum(sum(batch.label_counts[::2]) for batch in step.batches)))
        is_orpo = self.keys.loss_type == "orpo"
        weight = torch.tensor((is_orpo or self.keys.sft_weight) * len(step.sizes) / chosen)
        if not self.keys.has_reference:
            sums = [torch.zeros(len(batch.samples)) for batch in step.batches]
        elif self.keys.cache_reference:
            sums = [torch.tensor([self._look_up(name) for name in _names(batch)]).flatten() for batch in step.batches]
        else:
            with self.as_reference():
                sums = self._score(step)
        batches = []
        for batch, reference in zip(step.batches, sums, strict=True):
            masks = [_is_answer(sample) for sample in batch.samples]
            lengths = torch.tensor([mask.sum() for mask in masks]).view(-1, 2)
            more = {"is_answer": torch.from_numpy(np.concatenate(masks))} if is_orpo and masks else {}
            batches.append(batch.noting(reference=reference, lengths=lengths, sft_weight=weight, **more))
        return batches

    def _score(self, step: Step) -> list[Tensor]:
        """Each sample's log-probability. Stages before the last need none."""
        scores = self.engine.log_probs(step.batches) or [batch.targets for batch in step.batches]
        return [batch.sum_by_sample(log_probs) for batch, log_probs in zip(step.batches, scores, strict=True)]

    def _cache(self, step: Step) -> None:
        mesh, names = self.stage.mesh, [name for batch in step.batches for name in _names(batch)]
        if not all(mesh.all_gather_object(all(name in self.cached for name in names))):
            sums = torch.cat(self._score(step)).view(-1, 2).tolist()
            for share in mesh.gather_from_replicas(dict(zip(names, sums, strict=True))):
                self.cached.update(share)

    def _look_up(self, name: int) -> list[float]:
        if name not in self.cached:
            raise UserError(
                "The run has reached a pair that was not part of it when task.cache_reference scored them. "
                "Undo the change to its steps or its validation, or start a new run."
            )
        return self.cached[name]


def _is_answer(sample: Sample) -> np.ndarray:
    return sample.is_answer if isinstance(sample, _WithPrompt) else sample.labelled[sample.labelled]


def _log_odds(log_probs: Tensor) -> Tensor:
    """An answer that is certain to the last bit would have infinite odds."""
    return log_probs - (-log_probs.clamp(max=-1e-7).expm1()).log()


def _names(batch: Batch) -> Iterator[int]:
    """By their tokens. Images may move, so a pair that has some is known by its row too."""
    for row, *sides in zip(batch.rows, batch.samples[::2], batch.samples[1::2], strict=True):
        place = row.source, row.key if isinstance(row.key, int) else row.key.row
        pictures = [(place, picture.name) for _, picture in sides[0].pictures]
        parts = [repr(pictures).encode(), *(array.tobytes() for side in sides for array in (side.ids, side.labelled))]
        yield int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), signed=True)
