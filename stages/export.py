"""Writes the run's Hugging Face folder: from its ranks after training, or from a checkpoint on one CPU."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import RunError, UserError
from conf.schema import Settings
from models.export import Writers, export_model
from models.saved_runs import MODEL_FILES
from models.stage import Stage
from ops.device import DTYPES
from parallel.sharded_files import ShardFiles
from parallel.shards import gather
from planning.plan import Plan
from planning.resume import find_for_export
from stages.logs import log_to
from training.state import weight_key

log = logging.getLogger("upslope")


def export(plan: Plan, stage: Stage) -> None:
    assert plan.model_files is not None
    mesh, parameters = stage.mesh, stage.own_weights()
    with _reported(plan.settings.output_dir / "hf") as folder:
        export_model(
            {name: plan.described_weights[name] for name in parameters},
            lambda name, buffer: gather(parameters[name], buffer),
            plan.model_files,
            folder,
            torch.empty(0, dtype=stage.dtype, device=mesh.device),
            Writers(mesh.exchange, mesh.pp_rank, mesh.leads_stage),
        )


def export_checkpoint(settings: Settings) -> None:
    log_to(settings.output_dir)
    folder = settings.output_dir / "hf"
    if folder.exists() and settings.checkpoint and settings.checkpoint.start_path:
        raise UserError(f"{folder} holds an earlier export. Choose another output_dir, or delete that one.")
    saved = find_for_export(settings, log.warning)
    weights, files = saved.manifest.weights, ShardFiles(saved.folder)
    precision = saved.manifest.precision if settings.train.precision == "auto" else settings.train.precision
    log.info(f"{'Would export' if settings.dry_run else 'Exporting'} {saved.folder} in {precision}")

    def read(name: str, buffer: Tensor) -> Tensor:
        whole = buffer[: math.prod(weights[name].shape)].view(weights[name].shape)
        files.read_into({weight_key(name): whole})
        return whole

    if not settings.dry_run:
        with _reported(folder):
            like = torch.empty(0, dtype=DTYPES[precision])
            export_model(weights, read, saved.folder / MODEL_FILES, folder, like, Writers())


@contextmanager
def _reported(folder: Path) -> Iterator[Path]:
    try:
        yield folder
    except OSError as error:
        raise RunError(f"The export to {folder} failed: {error}. Make room, and repeat the command.") from None
    log.info(f"Exported the model to {folder}")
