"""The evaluate and generate stages: their checks before launch, and each rank's part in them."""

import gc
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.schema import Settings
from evaluation.generation import Question, answer, encode_question, read_questions
from evaluation.needle import check_needle, make_case, run_needle
from evaluation.subject import Blueprint, Subject, count_positions
from models.building import parse_config
from models.processing import load_encoder
from models.source import Source, fetch_weights, find_source
from parallel.mesh import Mesh
from planning.hardware import Placement
from planning.inspection_checks import reads_export, with_base
from planning.plan import Plan
from planning.sizing import align
from stages.folder import replace_file

EVALUATION, GENERATIONS = "evaluation.json", "generations.jsonl"
_SHOWN_GENERATIONS = 4

log = logging.getLogger("upslope")


@dataclass(frozen=True)
class Inspection:
    settings: Settings
    placement: Placement
    model: Blueprint | None  # None: the export that the run is about to make
    base: Blueprint | None
    questions: list[Question]

    @classmethod
    def of(cls, settings: Settings, placement: Placement, plan: Plan | None) -> "Inspection":
        """Finds all that would go wrong after training, and downloads what the ranks will need."""
        model = base = None
        if plan is None:
            model = _blueprint(_of_export(settings) if reads_export(settings) else settings, placement)
        if "evaluate" in settings.stages and settings.evaluate.base:
            base = _blueprint(with_base(settings), placement)
        source = model.source if model else plan.source if plan else None
        assert source is not None
        questions = read_questions(settings, source.family.tower is not None) if "generate" in settings.stages else []
        _check(settings, source, plan.model_files if plan else source.tokenizer_folder, questions)
        return cls(settings, placement, model, base, questions)

    def describe(self) -> str:
        keys, layout = self.settings, self.placement.layout
        lines = {"model": str(self.model.settings.model.path), "layout": layout.describe()} if self.model else {}
        if "evaluate" in keys.stages:
            lines["evaluate"] = ", ".join(keys.evaluate.tasks) + ", beside the base model" * bool(self.base)
        lines |= {"generate": f"{len(self.questions):,} prompt(s)"} if self.questions else {}
        return "\n".join(["Plan"] * bool(self.model) + [f"  {topic:<12}{text}" for topic, text in lines.items()])


def inspect_model(job: Inspection, mesh: Mesh, stop_requested: Callable[[], bool]) -> None:
    settings, base_rows = job.settings, []
    if job.base:
        with (subject := _load(job.base, job.placement, mesh)).serving(stop_requested) as leads:
            base_rows = _evaluate(subject, settings) if leads else []
        del subject
    blueprint = job.model or _blueprint(_of_export(settings), job.placement)
    with (subject := _load(blueprint, job.placement, mesh)).serving(stop_requested) as leads:
        if leads and "evaluate" in settings.stages:
            _write_evaluation(job, blueprint, _evaluate(subject, settings), base_rows)
        if leads and job.questions:
            rows, path = (
                list(answer(subject, job.questions, settings.generate, settings.seed)),
                settings.output_dir / GENERATIONS,
            )
            replace_file(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
            for row in rows[:_SHOWN_GENERATIONS]:
                log.info(f"{row['prompt'][-200:]!r} -> {row['completion'][:2000]!r}")
            log.info(f"Wrote {len(rows):,} generation(s) to {path}")


def _of_export(settings: Settings) -> Settings:
    """The export has its template, its config's changes and its adapter in it."""
    is_alone = "train" not in settings.stages and settings.model.path is None
    model = dict.fromkeys(("vision_path", "revision", "tokenizer_path")) | {"pretrained": True, "freeze": []}
    model |= {"path": str(settings.output_dir / "hf"), "config": settings.model.config if is_alone else {}}
    return settings.changed(model=model, peft=None)


def _blueprint(settings: Settings, placement: Placement) -> Blueprint:
    if settings.model.vision_path:
        raise UserError("model.vision_path is joined by a projector that has not trained. Set output_dir to its run.")
    is_trial = settings.dry_run or settings.rehearse
    source = find_source(settings.model, offline=is_trial)
    settings = settings.changed(dry_run=is_trial)
    return Blueprint.of(settings, placement, source if is_trial else fetch_weights(settings.model, source))


def _check(settings: Settings, source: Source, folder: Path | None, questions: list[Question]) -> None:
    keys, positions = settings.evaluate, count_positions(parse_config(source.config))
    encoder = load_encoder(folder, source.config, settings.data)[0] if folder else None
    for question in questions if encoder else ():
        assert encoder is not None
        encode_question(question, encoder, settings.generate, positions)
    if "evaluate" not in settings.stages:
        return
    if encoder and keys.chat_template:
        encoder.chat.encode_prompt([{"role": "user", "content": "a"}])
    if keys.has_needle:
        check_needle(keys.needle, positions)
        for language in keys.needle.languages if encoder else ():
            assert encoder is not None
            make_case(
                encoder.chat, keys.chat_template, language, max(keys.needle.needles), min(keys.needle.lengths), 0, ""
            )
    if keys.harness_tasks:
        from evaluation.benchmarks import find_tasks, load_tasks

        needs_network = (settings.dry_run or settings.rehearse) and not keys.data_dir
        find_tasks(keys) if needs_network else load_tasks(keys)


def _load(blueprint: Blueprint, placement: Placement, mesh: Mesh) -> Subject:
    gc.collect()  # the model before this one has cycles, and holds the device's memory
    log.info(f"Loading {blueprint.settings.model.path}")
    if not blueprint.stays_gathered and mesh.layout.dp_shard > 1:
        log.warning("The model is too large to stay gathered, so generation is slow. parallel.tp or parallel.pp helps.")
    return Subject(blueprint, placement, mesh)


def _evaluate(subject: Subject, settings: Settings) -> list[dict[str, Any]]:
    rows = []
    if settings.evaluate.harness_tasks:
        from evaluation.harness import run_harness

        rows += run_harness(subject, settings.evaluate, settings.seed)
    return rows + (run_needle(subject, settings.evaluate, settings.seed) if settings.evaluate.has_needle else [])


def _write_evaluation(
    job: Inspection, blueprint: Blueprint, rows: list[dict[str, Any]], base: list[dict[str, Any]]
) -> None:
    for row, other in zip(rows, base, strict=False):
        row["base_score"] = other["score"]
    content = {
        "model": blueprint.settings.model.path,
        "base": job.base and job.base.settings.model.path,
        "precision": job.placement.precision,
        "keys": job.settings.evaluate.model_dump(mode="json"),
        "results": rows,
    }
    path = job.settings.output_dir / EVALUATION
    if path.exists():  # hours may have gone into it
        path.rename(path.with_stem(f"{path.stem}.{len(list(path.parent.glob(f'{path.stem}.*')))}"))
    replace_file(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
    columns = ["task", "metric", "shots", "samples", "score", "error", *["base_score"] * bool(base)]
    cells = [[_spell(row[column]) for column in columns] for row in rows if not row["part_of"]]
    log.info("\n".join([*align([columns, *cells]), f"The scores, with those of each subject, are in {path}"]))


def _spell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
