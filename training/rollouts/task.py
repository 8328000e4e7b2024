"""What GRPO and distillation share: a step's prompts become episodes, and those become micro-batches."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from checkpointing.shards import ShardFiles
from conf.errors import EngineError, RunError
from conf.tasks import RolloutTaskConfig
from data.batch import Batch
from data.conversation import Conversation
from data.feed import Feed
from data.order import Cursor
from data.samples import RowSize, Sample, SampleEncoder
from data.schedule import Step
from training.callbacks import Result
from training.policy import PolicyTask, TaskContext
from training.rollouts.episodes import Episode, write_episodes
from training.rollouts.tools import Toolbox
from training.sampling import Prompt, Sampling, sample

if TYPE_CHECKING:
    from training.loop import Trainer

GAP = "rollout_log_prob_gap"
Written = list[list[Episode]]  # for each of this copy's prompts, on its output rank


class Group(NamedTuple):
    """One prompt's episodes, as all ranks know them."""

    size: RowSize  # of the prompt, with room for the longest episode
    episodes: list[Episode]


class RolloutTask(PolicyTask):
    keys: RolloutTaskConfig
    tools: Toolbox | None = None
    group_size, top_p = 1, 1.0
    sampler: Any = staticmethod(sample)

    def start(self, context: TaskContext, saved: ShardFiles | None) -> None:
        super().start(context, saved)
        self.servers, self.steps_left = context.servers, context.steps
        # Another thread may use it, and a tokenizer is not safe to share.
        self.chat = copy.deepcopy(context.encoder.chat) if self.servers else context.encoder.chat
        if self.servers:
            self.spec = replace(self.spec, metrics=(*self.spec.metrics, GAP))

    def on_start(self, trainer: "Trainer") -> None:
        self.steps_left = trainer.steps - trainer.position.step

    def on_gradients(self, step: Step, result: Result) -> None:
        if self.servers and not result.parts[GAP] <= self.servers.plan.max_gap:
            ahead = ", or one update moves them that far" * self.servers.plan.keys.steps_ahead
            raise EngineError(
                f"Step {result.number} has a {GAP} of {result.parts[GAP]:.3g}, and {self.servers.plan.max_gap:g} is "
                f"allowed, so training stops before the update. The engine has stale or other weights{ahead}. "
                "If you know that only its rounding differs, raise rollout.max_gap."
            )

    def on_update(self, step: Step, result: Result) -> None:
        self.steps_left -= 1
        if self.servers:
            self.servers.is_stale = True

    def on_end(self) -> None:
        for used in (self.servers, self.tools):
            if used:
                used.close()

    def encode_prompt(self, conversation: Conversation, encoder: SampleEncoder) -> Sample:
        return encoder.encode_prompt(self.tools.offered_in(conversation, encoder.chat) if self.tools else conversation)

    def with_room(self, conversation: Conversation, encoder: SampleEncoder) -> Sample:
        """The prompt with room for its longest episode. One past data.max_length is dropped, and never cut."""
        prompt, room = self.encode_prompt(conversation, encoder), self.keys.max_new_tokens
        return prompt.followed_by([0] * room, is_labelled=encoder.holds(len(prompt.ids) + room))

    def rollouts(self, feed: Feed, start: Cursor) -> Iterator[tuple[Step, Written]]:
        steps, servers = feed.rows(start), self.servers
        goes_ahead = servers is not None and servers.plan.keys.steps_ahead and feed is self.context.feeds[0]
        begun: tuple[Step, Callable[[], Written]] | None = None
        while begun := begun or self._begin(feed, next(steps, None)):
            step, written, begun, later = begun[0], begun[1](), None, None
            try:
                begun = self._begin(feed, next(steps, None)) if goes_ahead and self.steps_left > 1 else None
            except RunError as error:  # it is the next step's, and this one can still train
                later = error
            yield step, written
            if later:
                raise later

    def with_batches(self, feed: Feed, step: Step, groups: Sequence[Group]) -> Step:
        """A batch's rows are then pairs: a group's number, and an episode's in that."""
        prompts: dict[int, Sample] = {}

        def joined(row: tuple[int, int]) -> list[Sample]:
            if row[0] not in prompts:
                prompts[row[0]] = self._prompt(feed, groups[row[0]].size)
            episode = groups[row[0]].episodes[row[1]]
            return [prompts[row[0]].followed_by(episode.ids, episode.is_written)]

        sizes = [
            RowSize((number, member), (length,), len(episode.log_probs), size.image_tokens, length)
            for number, (size, episodes) in enumerate(groups)
            for member, episode in enumerate(episodes)
            for length in [size.tokens - self.keys.max_new_tokens + len(episode.ids)]
        ]
        batches = feed.batches(step := step._replace(sizes=sizes), joined)
        for index, batch in enumerate(batches if self.servers else ()):
            of_engine = [one for number, member in batch.rows for one in groups[number].episodes[member].log_probs]
            batches[index] = batch.noting(of_engine=torch.tensor(of_engine))
        return step._replace(batches=batches)

    def gaps(self, log_probs: Tensor, batch: Batch) -> Tensor:
        """The trainer's log-probabilities less the engine's, which top_p may have raised by up to -log(top_p)."""
        gaps = log_probs.detach() - batch.notes["of_engine"]
        return gaps - gaps.clamp(math.log(self.top_p), 0)

    def _prompt(self, feed: Feed, size: RowSize) -> Sample:
        return self.encode_prompt(feed.schedule.dataset.read(size.row), self.context.encoder)

    def _begin(self, feed: Feed, step: Step | None) -> tuple[Step, Callable[[], Written]] | None:
        """Each copy of the model takes a share of the prompts. All ranks must then call for the result."""
        if step is None or not step.sizes:
            return step and (step, list)
        keys, mesh, after = self.keys, self.stage.mesh, step.window.after
        own = mesh.own_share(range(len(step.sizes))) if mesh.is_output_rank or not self.servers else []
        seed = f"{self.engine.seed}/{after.epoch}/{after.offset}"
        prompts = [Prompt(self._prompt(feed, step.sizes[number]), f"{seed}/{number}") for number in own]
        sampling = Sampling(
            keys.max_new_tokens,
            self.context.stop_ids,
            keys.temperature,
            self.top_p,
            count=self.group_size,
            batch_size=keys.rollout_batch_size,
            pack_tokens=feed.packer.micro_batch_size * feed.packer.max_length,
        )
        write = partial(write_episodes, prompts, sampling, self.chat, self.tools)
        if self.servers:
            return step, self.servers.begin(partial(write, self.servers.generate, lambda work: work()))

        def share(work: Callable[[], Any]) -> Any:
            return mesh.gather_from_replicas(work() if mesh.is_output_rank else None)[mesh.dp_rank]

        return step, lambda: write(partial(self.sampler, self.stage), share) * mesh.is_output_rank
