"""Assembles one rank's trainer and its callbacks from the plan."""

import logging
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from checkpointing.checkpointer import Checkpointer
from checkpointing.hf_files import write_passed_on
from checkpointing.identity import digest_data_files
from checkpointing.shards import ShardFiles
from checkpointing.state import load_optimizer, load_weights
from conf.settings import build_task
from conf.tasks import start_task
from data.feed import Feed, FeedRank
from data.packing import Packer
from data.plan import make_loader, make_schedule
from data.prefixes import count_repeated
from data.samples import SampleEncoder
from data.schedule import Step
from models.loading import build_model
from models.operators import compile_blocks
from models.stage import Stage
from models.tokenizer import find_stop_ids
from ops.device import DTYPES, configure_compiler, measure_tflops
from ops.feature_trials import Features
from ops.fp8 import DelayedScaling
from ops.self_check import self_check
from parallel.mesh import Mesh
from planning.plan import Plan
from run_folder.names import CUT_ROWS, METRICS, PROFILE
from training.callbacks import Callback
from training.callbacks.best import BestStep
from training.callbacks.cut_rows import CutRows
from training.callbacks.metrics import Display, Metrics, Progress, TensorBoard, WeightsAndBiases
from training.callbacks.profiling import Profiler
from training.callbacks.saving import Saving
from training.callbacks.validation import Validation
from training.companion import FrozenModel
from training.engine import Engine
from training.loop import Trainer
from training.optimizer import lr_scales, parameter_groups
from training.policy import TaskContext
from training.rollouts.servers import Servers
from training.tasks import Task

log = logging.getLogger("upslope")


def build_trainer(plan: Plan, mesh: Mesh) -> Trainer:
    settings, model, task = plan.settings, plan.model, build_task(plan.settings.task)
    encoder = model.encoder(plan.data.limit)
    assert encoder and plan.manifest and plan.model_files
    _check_kernels(plan, mesh)
    checkpointer = Checkpointer(settings, plan.manifest, plan.model_files, mesh)
    saved = checkpointer.restore(plan.start)
    if dist.get_rank() == 0 and model.weights:
        write_passed_on(model.weights.unused, plan.model_files)
    mesh.all_gather_object("written")

    position, files = plan.start.position(saved, settings.seed), ShardFiles(saved.folder) if saved else None
    servers = Servers(plan, mesh) if plan.engine and position.step < plan.steps else None
    restore = partial(load_weights, files=files, adapter_only=model.adapter is not None) if files else None
    stage = build_stage(plan, mesh, encoder.images, restore)
    scaled = ((weight, plan.lr_scales.get(name)) for name, weight in stage.model.named_parameters())
    rates: Any = {weight: scale * settings.optimizer.lr for weight, scale in scaled if scale is not None}
    optimizer = settings.optimizer.bind()(parameter_groups(stage.parameters(), rates))
    if resumed := files if plan.start.load_optimizer else None:
        load_optimizer(stage, optimizer, resumed)
    engine = Engine(stage, position.dropout_seed, position.dropout_offset, plan.task.dropout)
    feed = _build_feed(plan, mesh, task, encoder, position.order_seed)
    feeds = [feed, *(feed.once_through(dataset) for dataset in plan.data.validation)]
    stop_ids = find_stop_ids(encoder.chat, model.files.config, plan.model_files, plan.task.rollout_rows > 0)
    batches = settings.train.validation_batches
    companions = {key: _build_companion(plan, mesh, key) for key in plan.companions}
    if servers:
        servers.serve(stage)
    context = TaskContext(
        engine, encoder, stop_ids, feeds, plan.steps, batches, settings.output_dir, companions, servers
    )
    start_task(task, context, resumed)
    return Trainer(
        engine=engine,
        task=task,
        feed=feed,
        optimizer=optimizer,
        schedule=partial(settings.scheduler.bind(), settings.optimizer.lr, plan.steps),
        lr_scales=lr_scales(optimizer, settings.optimizer.lr),
        steps=plan.steps,
        max_grad_norm=settings.train.max_grad_norm,
        position=position,
        checkpointer=checkpointer,
    )


def _check_kernels(plan: Plan, mesh: Mesh) -> None:
    settings, model = plan.settings, plan.model
    decodes = plan.ranks_generate or settings.evaluates
    features = Features(decodes, model.adapter is not None, bool(model.quantised), settings.fp8)
    if passed := self_check(settings.hardware.self_check, plan.kernels, features, plan.traits, mesh.device):
        mesh.all_gather_object("checked")
        log.info(passed)


def build_stage(plan: Plan, mesh: Mesh, vision: Any, restore: Callable[[nn.Module], None] | None = None) -> Stage:
    settings, dtype, generates = plan.settings, DTYPES[plan.devices.precision], plan.ranks_generate
    stage = build_model(
        plan.model, mesh, plan.kernels, dtype, vision=vision, trains=True, generates=generates, restore=restore
    )
    if stage.family.router_bias and not stage.has_adapter and "language" not in settings.model.freeze:
        stage.router_bias_rate = settings.train.router_bias_rate
    if settings.train.compile:  # which joins layers, as FP8's scales must know
        configure_compiler(mesh.device)
        compile_blocks(stage.model, stage.family)
    layers = [module for name, module in stage.model.named_modules() if name in plan.fp8_layers]
    if settings.fp8 and layers:
        stage.fp8 = DelayedScaling(settings.fp8, layers, mesh.device)
    if settings.fp8:
        stage.least_repeated = None  # a shared token's summed gradient would make the scales depend on the packs
    return stage


def _build_companion(plan: Plan, mesh: Mesh, key: str) -> FrozenModel:
    (spec, kernels), dtype = plan.companions[key], DTYPES[plan.devices.precision]
    encoder = spec.encoder()
    assert encoder is not None
    stage = build_model(spec, mesh, kernels, dtype, vision=encoder.images, trains=False, generates=False)
    return FrozenModel(Engine(stage, 0, 0, dropout=False), encoder, build_packer(plan), spec.positions)


def build_packer(plan: Plan) -> Packer:
    layout = plan.layout
    return Packer(
        ranks=layout.dp,
        least_count=layout.pp,
        micro_batch_size=plan.layout.micro_batch_size,
        max_length=plan.data.max_length,
        packing=plan.packs,
        work=plan.estimate.flops.of_row,
        count_step=layout.pp if layout.virtual_stages > 1 else 1,
    )


def _build_feed(plan: Plan, mesh: Mesh, task: Task, encoder: SampleEncoder, order_seed: int) -> Feed:
    settings, layout = plan.settings, mesh.layout
    return Feed(
        loader=make_loader(settings, task, plan.data.train, encoder, plan.data.room),
        schedule=make_schedule(settings, plan.task, plan.data, order_seed),
        packer=build_packer(plan),
        rank=FeedRank(
            index=dist.get_rank(),
            world_size=layout.world_size,
            dp_rank=mesh.dp_rank,
            needs_pixels=mesh.is_first_stage,
        ),
        all_gather_object=mesh.all_gather_object,
        workers=settings.data.workers,
        rows_at_once=max(plan.data.rows_a_step, layout.world_size),
    )


def build_callbacks(plan: Plan, trainer: Trainer, saving: Saving | None, best: BestStep) -> list[Callback]:
    stage, settings, run = trainer.engine.stage, plan.settings, plan.settings.output_dir
    keys, leads = settings.observe, dist.get_rank() == 0
    metrics = Metrics(
        run / METRICS,
        _displays(plan, trainer.position.step) if leads else [],
        stage.mesh,
        partial(_own_flops, plan, stage.least_repeated),
        sum(stage.mesh.all_gather_object(plan.devices.peak_tflops or measure_tflops(stage.mesh.device, stage.dtype))),
        saving.take_seconds if saving else lambda: 0.0,
    )
    cut_rows = CutRows(run / CUT_ROWS, trainer.feed) if leads else None
    feeds = [trainer.feed.once_through(dataset) for dataset in plan.data.validation]
    validation = Validation(trainer, feeds, settings.train, metrics, cut_rows, best) if feeds else None
    window = keys.profile_steps if dist.get_rank() in keys.profile_ranks else None
    profiler = Profiler(window[0], window[1], run / PROFILE) if window else None
    callbacks = (trainer.task, validation, *(own.bind()() for own in keys.callbacks), metrics, best, cut_rows, profiler)
    return [callback for callback in callbacks if isinstance(callback, Callback)]


def _own_flops(plan: Plan, least_repeated: float | None, step: Step) -> float:
    """This rank's part of a step's arithmetic, in which a shared prefix counts once."""
    flops, layout = plan.estimate.flops, plan.layout
    spared = sum(count_repeated(batch, least_repeated) for batch in step.batches) if least_repeated else 0
    return (flops.count(step.sizes) - layout.dp * spared * flops.per_token) * plan.task.updates / layout.world_size


def name_validation_set(plan: Plan) -> int:
    keys = [*map(digest_data_files, plan.data.validation), plan.settings.train.validation_batches]
    return zlib.crc32(repr(keys).encode())


def _displays(plan: Plan, done: int) -> list[Display]:
    keys, run = plan.settings.observe, plan.settings.output_dir
    displays: list[Display] = [TensorBoard(run, done)] if keys.tensorboard else []
    displays += [WeightsAndBiases(run, keys.wandb_project)] if keys.wandb_project else []
    return [Progress(done, plan.steps, plan.settings.train.log_steps), *displays]
