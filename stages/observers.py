"""All that watches a run, in the order in which it is called."""

import torch.distributed as dist

from conf.demands import demands_of
from ops.device import measure_tflops
from planning.plan import Plan
from training.callbacks import Callback
from training.cut_rows import CutRows
from training.dashboards import Display, TensorBoard, WeightsAndBiases
from training.loop import Trainer
from training.metrics import Metrics
from training.profiling import Profiler
from training.progress import Progress
from training.saving import Saver
from training.validation import Validation


def build_observers(plan: Plan, trainer: Trainer, saver: Saver | None) -> list[Callback]:
    stage, settings, run = trainer.engine.stage, plan.settings, plan.settings.output_dir
    keys, leads = settings.observe, dist.get_rank() == 0
    metrics = Metrics(
        run / "metrics.jsonl",
        _displays(plan, trainer.position.step) if leads else [],
        stage.mesh,
        lambda step: plan.sizing.flops.count(step.sizes) * demands_of(trainer.task).updates,
        sum(stage.mesh.exchange(plan.placement.peak_tflops or measure_tflops(stage.mesh.device, stage.dtype))),
        saver.take_seconds if saver else lambda: 0.0,
    )
    cut_rows = CutRows(run / "cut_rows.jsonl", trainer.feed) if leads else None
    feeds = [trainer.feed.once_through(dataset) for dataset in plan.data.validation]
    validation = Validation(trainer, feeds, settings.train, metrics, cut_rows) if feeds else None
    window = keys.profile_steps if dist.get_rank() in keys.profile_ranks else None
    profiler = Profiler(window[0], window[1], run / "profile") if window else None
    observers = (trainer.task, validation, *(own.bind()() for own in keys.callbacks), metrics, cut_rows, profiler)
    return [observer for observer in observers if isinstance(observer, Callback)]


def _displays(plan: Plan, done: int) -> list[Display]:
    keys, run = plan.settings.observe, plan.settings.output_dir
    displays: list[Display] = [TensorBoard(run, done)] if keys.tensorboard else []
    displays += [WeightsAndBiases(run, keys.wandb_project)] if keys.wandb_project else []
    return [Progress(done, plan.steps, plan.settings.train.log_steps), *displays]
