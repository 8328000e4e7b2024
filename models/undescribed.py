"""What can be learnt of a causal language model whose family Upslope has no description of."""

import re
from typing import Any

import torch
from torch import nn

from conf.errors import UserError
from models.building import build_skeleton, parse_config, stock_model
from models.families import TINY_WIDTH, Family
from models.stage import run_whole

_MOST_TWIN_PARAMETERS = 10**8
_WIDE = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|word_embed_proj_dim")


def find_layers(model: Any, family: Family) -> list[Any]:
    """The decoder's. With no description, they are taken to be the list of modules that has the most weights."""
    if family.is_described:
        return list(model.get_submodule(family.decoder).layers)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def use_stock_attention(model: Any, name: str) -> None:
    """transformers' own sdpa, where the model has it. That leaves out a cap on the scores without a word."""
    if name != "eager" and model._supports_sdpa and not getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")


def shrink(config: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """Narrow it by the usual keys, and keep all its layers, which may be of many kinds."""
    parsed = parse_config(config)
    real, heads = parsed.to_dict(), getattr(parsed, "num_attention_heads", None)
    grouped = real.get("num_key_value_heads") not in (None, heads)
    sizes = {"vocab_size": vocabulary, "hidden_size": TINY_WIDTH, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"num_key_value_heads": 2 if grouped else 4, "rotary_dim": 8}
    tiny: dict[str, Any] = {parsed.attribute_map.get(key, key): size for key, size in sizes.items()}
    tiny = {key: size for key, size in tiny.items() if real.get(key)}
    tiny |= {key: TINY_WIDTH for key, size in real.items() if _WIDE.search(key) and isinstance(size, int)}
    tiny |= {key: 0.0 for key, rate in real.items() if re.search("dropout|pdrop", key) and isinstance(rate, float)}
    tiny |= {key: None for key, token in real.items() if key.endswith("token_id") and _past(token, vocabulary)}
    twin = build_skeleton("models.building.stock_model", config | tiny, ())
    if sum(parameter.numel() for parameter in twin.parameters()) > _MOST_TWIN_PARAMETERS:
        raise UserError(f"No tiny twin of {config['model_type']} can be made, since its sizes have unusual keys.")
    return config | tiny


def keeps_samples_apart(config: dict[str, Any], attention: str) -> bool:
    """Whether a twin gives a packed sample the logits that it gives it alone, knowing only the positions."""
    try:
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.default_generator.manual_seed(0)
            twin = stock_model(parse_config(shrink(config, 100))).eval()
            use_stock_attention(twin, attention)
            ids, places = torch.randint(3, 100, (1, 16)), torch.arange(16)
            embedded: list[torch.Tensor] = []
            twin.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
            packed = run_whole(twin, ids, torch.cat([places[:7], places[:9]])[None], places[7:])
            # A leak may be faint in random weights, but its gradient is not zero.
            (reach,) = torch.autograd.grad(packed.square().sum(), embedded)
            alone = run_whole(twin, ids[:, 7:], places[None, :9], places[:9])
    except Exception:  # whatever an unknown model raises, nothing has been shown
        return False
    return not reach[0, :7].any() and torch.allclose(packed, alone, atol=1e-4 * float(alone.detach().abs().max()))


def uncalled_linears(config: dict[str, Any]) -> set[str]:
    """The last names of linear layers whose weights the model's code reads by itself, as a twin shows."""
    with torch.random.fork_rng(devices=[], device_type="cpu"), torch.no_grad():
        twin = stock_model(parse_config(shrink(config, 100)))
        kinds = {layer: name.rpartition(".")[2] for name, layer in twin.named_modules() if isinstance(layer, nn.Linear)}
        uncalled = set(kinds.values())
        for layer in kinds:
            layer.register_forward_hook(lambda module, *_: uncalled.discard(kinds[module]))
        run_whole(twin, torch.arange(3, 19)[None], torch.arange(16)[None], torch.arange(16))
    return uncalled


def _past(tokens: Any, vocabulary: int) -> bool:
    return any(
        token is not None and token >= vocabulary for token in (tokens if isinstance(tokens, list) else [tokens])
    )
