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
    parsed, family = parse_config(config), family_of(config)
    tower = family.tower
    real = parsed.get_text_config().to_dict()
    text: dict[str, Any] = {
        "vocab_size": vocabulary,
        "hidden_size": TINY_WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4 if real["num_key_value_heads"] == real["num_attention_heads"] else 2,
        "head_dim": 32 if real["rope_parameters"].get("partial_rotary_factor", 1) < 1 else 16,
        "attention_dropout": 0.0,
    }
    if real.get("layer_types"):
        text["layer_types"] = [real["layer_types"][0]] * (_LAYERS - 1) + [real["layer_types"][-1]]
    if family.experts:
        count = next(key for key in ("num_experts", "num_local_experts") if key in config or key in real)
        text |= {count: 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        text["mlp_only_layers"] = [0] if real["mlp_only_layers"] else []
    if "linear_num_key_heads" in real:
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    if "mrope_section" in real["rope_parameters"]:
        written = config.get("text_config", config)
        pairs = int(text["head_dim"] * real["rope_parameters"].get("partial_rotary_factor", 1)) // 2
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        text["rope_parameters" if "rope_parameters" in written else "rope_scaling"] = {"mrope_section": sections}
    if tower is None:
        return merge(config, text)
    vision = dict(tower.tiny)
    if tower.injections:
        vision[tower.injections] = list(range(len(parsed.vision_config.to_dict()[tower.injections])))[: _LAYERS // 2]
    return merge(config, {"text_config": text, "vision_config": vision})


def write_twin(config: dict[str, Any], seed: int, folder: Path) -> None:
    """Save random weights with stock code, so that the rehearsal reads them as it would a real checkpoint."""
    torch.manual_seed(seed)
    stock_model(parse_config(config)).save_pretrained(folder)
