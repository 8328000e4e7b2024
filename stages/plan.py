"""Plans a job, and tells the user and the output folder about it."""

import json
from pathlib import Path

from conf.schema import Settings
from conf.settings import write_settings
from evaluation.inspection import Inspection
from planning.hardware import Placement
from planning.plan import Plan
from planning.planner import make_plan
from stages.export import export_checkpoint
from stages.logs import log_to


def plan_job(
    settings: Settings, placement: Placement, scratch: Path, writes: bool
) -> tuple[Plan | None, Inspection | None]:
    plan = make_plan(settings, placement, scratch) if "train" in settings.stages else None
    if plan:
        settings, placement = plan.settings, plan.placement
    elif settings.stages[0] == "export":
        export_checkpoint(settings)
    lacks_export = settings.dry_run and settings.stages[0] == "export"
    inspection = Inspection.of(settings, placement, plan) if settings.inspects and not lacks_export else None
    if writes and (plan or not (settings.output_dir / "plan.json").exists()):
        write_settings(settings, settings.output_dir / "config.yaml")
    if writes and plan:
        content = json.dumps(plan.to_json(), indent=2, ensure_ascii=False)
        (settings.output_dir / "plan.json").write_text(content + "\n", encoding="utf-8")
    log = log_to(settings.output_dir if writes else None)
    log.info("\n".join(part.describe() for part in (plan, inspection) if part))
    for warning in plan.warnings if plan else placement.warnings:
        log.warning(warning)
    return plan, inspection


def frozen_settings(settings: Settings, placement: Placement, plan: Plan | None) -> Settings:
    """The settings with all that the plan has settled, for a job that plans again on its nodes."""
    stages: list[str] = [stage for stage in settings.stages if stage in ("evaluate", "generate")]
    model: dict[str, str | None] = {}
    if plan:
        settings, source, stages = plan.settings, plan.source, ["train", *["export"] * settings.exports, *stages]
        model["revision"] = source.revision
        if source.vision_folder:
            model["vision_path"] = str(source.vision_folder)
        if settings.model.tokenizer_path:
            model["tokenizer_path"] = str(source.own_tokenizer_folder or source.tokenizer_folder)
        if settings.model.path and source.folder and source.revision is None:
            model["path"] = str(source.folder)
    hardware = {"device": placement.device, "env": placement.environment}
    return settings.changed(model=model, hardware=hardware, stages=stages)
