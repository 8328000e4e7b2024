"""Runs a job's tiny twin on local CPU ranks, beside the stock model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from conf.layout import Rank
from models.building import build_skeleton
from planning.plan import Plan
from planning.rehearsal import not_checked, plan_rehearsal
from stages.logs import log_to
from stages.train import build_trainer, joined, run_stages
from training.stock_check import StockCheck


def rehearse(real: Plan, scratch: Path, launch: Callable[[Callable[[Plan, Rank], None], Plan, int], None]) -> None:
    disable_progress_bar()
    twin = plan_rehearsal(real, scratch)
    layout = twin.placement.layout
    log = log_to(real.settings.output_dir)
    log.info(
        f"Rehearsing with a twin of {twin.parameters:,} parameters on {layout.world_size} CPU rank(s): "
        f"dp {layout.dp} x tp {layout.tp} x pp {layout.pp}"
    )
    launch(_rehearse_rank, twin, layout.world_size)
    log.info(f"The rehearsal passed. It could not check {not_checked(real)}.")


def _rehearse_rank(plan: Plan, rank: Rank) -> None:
    disable_progress_bar()
    with joined(plan, rank) as mesh:
        trainer = build_trainer(plan, mesh)
        check = StockCheck(trainer, _stock_model(plan) if rank.index == 0 else None, plan.weights is not None)
        run_stages(plan, trainer, [check])
        if "export" in plan.settings.stages:
            check.check_export(plan.settings.output_dir / "hf")


def _stock_model(plan: Plan) -> Any:
    skeleton = build_skeleton(plan.settings.model.target, plan.source.config, plan.settings.model.freeze)
    stock = type(skeleton).from_pretrained(plan.source.folder, dtype=torch.float32, experts_implementation="eager")
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(skeleton.get_parameter(name).requires_grad)
    return stock
