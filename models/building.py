"""Builds a stock transformers model with no storage behind it."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from hydra.utils import instantiate
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from conf.errors import UserError, unknown_key
from conf.schema import Part
from models.families import family_of
from models.source import Source

_OLD_ROPE_KEYS = ("rope_theta", "rope_scaling")


def stock_model(config: PreTrainedConfig) -> Any:
    """The default `model._target_`."""
    auto = AutoModelForImageTextToText if "vision_config" in config.sub_configs else AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.float32, attn_implementation="eager")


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
    with torch.device("meta"):
        model = build(parsed)
    family = family_of(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(family.part_of(name) not in freeze)
    return model.train()


def check_overrides(source: Source) -> None:
    """transformers keeps any key that it is given, so a misspelt `model.config` key would do nothing."""
    known = _keys(source.base_config) | _keys(parse_config(source.base_config).to_dict())
    for key in list(known):
        if key.endswith("rope_parameters"):
            # Where a config has both spellings, the new one wins.
            is_new = key in _keys(source.base_config)
            old = {key.replace("rope_parameters", name) for name in _OLD_ROPE_KEYS}
            known = known - old if is_new else known | old
    for key in sorted(_keys(source.overrides)):
        is_rope_option = any(f"{name}." in key for name in ("rope_scaling", "rope_parameters"))
        if key not in known and not is_rope_option:
            raise unknown_key(f"model.config.{key}", [f"model.config.{name}" for name in known])


def _keys(config: dict[Any, Any]) -> set[str]:
    nested = {f"{key}.{name}" for key, value in config.items() if isinstance(value, dict) for name in _keys(value)}
    return set(map(str, config)) | nested
