"""Plans a job, and tells the user and the output folder about it."""

import json
from pathlib import Path

from conf.schema import Settings
from conf.settings import write_settings
from planning.hardware import Placement
from planning.plan import Plan
from planning.planner import make_plan
from stages.logs import log_to


def plan_job(settings: Settings, placement: Placement, scratch: Path, writes: bool) -> Plan:
    plan = make_plan(settings, placement, scratch)
    if writes:
        write_settings(plan.settings, settings.output_dir / "config.yaml")
        content = json.dumps(plan.to_json(), indent=2, ensure_ascii=False)
        (settings.output_dir / "plan.json").write_text(content + "\n", encoding="utf-8")
    log = log_to(settings.output_dir if writes else None)
    log.info(plan.describe())
    for warning in plan.warnings:
        log.warning(warning)
    return plan


def frozen_settings(plan: Plan) -> Settings:
    """The settings with all that the plan has settled, for a job that plans again on its nodes."""
    settings, source = plan.settings, plan.source
    model: dict[str, str | None] = {"revision": source.revision}
    if settings.model.path and source.folder and source.revision is None:
        model["path"] = str(source.folder)
    if source.vision_folder:
        model["vision_path"] = str(source.vision_folder)
    if settings.model.tokenizer_path:
        model["tokenizer_path"] = str(source.own_tokenizer_folder or source.tokenizer_folder)
    return settings.changed(
        model=model,
        hardware={"device": plan.placement.device, "env": plan.placement.environment},
        stages=["train", "export"] if settings.exports else ["train"],
    )
