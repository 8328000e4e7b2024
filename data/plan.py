"""Plans a job's data: checks the rows, encodes a selection of them, and counts the steps."""

import copy
import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from conf.errors import UserError
from conf.schema import Settings
from conf.tasks import TaskSpec, spec_of
from data.checks import USUAL_LENGTH
from data.conversation import Conversation, Picture, RowError
from data.dataset import Dataset, Loader, Row
from data.lengths import Lengths, guess_size
from data.samples import Room, RowSize, Sample, SampleEncoder
from data.schedule import Schedule, StepSize, Windows
from data.sources.megatron import Megatron
from data.sources.opening import Opener
from data.sources.prepared import Prepared
from data.sources.source import Source
from data.step_count import count_steps
from data.survey import Survey, survey_rows
from data.trial import measure_longest, measure_repeats, template_warnings, try_rows


@dataclass(frozen=True)
class DataPlan:
    train: Dataset
    validation: list[Dataset]
    survey: Survey
    validation_surveys: list[Survey]
    warnings: list[str] = field(default_factory=list)
    steps: int | None = None  # None: a dry run lacks the tokenizer to count them
    rows_a_step: int = 1
    lengths: Lengths | None = None  # None: every sample is taken to be full
    limit: int | None = None  # that rows are cut at: data.max_length, a resumed run's, or a window's length
    # What micro-batches and memory are planned for: the limit, or else the longest sample that was found.
    max_length: int = USUAL_LENGTH
    room: Room | None = None  # without a limit: past this, a row is bad

    @property
    def outgrows_room(self) -> bool:
        return self.room is not None and self.max_length > self.room.tokens

    def trains_on_template(self, encoder: SampleEncoder) -> bool:
        parsers = [source.parser for source in self.train.sources]
        has_chats = any(parser.kind != "text" and not parser.keys.has_fixed_prompt for parser in parsers)
        return has_chats and bool(encoder.chat.tokenizer.chat_template)

    def folded_to(self, vocabulary: int) -> "DataPlan":
        """For a twin with a smaller vocabulary than the one that token files were made with."""

        def fold(dataset: Dataset) -> Dataset:
            sources = [copy.copy(source) for source in dataset.sources]
            for source in sources:
                if isinstance(source, Megatron):
                    source.vocabulary = replace(source.vocabulary, folded_to=vocabulary)
            return replace(dataset, sources=sources)

        return replace(self, train=fold(self.train), validation=[fold(dataset) for dataset in self.validation])

    def describe(self) -> list[str]:
        survey, total = self.survey, sum(self.train.weights)
        shares = [f"{weight / total:.1%} from " if len(self.train.weights) > 1 else "" for weight in self.train.weights]
        lines = [share + _describe(source) for share, source in zip(shares, self.train.sources, strict=True)]
        if survey.images:
            counts = {"images": survey.images - survey.clips, "clips": survey.clips}
            media = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
            lines.append(f"{media} in {survey.checked:,} rows")
        if not survey.is_whole:
            lines.append(f"{survey.checked:,} rows were checked; stages=[prepare] checks all")
        if unread := survey.unread_columns.union(*(other.unread_columns for other in self.validation_surveys)):
            lines.append(f"not read: {', '.join(sorted(unread))[:200]}")
        return lines + [f"validation on {_describe(dataset.sources[0])}" for dataset in self.validation]


def open_data(opener: Opener, insists: bool) -> DataPlan:
    train, validation = opener.open_all()
    skips = opener.data.bad_rows == "skip"
    surveys = [survey_rows(train, skips, insists), *(survey_rows(dataset, skips) for dataset in validation)]
    warnings = [
        f"{len(survey.problems):,} of {survey.checked:,} rows checked are bad, and will be skipped. The first: "
        f"{survey.problems[0]}"
        for survey in surveys
        if survey.problems
    ]
    if fixed := next((keys.format for keys in opener.data.sources if keys.has_fixed_prompt), None):
        warnings.append(f"data.format={fixed} trains on its own prompt, which differs from the export's chat template.")
    noticed = dict.fromkeys(warning for survey in surveys for warning in survey.warnings)
    return DataPlan(train, validation, surveys[0], surveys[1:], [*opener.warnings, *noticed, *warnings])


def try_data(
    data: DataPlan,
    settings: Settings,
    task: Any,
    encoder: SampleEncoder | None,
    seed: int,
    image_tokens: Callable[[Picture], int],
) -> tuple[DataPlan, list[str]]:
    """Count the steps, and return the warnings of a trial too. `image_tokens` serves where there is no encoder."""
    train, schedule = settings.train, make_schedule(settings, spec_of(task), data, seed)
    room, limit = data.room, data.limit
    data = replace(data, max_length=limit or min(USUAL_LENGTH, room.tokens if room else USUAL_LENGTH))
    if encoder is None:
        guessed = {}
        for row in data.survey.usual_rows + data.survey.longest_rows:
            with suppress(RowError):
                guessed[row] = guess_size(data.train.read(row), image_tokens, limit, spec_of(task).new_tokens)
        longest = max((length for size in guessed.values() for length in size.lengths), default=0)
        data = replace(data, max_length=max(data.max_length, min(longest, room.tokens if room else longest)))
        steps = count_steps(schedule, train.epochs, None, train.max_steps)
        return replace(data, steps=steps, lengths=_lengths(data, schedule, guessed, is_guess=True)), []
    loader = make_loader(settings, task, data.train, encoder, room)
    sizes, warnings = try_rows(loader, encoder, data.survey.trial_rows)
    warnings += template_warnings(encoder.chat, data.train, data.survey.trial_rows)
    lengths = [length for size in sizes for length in size.lengths]
    for dataset, survey in zip([data.train, *data.validation], [data.survey, *data.validation_surveys], strict=True):
        own = make_loader(settings, task, dataset, encoder, room)
        if dataset is not data.train:
            lengths += [length for size in try_rows(own, encoder, survey.trial_rows)[0] for length in size.lengths]
        if limit is None:
            data = replace(data, max_length=max(data.max_length, *lengths, measure_longest(own, survey.longest_rows)))
    if (steps := count_steps(schedule, train.epochs, loader, train.max_steps)) is None:
        raise UserError(
            f"How many steps {data.train.name} gives is not known before all of it is read, and the learning rate's "
            "schedule needs their number. Set train.max_steps."
        )
    tokens = train.global_batch_tokens or (schedule.windows and schedule.windows.length * train.global_batch_size)
    rows = math.ceil(tokens / statistics.mean(size.tokens for size in sizes)) if tokens else train.global_batch_size
    by_row = dict(zip(data.survey.trial_rows, sizes, strict=True))
    if measured := _lengths(data, schedule, by_row, is_guess=False):
        usable = [row for row in data.survey.usual_rows if by_row[row].labels]
        measured = replace(measured, repeated=measure_repeats(loader, usable))
    return replace(data, steps=steps, rows_a_step=rows, lengths=measured), warnings


def _lengths(data: DataPlan, schedule: Schedule, sizes: dict[Row, RowSize], is_guess: bool) -> Lengths | None:
    rows = data.survey.usual_rows
    by_source = [[sizes[row] for row in rows if row.source == number] for number in range(len(data.train.sources))]
    return None if schedule.windows else Lengths.of(by_source, data.train.weights, is_guess)


def make_schedule(settings: Settings, task: TaskSpec, data: DataPlan, seed: int) -> Schedule:
    train = settings.train
    epochs = math.ceil(train.epochs) if train.epochs else None if train.max_steps else 1
    size = StepSize(train.global_batch_size, train.global_batch_tokens)
    return Schedule(data.train, size, _windows(task, data.limit), epochs, seed if settings.data.shuffle else None)


def make_loader(
    settings: Settings, task: Any, dataset: Dataset, encoder: SampleEncoder, room: Room | None = None
) -> Loader:
    def encode(conversation: Conversation) -> list[Sample]:
        samples: list[Sample] = task.samples(conversation, encoder)
        return room.checked(samples) if room else samples

    windows = _windows(spec_of(task), encoder.max_length)
    return Loader(dataset, encode, encoder.images, windows, settings.data.bad_rows == "skip")


def _windows(task: TaskSpec, limit: int | None) -> Windows | None:
    return Windows(limit, task.attends_across_documents) if task.reads == "text" and limit else None


def _describe(source: Source) -> str:
    facts = ["streamed" if source.rows is None else f"{source.rows:,} rows"]
    facts += ["as data.max_rows allows"] if source.parser.keys.max_rows else []
    facts += [f"{source.filtered:,} more left out by data.filter"] if source.filtered and source.rows else []
    facts += [f"images under {root}"] if (root := source.parser.image_root) and root.is_absolute() else []
    facts += ["images from the folder above"] if str(source.parser.image_root) == ".." else []
    facts += [f"prepared in {source.folder}"] if isinstance(source, Prepared) else []
    return f"{source.name}: {', '.join(facts)}"
