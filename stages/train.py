"""One rank's part in training: assemble the trainer from the plan, run it, and export."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist

from conf.layout import Rank
from data.feed import Feed, Reader
from data.order import Order
from data.packing import Packer
from data.samples import SampleEncoder
from models.building import build_skeleton
from models.loading import fill_model
from models.processing import load_encoder
from models.sharding import shard_model
from models.stage import Stage
from models.vision.adapter import VisionAdapter
from ops.device import DTYPES, measure_tflops, start_device
from ops.fp8 import DelayedScaling
from ops.self_check import check_kernels
from parallel.mesh import Mesh
from planning.plan import Plan
from stages.export import export
from stages.logs import log_to
from training.callbacks import Callback
from training.cut_rows import CutRows
from training.engine import Engine
from training.loop import Trainer
from training.metrics import Metrics
from training.optimizer import parameter_groups
from training.progress import Progress
from training.tasks import Task

log = logging.getLogger("upslope")


def train(plan: Plan, rank: Rank) -> None:
    with joined(plan, rank) as mesh:
        run_stages(plan, build_trainer(plan, mesh))


@contextmanager
def joined(plan: Plan, rank: Rank) -> Iterator[Mesh]:
    if rank.index == 0:
        log_to(plan.settings.output_dir)
    device = start_device(plan.placement.device, rank, plan.settings.train.deterministic)
    mesh = Mesh(plan.placement.layout, device)
    yield mesh
    # Not after an error: other ranks would not come, and the launcher ends them.
    mesh.exchange("done")
    dist.destroy_process_group()


def run_stages(plan: Plan, trainer: Trainer, watchers: Sequence[Callback] = ()) -> None:
    trainer.train([*_reporters(plan, trainer.engine.stage), *watchers])
    if "export" in plan.settings.stages:
        trainer.optimizer.state.clear()  # room for the tensors that the export gathers
        export(plan, trainer.engine.stage)


def build_trainer(plan: Plan, mesh: Mesh) -> Trainer:
    settings = plan.settings
    assert plan.source.tokenizer_folder is not None
    encoder, vision = load_encoder(plan.source.tokenizer_folder, plan.source.config, settings.data.max_length)
    _check_kernels(plan, mesh)
    stage = _build_stage(plan, mesh, vision)
    task = settings.task.bind()()
    return Trainer(
        engine=Engine(stage, settings.seed),
        task=task,
        feed=_build_feed(plan, mesh, task, encoder),
        optimizer=settings.optimizer.bind()(parameter_groups(stage.parameters())),
        schedule=partial(settings.scheduler.bind(), settings.optimizer.lr, plan.steps),
        steps=plan.steps,
        max_grad_norm=settings.train.max_grad_norm,
    )


def _check_kernels(plan: Plan, mesh: Mesh) -> None:
    wanted = plan.settings.hardware.self_check
    if wanted is True or (wanted == "auto" and mesh.device.type != "cpu"):
        count = check_kernels(plan.kernels, plan.traits, mesh.device)
        mesh.exchange("checked")
        log.info(f"The self-check passed: {count} kernel(s) equal eager's on every rank, forward and backward.")


def _build_stage(plan: Plan, mesh: Mesh, vision: VisionAdapter | None) -> Stage:
    settings = plan.settings
    skeleton = partial(build_skeleton, settings.model.target, plan.source.config, settings.model.freeze)
    stage = shard_model(
        skeleton(),
        plan.source.family,
        vision,
        layers=plan.stage_layers[mesh.pp_rank],
        mesh=mesh,
        kernels=plan.kernels,
        dtype=DTYPES[plan.placement.precision],
        recompute=plan.recompute,
        fill=partial(fill_model, skeleton=skeleton(), weights=plan.weights, seed=settings.seed),
    )
    layers = [module for name, module in stage.model.named_modules() if name in plan.fp8_layers]
    if settings.fp8 and layers:
        stage.fp8 = DelayedScaling(settings.fp8, layers, mesh.device)
    return stage


def _build_feed(plan: Plan, mesh: Mesh, task: Task, encoder: SampleEncoder) -> Feed:
    data, train, layout = plan.settings.data, plan.settings.train, mesh.layout
    return Feed(
        store=plan.store,
        encode=lambda conversation: task.samples(conversation, encoder),
        images=encoder.images,
        order=Order(
            plan.store.rows, train.global_batch_size, plan.epochs, plan.settings.seed if data.shuffle else None
        ),
        packer=Packer(layout.dp, layout.pp, train.micro_batch_size, data.max_length, data.packing),
        reader=Reader(
            rank=dist.get_rank(),
            world_size=layout.world_size,
            dp_rank=mesh.dp_rank,
            needs_pixels=mesh.is_first_stage,
            pin_memory=mesh.device.type != "cpu",
        ),
        exchange=mesh.exchange,
        workers=data.workers,
    )


def _reporters(plan: Plan, stage: Stage) -> list[Callback]:
    settings, mesh, leads = plan.settings, stage.mesh, dist.get_rank() == 0
    peak_tflops = sum(mesh.exchange(plan.placement.peak_tflops or measure_tflops(mesh.device, stage.dtype)))
    progress = Progress(plan.steps, settings.train.log_steps) if leads else None
    metrics = Metrics(
        settings.output_dir / "metrics.jsonl", progress, mesh, lambda step: plan.flops.count(step.sizes), peak_tflops
    )
    cut_rows = CutRows(settings.output_dir / "cut_rows.jsonl", plan.store, settings.data.max_length)
    return [metrics, cut_rows] if leads else [metrics]
