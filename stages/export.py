"""One rank's part in writing the run's Hugging Face folder."""

import logging

from conf.errors import RunError
from models.export import export_model
from models.stage import Stage
from planning.plan import Plan

log = logging.getLogger("upslope")


def export(plan: Plan, stage: Stage) -> None:
    folder = plan.settings.output_dir / "hf"
    try:
        export_model(stage, plan.source, plan.weights, folder)
    except OSError as error:
        raise RunError(f"The export to {folder} failed: {error}") from None
    log.info(f"Exported the model to {folder}")
