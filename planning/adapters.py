"""Settles a job's adapter, and whether its checkpoint suits that."""

from typing import Any

from conf.errors import UserError
from conf.schema import Settings
from conf.settings import was_set
from models.adapter_files import read_adapter
from models.adapters import Adapter, linear_layers, new_shape
from models.families import Family
from models.undescribed import uncalled_linears
from planning.identity import STARTING_WEIGHTS
from planning.plan import Plan


def plan_adapter(settings: Settings, model: Any, family: Family, warnings: list[str]) -> Adapter | None:
    keys, frozen = settings.peft, settings.model.freeze
    if keys is None:
        return None
    if family.experts:
        warnings.append("Adapters go on linear layers. The routed experts and their routers stay as they are.")
    unusable = set() if family.is_described else uncalled_linears(model.config.to_dict())
    layers = [name for name in linear_layers(model) if name.rpartition(".")[2] not in unusable]
    if keys.path is None:
        return Adapter(new_shape(model, family, keys, layers, frozen), keys.dropout)
    adapter = read_adapter(model, family, keys, layers)
    for key in ("r", "alpha", "target_modules"):
        is_set = was_set(settings, f"peft.{key}", "lora") and (
            key != "target_modules" or keys.target_modules != ["all-linear"]
        )
        if is_set and getattr(keys, key) != getattr(adapter.shape, key, None):
            raise UserError(f"peft.{key} has no effect, since the adapter at peft.path has its own. Remove it.")
    if inside := [name for name in adapter.shape.modules if family.part_of(f"{name}.") in frozen]:
        raise UserError(f"The adapter at peft.path changes {inside[0]}, which model.freeze names. Remove one of them.")
    return adapter


def check_adapter_start(plan: Plan) -> None:
    """An adapter's checkpoint holds nothing of its base, so that cannot come from a checkpoint, nor be another."""
    saved, shape = plan.start.candidates[0], plan.adapter and plan.adapter.shape
    bases = [identity.get(STARTING_WEIGHTS) for identity in (saved.manifest.identity, plan.identity)]
    is_known = plan.weights is not None or not plan.settings.model.pretrained
    was_drawn_otherwise = saved.manifest.base and not bases[0] and saved.manifest.base.seed != plan.settings.seed
    if saved.manifest.adapter != shape or (shape and is_known and bases[0] != bases[1]) or was_drawn_otherwise:
        raise UserError(
            f"{saved.folder} was saved with another peft, or over another base model. Repeat its keys, or else export "
            "it with stages=[export], and start a new run from model.path=RUN/hf or peft.path=RUN/adapter."
        )
