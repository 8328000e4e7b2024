"""A tiny twin of any causal model, by the usual names of a config's keys."""

import re
from typing import Any

import torch

from conf.errors import UserError
from models.building import STOCK, build_skeleton, parse_config, stock_model
from models.families import NOISE_KEY, TINY_WIDTH, overall

VOCABULARY = 101
EXPERTS, HEAD_SIZE = 8, 16
_UNITS, _SHORT = 48, 8
_MOST_PARAMETERS = 10**8
_KEPT = re.compile(
    r"layer(?!.*(size|heads?|dim|input)$)|interval|pattern|freq|first_k|step|theta|base$|image_size|patch|max_\w*position|"
    r"n_positions|n_ctx|seq_len|mamba(?!_chunk)|state_size|conv|ngram|max_length$|context_length"
)
_WIDE = re.compile(r"intermediate|ffn_\w*(dim|size)|mlp_dim|n_inner|^dff$|_rank$")
_EXPERT_COUNT = re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$")
_CHOSEN_EXPERTS = re.compile(r"experts_per_tok|top_?k(_experts)?$|^moe_k$")


def shrink(config: dict[str, Any], vocabulary: int = VOCABULARY, is_noisy: bool = True) -> dict[str, Any]:
    """It keeps all its layers, which may be of many kinds. Windows, caps and unknown sizes shrink, so that they show.

    Unless it `is_noisy`, it has no dropout.
    """
    tiny = _shrunk(config, parse_config(config), vocabulary, is_noisy)
    if build_skeleton(STOCK, tiny, ()).num_parameters() > _MOST_PARAMETERS:
        raise UserError(
            f"No tiny {config['model_type']} can be built for testing, since its config names its sizes unusually."
        )
    return tiny


@torch.no_grad()
def draw_twin(tiny: dict[str, Any]) -> Any:
    """Biases of zero and norms of one would hide mistakes."""
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.default_generator.manual_seed(0)
        twin = stock_model(parse_config(tiny)).eval()
        biases = [buffer for name, buffer in twin.named_buffers() if "bias" in name and buffer.squeeze().ndim == 1]
        for weight in (*twin.parameters(), *filter(torch.is_floating_point, biases)):
            weight.add_(torch.randn_like(weight), alpha=0.1 if weight.ndim < 2 else 0.05)
    for decay in (weight for name, weight in twin.named_parameters() if name.endswith(".A_log")):
        decay.sub_(4)  # as drawn, a delta net forgets at once, which would hide a leak
    for scale in (weight for name, weight in twin.named_parameters() if name.endswith(".q_norm.weight")):
        scale.mul_(0.3)  # over many layers, sharp attention would magnify rounding
    return twin


def _shrunk(written: dict[str, Any], parsed: Any, vocabulary: int, is_noisy: bool) -> dict[str, Any]:
    real, tiny = parsed.to_dict(), dict[str, Any]()
    for key, value in real.items():
        if key in parsed.sub_configs and isinstance(value, dict):
            if "text" in key and key not in written:  # an older config has these keys at the top
                written = {name: own for name, own in written.items() if name not in value or name == "model_type"}
            tiny[key] = _shrunk(value, getattr(parsed, key), vocabulary, is_noisy)
        elif key == "per_layer_config" and value:
            tiny[key] = {
                layer: {name: _of_value(name, one, parsed, vocabulary, is_noisy) for name, one in own.items()}
                for layer, own in value.items()
            }
        elif key == "rope_parameters" and value:
            tiny[key] = _of_rope(value)
        elif isinstance(value, list) and "token" not in key:
            tiny[key] = [_of_value(key, one, parsed, vocabulary, is_noisy) for one in value]
        else:
            tiny[key] = _of_value(key, value, parsed, vocabulary, is_noisy)
    changed = {key: value for key, value in tiny.items() if value != real[key]}
    replaced = {alias for alias, key in parsed.attribute_map.items() if key in changed}
    replaced |= {"rope_scaling"} if "rope_parameters" in changed else set()
    return {key: value for key, value in written.items() if key not in replaced} | changed


def _of_value(key: str, value: Any, parsed: Any, vocabulary: int, is_noisy: bool) -> Any:
    if re.search(r"token_(id|index)", key):
        return _of_token(value, vocabulary)
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        return value
    if NOISE_KEY.search(key):
        return value if is_noisy else 0.0
    if key == "router_aux_loss_coef":
        return 0.5
    if key == "rms_norm_eps" and hasattr(parsed, "linear_num_key_heads"):
        return max(value, 1e-3)  # a delta net's norm would magnify the rounding of its tiny outputs
    if re.search(r"cap(ping)?$|clip|limit", key):
        return type(value)(2)
    return (
        _of_size(key, value, parsed)
        if isinstance(value, int) and "vocab" not in key
        else vocabulary
        if "vocab" in key
        else value
    )


def _of_token(value: Any, vocabulary: int) -> Any:
    if isinstance(value, list):
        return [_of_token(one, vocabulary) for one in value]
    return min(value, vocabulary - 1) if isinstance(value, int) else value


def _of_size(key: str, size: int, parsed: Any) -> int:
    if _KEPT.search(key):
        return size
    if _WIDE.search(key):
        return _UNITS
    if re.search(r"head_(dim|size)$|kv_channels", key):
        parts = [overall(parsed, key.replace("head_dim", f"qk_{part}_head_dim")) for part in ("nope", "rope")]
        return (
            2 * HEAD_SIZE
            if key.endswith("qk_head_dim") or (all(parts) and size == sum(parts) != 2 * parts[0])
            else HEAD_SIZE
        )
    if re.search(r"heads?(_per_layer)?$", key):
        is_shared = re.search(r"key_value|kv", key) and size != overall(parsed, "num_attention_heads")
        return min(size, 2) if is_shared or key in ("linear_num_key_heads", "index_num_heads") else 4
    if _EXPERT_COUNT.search(key):
        return EXPERTS if size > 1 else size
    if _CHOSEN_EXPERTS.search(key) or key in ("n_group", "num_expert_group"):
        return min(size, 2)
    if key == "out_hidden_size" or (
        size == overall(parsed, "hidden_size") and re.search(r"size$|dim$|embd|d_model", key)
    ):
        return TINY_WIDTH
    return 1 if key == "topk_group" else min(size, _SHORT)


def _of_rope(rope: dict[str, Any]) -> dict[str, Any]:
    tiny = {key: _of_rope(value) if isinstance(value, dict) else value for key, value in rope.items()}
    pairs = int(HEAD_SIZE * rope.get("partial_rotary_factor", 1)) // 2
    tiny |= {key: rope[key][:pairs] for key in ("short_factor", "long_factor") if key in rope}
    if len(rope.get("mrope_section", ())) == 3:
        tiny["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    if "llama_4_scaling_beta" in rope:  # which sets in past this length
        tiny["original_max_position_embeddings"] = _SHORT
    return tiny
