"""What the evaluate and generate stages are to do, with all that can be checked before launch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from conf.errors import UserError
from conf.schema import Reading, Settings
from evaluation.generation import Question, encode_question, read_questions
from evaluation.needle import check_needle, make_case
from evaluation.subject import Blueprint, count_positions
from models.building import parse_config
from models.processing import load_encoder
from models.source import Source, fetch_weights, find_source
from planning.hardware import Placement
from planning.inspection_checks import as_trained, reads_export, with_base
from planning.plan import Plan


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
        settings = settings if plan else as_trained(settings)
        if plan is None:
            model = make_blueprint(of_export(settings) if reads_export(settings) else settings, placement)
        if "evaluate" in settings.stages and settings.evaluate.base:
            base = make_blueprint(with_base(settings), placement)
        source = model.source if model else plan.source if plan else None
        assert source is not None
        with _apart_from_data_keys():
            has_tower = source.family.tower is not None
            questions = read_questions(settings, has_tower) if "generate" in settings.stages else []
            _check_model(settings, source, plan.model_files if plan else source.tokenizer_folder, questions)
            if base:
                _check_model(base.settings, base.source, base.source.tokenizer_folder, [])
            if settings.evaluate.harness_tasks and "evaluate" in settings.stages:
                from evaluation.benchmarks import check_tasks, find_tasks

                needs_network = settings.is_trial and not settings.evaluate.data_dir
                (find_tasks if needs_network else check_tasks)(settings.evaluate)
        return cls(settings, placement, model, base, questions)

    def describe(self) -> str:
        keys, layout = self.settings, self.placement.layout
        lines = {"model": str(self.model.settings.model.path), "layout": layout.describe()} if self.model else {}
        if "evaluate" in keys.stages:
            lines["evaluate"] = ", ".join(keys.evaluate.tasks) + ", beside the base model" * bool(self.base)
        lines |= {"generate": f"{len(self.questions):,} prompt(s)"} if self.questions else {}
        return "\n".join(["Plan"] * bool(self.model) + [f"  {topic:<12}{text}" for topic, text in lines.items()])


def of_export(settings: Settings) -> Settings:
    """The export has its template, its config's changes and its adapter in it."""
    is_alone = "train" not in settings.stages and settings.model.path is None
    is_typed = "train" not in settings.stages and settings.was_typed("data.template")
    model = dict.fromkeys(("vision_path", "revision", "tokenizer_path")) | {"pretrained": True, "freeze": []}
    model |= {"path": str(settings.output_dir / "hf"), "config": settings.model.config if is_alone else {}}
    return settings.changed(model=model, peft=None, data={} if is_typed else {"template": None})


def make_blueprint(settings: Settings, placement: Placement) -> Blueprint:
    if settings.model.vision_path:
        raise UserError("model.vision_path is joined by a projector that has not trained. Set output_dir to its run.")
    is_trial = settings.is_trial
    source = find_source(settings.model, offline=is_trial)
    settings = settings.changed(dry_run=is_trial)
    return Blueprint.of(settings, placement, source if is_trial else fetch_weights(settings.model, source))


def _check_model(settings: Settings, source: Source, folder: Path | None, questions: list[Question]) -> None:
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


@contextmanager
def _apart_from_data_keys() -> Iterator[None]:
    """The readers advise keys that only the training data heeds."""
    try:
        yield
    except UserError as error:
        if re.search(rf"\bdata\.({'|'.join(Reading.model_fields)})\b", str(error)):
            raise UserError(
                f"{error} The data keys are for the training data alone, so change this file itself."
            ) from None
        raise
