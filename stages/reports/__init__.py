"""A run's or a sweep's report.html, made from the files in its folder. The page has no script and loads nothing."""

import json
import os
import platform
import shlex
import statistics
import sys
from collections import Counter
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from conf.schema import Settings
from stages.folder import read_rows, read_status, replace_file

REPORT = "report.html"
_COMMANDS = "commands.jsonl"
_PACKAGES = ("upslope", "torch", "torch_npu", "transformers", "tokenizers", "datasets", "lm-eval")
_SHOWN_TEXTS = 8


def note_command(settings: Settings) -> None:
    """A job that Slurm starts has no overrides. Its submitter has noted them."""
    if "SUBMITIT_EXECUTOR" in os.environ and not settings.overrides and (settings.output_dir / _COMMANDS).exists():
        return
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    arguments = zip(["", *sys.argv], sys.argv, strict=False)
    flags = [
        word for before, word in arguments if any(w.startswith(("--config-", "-cd", "-cn")) for w in (before, word))
    ]
    overrides = [override for override in settings.overrides if not override.startswith("output_dir=")]
    program = ["upslope"] if Path(sys.argv[0]).name == "upslope" else ["python", "train.py"]
    command = shlex.join([*program, *overrides, f"output_dir={settings.output_dir}", *dict.fromkeys(flags)])
    row = {
        "time": f"{datetime.now():%Y-%m-%d %H:%M}",
        "folder": str(Path.cwd()),
        "command": command,
        "versions": versions,
    }
    with (settings.output_dir / _COMMANDS).open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def write_run_report(run: Path) -> None:
    from stages.reports import charts, pictures

    plan, metrics, evaluation = (
        _read_json(run / "plan.json"),
        read_rows(run / "metrics.jsonl"),
        _read_json(run / "evaluation.json"),
    )
    config = path.read_text(encoding="utf-8") if (path := run / "config.yaml").exists() else ""
    generations = read_rows(run / "generations.jsonl")[:_SHOWN_TEXTS]
    model = (yaml.safe_load(config) or {}).get("model", {})
    _write(
        run,
        "run.jinja",
        title=model.get("path") or model.get("name") or run.name,
        status=read_status(run),
        plan=plan,
        metrics=metrics,
        speed=statistics.median(row["tokens_per_s"] for row in metrics) if metrics else None,
        charts=charts.draw_curves({"": metrics}),
        layout=pictures.draw_layout(plan) if plan else None,
        losses=Counter(row["action"] for row in read_rows(run / "cut_rows.jsonl")),
        evaluation=evaluation,
        grids={row["task"]: charts.draw_grid(**row["grid"]) for row in evaluation.get("results", ()) if "grid" in row},
        generations=[row | {"images": pictures.thumbnails(row["images"])} for row in generations],
        completions=read_rows(run / "completions.jsonl")[-_SHOWN_TEXTS:],
        commands=read_rows(run / _COMMANDS),
        config=config,
    )


def write_sweep_report(folder: Path, rows: list[dict[str, Any]]) -> None:
    from stages.reports import charts

    runs = {f"run {row['run']}": folder / str(row["run"]) for row in rows}
    scores = [
        {f"{one['task']} {one['metric']}": one["score"] for one in results if not one["part_of"]}
        for results in (_read_json(run / "evaluation.json").get("results", ()) for run in runs.values())
    ]
    table = [row | own for row, own in zip(rows, scores, strict=True)]
    _write(
        folder,
        "sweep.jinja",
        title=f"A sweep of {len(rows)} runs",
        rows=table,
        columns=[key for key in dict.fromkeys(key for row in table for key in row) if key not in ("run", "error")],
        colours=charts.COLOURS,
        charts=charts.draw_curves({name: read_rows(run / "metrics.jsonl") for name, run in runs.items()}),
    )


def _write(folder: Path, template: str, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters["number"] = _spell
    page = environment.get_template(template).render(folder=folder, **values)
    replace_file(folder / REPORT, page.encode(errors="replace").decode())


def _spell(value: Any) -> Any:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"
    return value or ""


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
