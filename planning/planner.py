"""Turns checked settings into a plan: reads the data and the model's description, but trains nothing."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.environment import overruled_variables
from conf.errors import UserError
from conf.schema import Settings
from data.demo import demo_rows
from data.rows import read_rows
from data.store import RowStore, store_rows
from models.building import build_skeleton
from models.builtin_tokenizer import write_builtin_tokenizer
from models.checkpoint_files import has_weights, list_tensors, match_weights, tied_copies_differ
from models.export import describe_weights, write_model_files
from models.overrides import check_overrides
from models.processing import load_encoder
from models.source import Source, fetch_weights, find_source, merge
from models.traits import read_traits, split_for_fp8
from ops.fp8 import ALIGNMENT
from ops.traits import Traits
from planning.checks import check_component, import_target
from planning.costs import Flops, state_gib
from planning.hardware import Placement
from planning.identity import identity_of, recipe_of
from planning.layout import Shape, check_model_split, split_layers
from planning.operators import choose_operators
from planning.plan import Plan
from planning.resume import check_start, find_start
from planning.trial import try_rows


def make_plan(settings: Settings, placement: Placement, scratch: Path, store: RowStore | None = None) -> Plan:
    """`scratch` holds what the ranks read, and must outlive them. A `store` spares reading the data again."""
    import_target("model", settings.model.target)
    for group in ("task", "optimizer", "scheduler"):
        check_component(settings, group)
    is_real = not (settings.dry_run or settings.rehearse)
    source = find_source(settings.model, offline=not is_real)
    check_overrides(source)
    if settings.model.path is None and source.tokenizer_folder is None:
        token_ids = write_builtin_tokenizer(scratch / "tokenizer", source.config)
        source = replace(
            source, base_config=merge(source.base_config, token_ids), tokenizer_folder=scratch / "tokenizer"
        )
    if store is None:
        vision = source.family.tower is not None
        rows = read_rows(settings.data.path) if settings.data.path else demo_rows(vision)
        store = store_rows(rows, settings.data, vision, scratch / "data")

    plan = _count(settings, placement, source, store)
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
        plan = _with_weights(plan)
    return _with_start(plan, scratch)


def _with_start(plan: Plan, scratch: Path) -> Plan:
    settings, source = plan.settings, plan.source
    model = build_skeleton(settings.model.target, source.config, ())
    plan = replace(plan, described_weights=describe_weights(model, plan.weights))
    if source.tokenizer_folder:
        plan = replace(plan, model_files=Path(tempfile.mkdtemp(dir=scratch)) / "model")
        assert plan.model_files is not None
        write_model_files(source, type(model).__name__, plan.model_files)
    start, identity, recipe = find_start(settings, plan.warnings.append), identity_of(plan), recipe_of(plan)
    plan.warnings.extend(check_start(start, settings, identity, recipe, plan.described_weights))
    return replace(plan, start=start, identity=identity, recipe=recipe)


def _count(settings: Settings, placement: Placement, source: Source, store: RowStore) -> Plan:
    train, frozen = settings.train, settings.model.freeze
    shape = Shape.of(source.config)
    check_model_split(settings.parallel, shape)
    stage_layers = split_layers(shape, placement.layout.pp)
    model = build_skeleton(settings.model.target, source.config, frozen)
    if "language" in frozen and not store.images:
        raise UserError("model.freeze includes language, and the data has no images, so nothing would train.")
    warnings = placement.warnings + _check_length(settings.data.max_length, model.config.get_text_config())
    if settings.model.path and source.folder is None:
        warnings.append(f"{settings.model.path} is not on this machine, so the plan uses the preset's architecture.")
    if source.family.tower and not store.images and not {"vision", "projector"} <= set(frozen):
        warnings.append(
            "The data has no images, so the vision parts learn nothing. model.freeze=[vision,projector] saves memory."
        )
    warnings += [
        f"hardware.env.{name} is not used, because your shell sets {name} to something else."
        for name in overruled_variables(placement.environment)
    ]
    vision = None
    if source.tokenizer_folder:
        encoder, vision = load_encoder(source.tokenizer_folder, source.config, settings.data.max_length)
        warnings += try_rows(settings.task.bind()(), encoder, store)

    layout, pack_tokens = placement.layout, train.micro_batch_size * settings.data.max_length
    traits = read_traits(model, source.family, layout.tp, placement.precision, pack_tokens)
    fp8_layers = _choose_fp8_layers(model, source, traits, layout.tp, warnings) if settings.fp8 else []
    epochs = train.epochs or (None if train.max_steps else 1)
    epoch_steps = math.ceil(store.rows / train.global_batch_size)
    tower_trains = source.family.tower is not None and "vision" not in frozen
    moments = 2 if "adam" in settings.optimizer.target.lower() else 0
    return Plan(
        settings=settings,
        placement=placement,
        source=source,
        weights=None,
        store=store,
        stage_layers=stage_layers,
        traits=traits,
        operators=choose_operators(settings, placement.found, traits),
        fp8_layers=fp8_layers,
        # The token limit does not bound a tower's activations: one token may stand for 16 patches.
        recompute=("vision" if tower_trains else "none") if train.recompute == "auto" else train.recompute,
        epochs=epochs,
        steps=min(limit for limit in (train.max_steps, epochs and epochs * epoch_steps) if limit),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trainable_parameters=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        flops=Flops.of(model, source.family, vision.patches_per_token if vision else 0),
        stage_memory_gib=state_gib(model, source.family, stage_layers, placement.layout, placement.precision, moments),
        warnings=warnings,
    )


def _with_weights(plan: Plan) -> Plan:
    settings = plan.settings
    source = fetch_weights(settings.model, plan.source)
    assert source.folder is not None
    weights = match_weights(build_skeleton(settings.model.target, source.config, ()), list_tensors(source.folder))
    if tied_copies_differ(weights):
        source = replace(source, overrides=merge(source.overrides, {"tie_word_embeddings": False}))
        plan = _count(settings, plan.placement, source, plan.store)
        plan.warnings.append("The config ties the head to the embedding, but the stored ones differ. They stay apart.")
        return _with_weights(plan)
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
