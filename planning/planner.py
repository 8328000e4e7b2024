"""Turns checked settings into a plan: reads the data and the model's description, but trains nothing."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.environment import overruled_variables
from conf.errors import UserError
from conf.schema import Settings
from data.samples import SampleEncoder
from models.building import build_skeleton
from models.checkpoint_files import has_weights, list_tensors, match_weights, tied_copies_differ
from models.export import describe_weights, write_model_files
from models.processing import write_template
from models.source import Source, fetch_weights, merge
from models.traits import read_traits, split_for_fp8
from models.vision.adapter import VisionAdapter
from ops.fp8 import ALIGNMENT
from ops.traits import Traits
from planning.checks import check_component, import_target
from planning.costs import Flops, state_gib
from planning.data_plan import DataPlan, open_data, try_data
from planning.hardware import Placement
from planning.identity import FILES, comparable, identity_of, recipe_of
from planning.layout import Shape, check_model_split, split_layers
from planning.operators import choose_operators
from planning.plan import Plan
from planning.preliminaries import Preliminaries
from planning.resume import check_start, find_start


def make_plan(settings: Settings, placement: Placement, scratch: Path, data: DataPlan | None = None) -> Plan:
    """`scratch` holds what the ranks read, and must outlive them. Given `data`, it is not read again."""
    import_target("model", settings.model.target)
    for group in ("optimizer", "scheduler"):
        check_component(settings, group)
    is_real, warnings = not (settings.dry_run or settings.rehearse), list[str]()
    reading = Preliminaries.of(settings, scratch)
    source, start = reading.source, find_start(settings, warnings.append)
    saved = start.candidates[0] if start.candidates and start.load_optimizer else None
    # Such a checkpoint knows its data only by a digest of all the rows' text.
    is_version_1 = saved is not None and FILES not in saved.manifest.identity
    data = data or open_data(reading.opener(scratch, uses_prepared=not is_version_1), insists=is_version_1)
    seed = start.position(saved, settings.seed).order_seed
    data, tried = try_data(data, settings, reading.task, reading.encoder, seed)

    plan = _count(settings, placement, source, data, reading.vision)
    if plan.fits is False:
        problem = (
            f"The job needs at least {plan.needed_gib:.1f} GiB before any activation, but there are "
            f"{placement.memory_gib:.1f}. Use more devices with parallel=fsdp2, raise parallel.tp or parallel.pp, "
            "or freeze a part with model.freeze."
        )
        if is_real:
            raise UserError(problem)
        plan.warnings.append(problem)
    if settings.model.pretrained and (
        is_real or (source.folder and source.revision is None and has_weights(source.folder))
    ):
        plan = _with_weights(plan, reading.vision)
    plan.warnings.extend(data.warnings + tried + warnings)
    return _with_start(replace(plan, start=start), reading.encoder, scratch)


def _with_start(plan: Plan, encoder: SampleEncoder | None, scratch: Path) -> Plan:
    settings, source = plan.settings, plan.source
    model = build_skeleton(settings.model.target, source.config, ())
    plan = replace(plan, described_weights=describe_weights(model, plan.weights))
    if encoder:
        plan = replace(plan, model_files=Path(tempfile.mkdtemp(dir=scratch)) / "model")
        assert plan.model_files is not None
        write_model_files(source, type(model).__name__, plan.model_files)
        if settings.data.template:
            write_template(encoder.chat, source.config, plan.model_files)
    identity, recipe = identity_of(plan), recipe_of(plan)
    if plan.start.candidates:
        compared = comparable(plan.start.candidates[0].manifest.identity, identity)
        plan.warnings.extend(check_start(plan.start, settings, compared, recipe, plan.described_weights))
    return replace(plan, identity=identity, recipe=recipe)


def _count(
    settings: Settings, placement: Placement, source: Source, data: DataPlan, vision: VisionAdapter | None
) -> Plan:
    train, frozen = settings.train, settings.model.freeze
    shape = Shape.of(source.config)
    check_model_split(settings.parallel, shape)
    stage_layers = split_layers(shape, placement.layout.pp)
    model = build_skeleton(settings.model.target, source.config, frozen)
    has_no_images = not data.survey.images and (data.survey.is_whole or data.train.sources[0].parser.kind == "text")
    if "language" in frozen and has_no_images:
        raise UserError("model.freeze includes language, and the data has no images, so nothing would train.")
    warnings = placement.warnings + _check_length(settings.data.max_length, model.config.get_text_config())
    if settings.model.path and source.folder is None:
        warnings.append(f"{settings.model.path} is not on this machine, so the plan uses the preset's architecture.")
    if source.family.tower and has_no_images and not {"vision", "projector"} <= set(frozen):
        warnings.append(
            "The data has no images, so the vision parts learn nothing. model.freeze=[vision,projector] saves memory."
        )
    warnings += [
        f"hardware.env.{name} is not used, because your shell sets {name} to something else."
        for name in overruled_variables(placement.environment)
    ]

    layout, pack_tokens = placement.layout, train.micro_batch_size * settings.data.max_length
    traits = read_traits(model, source.family, layout.tp, placement.precision, pack_tokens)
    fp8_layers = _choose_fp8_layers(model, source, traits, layout.tp, warnings) if settings.fp8 else []
    tower_trains = source.family.tower is not None and "vision" not in frozen
    moments = 2 if "adam" in settings.optimizer.target.lower() else 0
    return Plan(
        settings=settings,
        placement=placement,
        source=source,
        weights=None,
        data=data,
        stage_layers=stage_layers,
        traits=traits,
        operators=choose_operators(settings, placement.found, traits),
        fp8_layers=fp8_layers,
        # The token limit does not bound a tower's activations: one token may stand for 16 patches.
        recompute=("vision" if tower_trains else "none") if train.recompute == "auto" else train.recompute,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trainable_parameters=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        flops=Flops.of(model, source.family, vision.patches_per_token if vision else 0),
        stage_memory_gib=state_gib(model, source.family, stage_layers, placement.layout, placement.precision, moments),
        warnings=warnings,
    )


def _with_weights(plan: Plan, vision: VisionAdapter | None) -> Plan:
    settings = plan.settings
    source = fetch_weights(settings.model, plan.source)
    assert source.folder is not None
    weights = match_weights(build_skeleton(settings.model.target, source.config, ()), list_tensors(source.folder))
    if tied_copies_differ(weights):
        source = replace(source, overrides=merge(source.overrides, {"tie_word_embeddings": False}))
        plan = _count(settings, plan.placement, source, plan.data, vision)
        plan.warnings.append("The config ties the head to the embedding, but the stored ones differ. They stay apart.")
        return _with_weights(plan, vision)
    if weights.unused:
        plan.warnings.append(
            f"The model has no place for {len(weights.unused)} of the checkpoint's tensors, such as "
            f"{weights.unused[0]}. They are neither trained nor exported."
        )
    return replace(plan, source=source, weights=weights)


def _choose_fp8_layers(model: Any, source: Source, traits: Traits, tp: int, warnings: list[str]) -> list[str]:
    suited, unsuited = split_for_fp8(model, source.family, tp)
    rule = f"FP8 needs a linear layer's sides to be multiples of {ALIGNMENT} on each rank"
    if not suited:
        raise UserError(f"{rule}, and none of this model's are. Set fp8=none, or lower parallel.tp.")
    if unsuited:
        warnings.append(f"{rule}. {len(unsuited)} stay in {traits.precision}, such as {unsuited[0]}.")
    if traits.experts:
        warnings.append(f"FP8 covers linear layers only. The experts stay in {traits.precision}.")
    return suited


def _check_length(max_length: int, text_config: Any) -> list[str]:
    rope, limit = text_config.rope_parameters, text_config.max_position_embeddings
    if rope["rope_type"] in ("dynamic", "longrope"):
        # Past this, frequencies follow the longest sample of a micro-batch, and so the layout.
        limit = rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else limit
        if max_length > limit:
            raise UserError(f"This model's {rope['rope_type']} rotary scaling needs data.max_length={limit} or less.")
    return [f"data.max_length={max_length} is past the model's {limit:,} positions."] if max_length > limit else []
