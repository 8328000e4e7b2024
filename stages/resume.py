"""One rank's part in picking the checkpoint to start from, and in setting the run's folder back to it."""

import logging
import shutil

import torch.distributed as dist

from conf.errors import UserError
from models import saved_runs
from models.saved_runs import Saved
from parallel.mesh import Mesh
from planning.plan import Plan
from training.saving import RECORDS

log = logging.getLogger("upslope")


def open_start(plan: Plan, mesh: Mesh) -> Saved | None:
    """The best candidate whose files match their checksums. Each rank reads a share of them."""
    start, chosen, damaged = plan.start, None, list(plan.start.damaged)
    for saved in start.candidates:
        found = [
            damage for damage in mesh.exchange(saved.find_damage(dist.get_rank(), dist.get_world_size())) if damage
        ]
        if not found:
            chosen = saved
            break
        if saved is start.candidates[-1]:
            raise UserError(
                f"{saved.folder} is damaged: {found[0]}. No earlier checkpoint is left. "
                "Restore one from a copy, or start in a new output_dir."
            )
        if dist.get_rank() == 0:
            log.warning(f"{saved.folder} is damaged: {found[0]}.")
        damaged.append(saved.folder)
    if dist.get_rank() == 0:
        for folder in damaged:
            saved_runs.set_aside(folder)
        saved_runs.remove_unfinished(plan.settings.checkpoint_dir)
        _restore_records(plan, chosen if start.load_optimizer else None)
        if chosen:
            log.info(f"{'Resuming from' if start.load_optimizer else 'Starting from the weights of'} {chosen.folder}")
    mesh.exchange("set back")
    return chosen


def _restore_records(plan: Plan, saved: Saved | None) -> None:
    for name in RECORDS:
        (plan.settings.output_dir / name).unlink(missing_ok=True)
        if saved and name in saved.manifest.files:
            shutil.copyfile(saved.folder / name, plan.settings.output_dir / name)
