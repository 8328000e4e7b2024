"""Builds a stock transformers model with no storage behind it."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from hydra.utils import instantiate
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from conf.errors import UserError
from conf.schema import Part
from models.families import family_of


def stock_model(config: PreTrainedConfig) -> Any:
    """The default `model._target_`."""
    auto = AutoModelForImageTextToText if "vision_config" in config.sub_configs else AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")


def parse_config(config: dict[str, Any]) -> Any:
    try:
        return AutoConfig.for_model(**copy.deepcopy(config))
    except Exception as error:  # config classes validate with many kinds of error
        reason = " ".join(str(error).split())
        raise UserError(f"transformers refuses the model's config: {reason} Check model.config.") from None


def build_skeleton(target: str, config: dict[str, Any], freeze: Collection[Part]) -> Any:
    """The whole model on the meta device."""
    build = instantiate({"_target_": target}, _partial_=True)
    parsed = parse_config(config)
    try:
        with torch.device("meta"):
            model = build(parsed)
    except (ArithmeticError, AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{target} cannot build the model ({error!r}). Check model.config.") from None
    family = family_of(config)
    for name, module in model.named_modules():
        if family.experts and name.endswith(family.experts):
            # The same values in the same order, with gate and up on an axis of their own, so that TP can cut both.
            module.gate_up_proj = torch.nn.Parameter(module.gate_up_proj.unflatten(1, (2, -1)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(family.part_of(name) not in freeze)
    return model.train()
