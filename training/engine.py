"""Runs a step's micro-batches through a stage, under any layout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from conf.errors import UserError
from conf.tasks import spec_of
from data.batch import Batch
from data.schedule import Step
from models.balancing import move_router_biases
from models.sharding import partial_parameters
from models.stage import Score, Stage
from ops.linear import local
from ops.predictions import Predictions
from ops.randomness import seed_everything
from parallel.data_parallel import prepare_backward, release_gathered_weights
from parallel.gradients import reduce_tied, reduce_tp_replicas, squared_norm_share
from parallel.pipeline import run_pipeline
from training.optimizer import step_from_host
from training.tasks import Scored, Task


@dataclass(frozen=True)
class Engine:
    stage: Stage
    seed: int
    seed_offset: int  # added to a step's number
    dropout: bool = True

    def compute_gradients(self, task: Task, step: Step, number: int) -> tuple[dict[str, float], float]:
        """Leave the whole step's gradients on the weights, and return its losses and their norm on every rank."""
        stage, mesh = self.stage, self.stage.mesh
        names, totals, score = self._scoring(task, task.divisor(step))
        stage.model.train(self.dropout)
        self._run(step.batches, score, number + self.seed_offset, step.tokens)
        if stage.fp8:
            stage.fp8.end_step(number, mesh.stage_groups)
        reduce_tp_replicas(stage.parameters(), partial_parameters(stage), mesh)
        if stage.is_tied and mesh.is_first_stage != mesh.is_last_stage:
            for parameter in stage.model.get_submodule(stage.head_name).parameters():
                reduce_tied(parameter, mesh)
        losses = (loss for part in stage.balances.values() for loss in part.losses.values())
        balancing, own = sum(losses, torch.zeros_like(totals[0])), stage.own_parameters().values()
        balancing = balancing / (1 if stage.family.splits_experts else mesh.layout.tp)
        shares = torch.cat([totals * mesh.is_output_rank, torch.stack([balancing, squared_norm_share(own, mesh)])])
        dist.all_reduce(shares)
        *sums, of_balancing, squared_norm = shares.tolist()  # the step's one wait for the device
        metrics = dict(zip(names, sums, strict=True)) | {"loss": sums[0] + of_balancing}
        parts = {"load_balancing_loss": of_balancing} if stage.balancing_weight else {}
        return spec_of(task).over_own_rows(metrics) | parts, math.sqrt(squared_norm)

    @torch.no_grad()
    def summed_metrics(self, task: Task, step: Step) -> dict[str, float]:
        """The task's loss and metrics over a whole step, before they are divided. Forward only, and no dropout."""
        names, totals, score = self._scoring(task, 1)
        self._forward(step.batches, score)
        dist.all_reduce(totals.mul_(self.stage.mesh.is_output_rank))
        return dict(zip(names, totals.tolist(), strict=True))

    @torch.no_grad()
    def predict(self, batches: Sequence[Batch], read: Callable[[Predictions], Tensor]) -> list[Tensor]:
        """A forward-only pass without dropout. The last stage gets what `read` gives for each micro-batch."""
        results = []

        def score(predictions: Predictions, _: Batch) -> Tensor:
            results.append(read(predictions))
            return results[-1].new_zeros((), dtype=torch.float32)

        self._forward(batches, score)
        return results

    def log_probs(self, batches: Sequence[Batch], temperature: float = 1) -> list[Tensor]:
        return self.predict(batches, lambda predictions: predictions.at(temperature).log_probs())

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_(
            [local(p.grad) for p in self.stage.parameters() if p.grad is not None] or [Tensor()], factor
        )

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        stage = self.stage
        step_from_host(optimizer) if stage.mesh.layout.offload_optimizer else optimizer.step()
        optimizer.zero_grad()
        if stage.family.router_bias and stage.router_bias_rate:
            balances, groups = list(stage.balances.values()), stage.mesh.stage_groups
            move_router_biases(balances, stage.family.router_bias, stage.router_bias_rate, groups)

    def _scoring(self, task: Task, divisor: float) -> tuple[tuple[str, ...], Tensor, Score]:
        """The names of the task's sums, where they gather, and the function that adds a micro-batch's."""
        names = ("loss", *spec_of(task).metrics)
        totals = torch.zeros(len(names), device=self.stage.mesh.device)

        def score(predictions: Predictions, batch: Batch) -> Tensor:
            scored = task.loss(predictions, batch)
            loss, metrics = scored if isinstance(scored, Scored) else (scored, ())
            if len(metrics) != len(names) - 1:
                raise UserError(
                    f"The task's loss returns {len(metrics)} sum(s) beside itself, but its spec names the metrics "
                    f"{list(names[1:])}. Return Scored(loss, sums), with a sum for each."
                )
            totals.add_(torch.stack([loss.detach(), *metrics]) / divisor)
            return loss / divisor

        return names, totals, score

    def _forward(self, batches: Sequence[Batch], score: Score) -> None:
        self.stage.eval()
        self._run(batches, score, number=0, tokens=None)
        self.stage.train()

    def _run(self, batches: Sequence[Batch], score: Score, number: int, tokens: int | None) -> None:
        stage, mesh = self.stage, self.stage.mesh
        backward, place = torch.is_grad_enabled(), (mesh.pp_rank, mesh.data_rank)
        # TP ranks share a seed, because they must draw the same numbers wherever they replicate work.
        stage.load_step(
            batches, score, lambda index, *chunk: seed_everything(self.seed, number, index, *place, *chunk), tokens
        )
        if mesh.layout.pp > 1:
            run_pipeline(stage, len(batches), stage.new_buffer(torch.device("meta")), mesh, backward)
        else:
            for index in range(len(batches)):
                prepare_backward(stage, mesh, is_last=index == len(batches) - 1)
                loss = stage(index=index)
                if loss.requires_grad:  # not so for text alone, where only a vision part trains
                    loss.backward()
        release_gathered_weights(stage)
