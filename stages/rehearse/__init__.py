"""Runs a job's tiny twin on local CPU ranks, beside the stock model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from checkpointing.resume import find_start
from conf.environment import Rank
from conf.errors import RunError, Stopped
from models.building import parse_config
from ops.linear import local
from planning.plan import Plan
from run_folder.files import spell_count
from run_folder.names import EXPORT
from stages.rehearse.plan import not_checked, plan_rehearsal
from stages.rehearse.stock_check import StockCheck, add_plain_adapter
from stages.train import joined, run_stages
from training.loop import Trainer
from training.trainer import build_trainer


def rehearse(real: Plan, scratch: Path, launch: Callable[[Callable[[Plan, Rank], None], Plan, int], None]) -> None:
    disable_progress_bar()
    twin = plan_rehearsal(real, scratch)
    layout = twin.layout
    log = logging.getLogger("upslope")
    log.info(
        f"Rehearsing with a tiny version of the model ({twin.parameters:,} parameters) on "
        f"{spell_count(layout.world_size, 'CPU rank')}: {layout.describe()}"
    )
    launch(_rehearse_rank, twin, layout.world_size)
    log.info(f"The rehearsal passed. It could not check {not_checked(real)}.")


def _rehearse_rank(plan: Plan, rank: Rank) -> None:
    disable_progress_bar()
    with joined(plan, rank) as mesh:
        stock = _stock_model(plan) if rank.index == 0 else None
        trainer = build_trainer(plan, mesh)
        for pause in (plan.steps - 1, None) if plan.settings.checkpoint and plan.steps > 1 else (None,):
            check = StockCheck(trainer, stock, plan.model.weights is not None)
            if run_stages(plan, trainer, [check], partial(_should_stop, trainer, pause, rank)):
                break
            if trainer.position.step != pause:
                raise Stopped("A signal stopped the rehearsal.")
            plan, trainer = _resumed(plan, trainer)
        if plan.settings.exports:
            check.check_export(plan.settings.output_dir / EXPORT)


def _should_stop(trainer: Trainer, pause: int | None, rank: Rank) -> bool:
    return trainer.position.step == pause or rank.stop_requested()


def _resumed(plan: Plan, before: Trainer) -> tuple[Plan, Trainer]:
    plan = replace(plan, start=find_start(plan.settings, plan.warnings.append))
    after = build_trainer(plan, before.engine.stage.mesh)
    saved, loaded = before.state(), after.state()
    for name, tensor in saved.items():
        if name not in loaded or not torch.equal(local(tensor), local(loaded[name])):
            raise RunError(f"The rehearsal failed: {name} differs after a save and a resume.")
    return plan, after


def _stock_model(plan: Plan) -> Any:
    skeleton = plan.model.skeleton()
    options = {
        "config": parse_config(plan.model.files.config),
        "dtype": torch.float32,
        "experts_implementation": "eager",
    }
    stock = type(skeleton).from_pretrained(plan.model.files.folder, attn_implementation="eager", **options)
    trained = {name for name, one in skeleton.named_parameters(remove_duplicate=False) if one.requires_grad}
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(name in trained)
    if plan.model.adapter:
        add_plain_adapter(stock, plan.model.adapter.shape)
    return stock
