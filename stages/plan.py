"""Plans a job, and tells the user and the output folder about it."""

import json
from pathlib import Path

from conf.schema import Settings
from conf.settings import write_settings
from planning.hardware import Placement
from planning.plan import Plan
from planning.planner import make_plan
from stages.logs import log_to


def plan_job(settings: Settings, placement: Placement, scratch: Path) -> Plan:
    plan = make_plan(settings, placement, scratch)
    write_settings(settings, settings.output_dir / "config.yaml")
    content = json.dumps(plan.to_json(), indent=2, ensure_ascii=False)
    (settings.output_dir / "plan.json").write_text(content + "\n", encoding="utf-8")
    log = log_to(settings.output_dir)
    log.info(plan.describe())
    for warning in plan.warnings:
        log.warning(warning)
    return plan
