"""A tiny model of the same family and features as a real one, for rehearsals."""

from pathlib import Path
from typing import Any

import torch

from models.building import parse_config, stock_model
from models.families import TINY_WIDTH, family_of
from models.source import merge

_LAYERS = 4


def twin_config(config: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """Shrink every size, and keep the rest: biases, tied weights, grouped queries, rotary type and image geometry."""
    parsed, tower = parse_config(config), family_of(config).tower
    real = parsed.get_text_config().to_dict()
    text: dict[str, Any] = {
        "vocab_size": vocabulary,
        "hidden_size": TINY_WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4 if real["num_key_value_heads"] == real["num_attention_heads"] else 2,
        "head_dim": 16,
        "attention_dropout": 0.0,
    }
    if real.get("layer_types"):
        text["layer_types"] = [real["layer_types"][0]] * (_LAYERS - 1) + [real["layer_types"][-1]]
    if tower is None:
        return merge(config, text)
    vision = dict(tower.tiny)
    if tower.injections:
        vision[tower.injections] = list(range(len(parsed.vision_config.to_dict()[tower.injections])))[: _LAYERS // 2]
    if "mrope_section" in real["rope_parameters"]:
        key = "rope_parameters" if "rope_parameters" in config["text_config"] else "rope_scaling"
        text[key] = {"mrope_section": [4, 2, 2]}
    return merge(config, {"text_config": text, "vision_config": vision})


def write_twin(config: dict[str, Any], seed: int, folder: Path) -> None:
    """Save random weights with stock code, so that the rehearsal reads them as it would a real checkpoint."""
    torch.manual_seed(seed)
    stock_model(parse_config(config)).save_pretrained(folder)
