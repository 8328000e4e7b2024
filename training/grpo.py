"""Group relative policy optimisation, with the losses of DAPO, GSPO, Dr. GRPO and CISPO."""

import json
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from hydra.utils import get_object
from torch import Tensor

from conf.errors import UserError
from conf.tasks import GrpoConfig, TaskSpec
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import Sample, SampleEncoder
from data.schedule import Step
from ops.predictions import Predictions
from run_folder.names import COMPLETIONS
from training.callbacks import Result
from training.rollouts.judge import Judge
from training.rollouts.task import Group, RolloutTask, Written
from training.rollouts.tools import Toolbox
from training.tasks import Scored

_LEAST_SPREAD = 1e-4
_MOST_FLAT_STEPS = 20
_STEP_METRICS = ("reward", "reward_std", "flat_share", "completion_tokens", "cut_share")

log = logging.getLogger("upslope")


class _Judged(NamedTuple):
    group: Group
    scores: np.ndarray  # [episodes, the judge's rewards]
    rewards: np.ndarray  # their weighted sums

    @property
    def is_flat(self) -> bool:
        return bool(np.ptp(self.rewards) == 0)


class Grpo(RolloutTask):
    keys: GrpoConfig

    def __init__(self, **given: Any) -> None:
        self.keys = keys = GrpoConfig.of(given)
        self.group_size, self.top_p, self.sampler = keys.group_size, keys.top_p, get_object(keys.sampler)
        self.tools = Toolbox(keys.tools, keys.max_turns, keys.tool_seconds) if keys.tools else None
        self.judge = Judge(keys)
        of_rewards = [f"reward_{name}" for name in self.judge.names]
        if "reward_std" in of_rewards:
            raise UserError("task.rewards has one named std, whose metric would hide reward_std. Give it another name.")
        self.spec = TaskSpec(
            reads="prompt",
            metrics=("entropy", "clip_share", *["kl"] * bool(keys.beta)),
            step_metrics=(*_STEP_METRICS, *["tool_calls"] * bool(keys.tools), *of_rewards),
            scoring_passes=(keys.updates > 1) + bool(keys.beta),
            updates=keys.updates,
            dropout=False,
            sequences_a_row=keys.group_size,
            keeps_reference=bool(keys.beta),
            rollout_rows=keys.rollout_batch_size,
            new_tokens=keys.max_new_tokens,
        )
        self.shown: list[dict[str, Any]] = []
        self.flat_steps = 0

    def samples(self, conversation: Conversation, encoder: SampleEncoder) -> list[Sample]:
        self.judge.check_row(conversation, encoder.chat)
        return [self.with_room(conversation, encoder)]

    def steps(self, feed: Feed, start: Cursor) -> Iterator[Step]:
        rounds, trains = self.rollouts(feed, start), feed is self.context.feeds[0]
        for step, written in rounds:
            judged = self._judged(feed, step, written)
            for _ in range(self.keys.resample_rounds * trains):
                is_full = sum(not one.is_flat for one in judged) >= len(step.sizes)
                if is_full or step.window.after.epoch > step.window.epoch:  # no step spans two epochs
                    break
                judged += self._judged(feed, *(more := next(rounds)))
                step = step._replace(window=more[0].window, dropped=step.dropped + more[0].dropped)
            kept = [one for one in judged if not (one.is_flat and self.keys.resample_rounds and trains)]
            if judged and trains and dist.get_rank() == 0:
                self.shown = self._show(feed, (kept or judged)[0])
            yield self._for_training(feed, step, (kept or judged)[: len(step.sizes)], judged) if judged else step

    def divisor(self, step: Step) -> float:
        return step.labels

    def loss(self, predictions: Predictions, batch: Batch) -> Scored:
        keys, notes, tempered = self.keys, batch.notes, predictions.at(self.keys.temperature)
        log_probs = tempered.log_probs()
        sampled = notes.get("sampled", log_probs.detach())
        losses, is_clipped = self._policy_losses(log_probs, sampled, batch)
        metrics = [tempered.entropy(), is_clipped.float().sum()]
        if self.servers and (cap := self.servers.plan.keys.importance_cap):
            losses = losses * self.gaps(sampled, batch).exp().clamp(max=cap)
        if keys.beta:
            gaps = notes["reference"] - log_probs
            # The ratio makes its gradient that of the divergence itself.
            kl = (gaps.exp() - gaps - 1) * (log_probs - sampled).exp()
            losses, metrics = losses + keys.beta * kl, [*metrics, kl.detach().sum()]
        metrics += [self.gaps(sampled, batch).abs().sum()] if self.servers else []
        return Scored((losses * notes["weights"]).sum(), tuple(metrics))

    def on_update(self, step: Step, result: Result) -> None:
        super().on_update(step, result)
        self.flat_steps = 0 if result.parts["flat_share"] < 1 else self.flat_steps + 1
        if self.flat_steps == min(_MOST_FLAT_STEPS, self.context.steps) and dist.get_rank() == 0:
            log.warning(
                f"In {self.flat_steps} steps no group's rewards differed, so nothing was learnt. See {COMPLETIONS}."
            )
        if dist.get_rank() == 0:
            with (self.context.output_dir / COMPLETIONS).open("a", encoding="utf-8") as file:
                file.writelines(
                    json.dumps({"step": result.number} | one, ensure_ascii=False) + "\n" for one in self.shown
                )

    def _policy_losses(self, log_probs: Tensor, sampled: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each token's, and whether its ratio was clipped."""
        keys, advantages, moves = self.keys, batch.notes["advantages"], log_probs - sampled
        if keys.loss_type == "gspo":
            moves = torch.cat(
                [part.mean(0, True).expand_as(part) if len(part) else part for part in moves.split(batch.label_counts)]
            )
        ratios, most = moves.exp(), 1 + (keys.clip_high or keys.clip)
        if keys.loss_type == "cispo":
            return -ratios.detach().clamp(max=most) * advantages * log_probs, (ratios > most) & (advantages > 0)
        free, clipped = ratios * advantages, ratios.clamp(1 - keys.clip, most) * advantages
        return -torch.minimum(free, clipped), clipped < free

    def _judged(self, feed: Feed, step: Step, written: Written) -> list[_Judged]:
        """All ranks get all groups."""
        if not step.sizes:
            return []
        mesh = self.stage.mesh
        rows = [size.row for size in mesh.own_share(step.sizes)][: len(written)]
        scores = self.judge.score(feed.schedule.dataset, rows, written, self.context)
        joined = mesh.join_shares(list(zip(written, scores, strict=True)))
        return [
            _Judged(Group(size, episodes), own, (own * self.judge.weights).sum(1))
            for size, (episodes, own) in zip(step.sizes, joined, strict=True)
        ]

    def _for_training(self, feed: Feed, step: Step, kept: list[_Judged], sampled: list[_Judged]) -> Step:
        keys, rewards = self.keys, np.stack([one.rewards for one in kept])
        step, advantages = (
            self.with_batches(feed, step, [one.group for one in kept]),
            rewards - rewards.mean(1, keepdims=True),
        )
        if keys.loss_type != "dr_grpo":
            advantages /= rewards.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD
        tables, batches = {"advantages": advantages, "weights": self._weights(kept)}, []
        for batch in step.batches:
            counts = batch.label_counts[: len(batch.rows)]
            notes = {name: np.repeat([table[row] for row in batch.rows], counts) for name, table in tables.items()}
            batches.append(batch.noting(**{name: torch.from_numpy(note).float() for name, note in notes.items()}))
        if keys.updates > 1:
            batches = self.noting_log_probs("sampled", batches, keys.temperature)
        if keys.beta:
            with self.as_reference():
                batches = self.noting_log_probs("reference", batches, keys.temperature)
        return step._replace(batches=batches, metrics=self._metrics(sampled))

    def _weights(self, kept: list[_Judged]) -> np.ndarray:
        """Of each episode's tokens, in a sum that is divided by the number of all tokens."""
        keys, groups = self.keys, [one.group.episodes for one in kept]
        lengths = np.array([[len(episode.log_probs) for episode in group] for group in groups])
        counts = np.array(
            [[one.is_finished or not keys.mask_truncated_completions for one in group] for group in groups]
        )
        if keys.loss_type in ("grpo", "gspo"):
            return counts * lengths.mean() / lengths
        if keys.loss_type == "dr_grpo":
            return counts * lengths.mean() / keys.max_new_tokens
        return counts * lengths.sum() / max((counts * lengths).sum(), 1)

    def _metrics(self, judged: list[_Judged]) -> dict[str, float]:
        """Of all that was sampled, so that resampling does not bend them."""
        rewards, scores = np.stack([one.rewards for one in judged]), np.stack([one.scores for one in judged])
        episodes = [episode for one in judged for episode in one.group.episodes]
        metrics: dict[str, Any] = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(1, ddof=1).mean(),
            **{f"reward_{name}": scores[..., place].mean() for place, name in enumerate(self.judge.names)},
            "flat_share": np.mean([one.is_flat for one in judged]),
            "completion_tokens": np.mean([len(episode.log_probs) for episode in episodes]),
            "cut_share": np.mean([not episode.is_finished for episode in episodes]),
        }
        if self.tools:
            metrics["tool_calls"] = np.mean([sum(turn["role"] == "tool" for turn in one.turns) for one in episodes])
        return {name: float(value) for name, value in metrics.items()}

    def _show(self, feed: Feed, judged: _Judged) -> list[dict[str, Any]]:
        """A whole group, with the best first."""
        encoder, conversation = self.context.encoder, feed.schedule.dataset.read(judged.group.size.row)
        prompt = self.encode_prompt(conversation, encoder)
        shared = {"prompt": encoder.chat.decode(prompt.ids[~prompt.is_image].tolist())}
        answer = conversation.columns["answer"]
        return [
            shared
            | {
                "completion": encoder.chat.decode(episode.ids[: len(episode.ids) - episode.is_finished]),
                "answer": None if answer is None else str(answer),
                "reward": judged.rewards[member],
                "rewards": dict(zip(self.judge.names, judged.scores[member].tolist(), strict=True)),
                "is_finished": episode.is_finished,
            }
            for member in np.argsort(-judged.rewards, kind="stable")
            for episode in [judged.group.episodes[member]]
        ]
