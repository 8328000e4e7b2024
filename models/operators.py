"""Puts the chosen kernels into one model instance. Other instances of its classes are untouched."""

import inspect
import types
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data.prefixes import on_whole_samples
from models.attention import install_attention, tell_attention
from models.families import Family, Site, site_key
from models.rotary import real_parts, rotary_adapters
from ops.eager.experts import halves_of
from ops.embedding import look_up
from ops.linear import Source, join_layers, local_weight, project, take_over
from ops.low_rank import Halves
from ops.portable.patches import embed_patches
from ops.registry import Kernels
from parallel.context import to_own_heads, to_own_tokens
from parallel.tensor import showing

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
ATTENTION_SITES: tuple[Site, ...] = (
    "rotary", "rotary_pairs", "rotary_half_angles", "rotary_paired_angles", "attention"
)  # fmt: skip
LAYER_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_GROUPED_RANK = 8  # grouped products need rows of a multiple of 16 bytes
_MOST_GRAPHS = 64  # all modules share one count, for each shape, with and without gradients


def install_operators(model: Any, family: Family, kernels: Kernels, own_attention: bool = False) -> None:
    """`own_attention`: even eager's is replaced, since a layer sees only some tokens, or decodes from a cache."""
    attention, text = kernels["attn_implementation"], model.config.get_text_config()
    is_fused, sees_images = attention.name != "eager", family.tower and family.tower.sees_whole_images
    if is_fused or own_attention or family.is_derived or sees_images or getattr(text, "alibi", False):
        install_attention(model, attention)
    if is_fused and (embedding := model.get_input_embeddings()).weight.requires_grad:
        embedding.forward = partial(look_up, embedding, padding=embedding.padding_idx)
    for path, module in model.named_modules():
        kind = type(module).__name__
        if site := site_of(path, module, family):
            install_site(module, site, kernels)
        elif kind == "Qwen2_5_VisionTransformerPretrainedModel":  # an NPU sorts integers on its slow general cores
            _rebind(module, {"torch": types.SimpleNamespace(argsort=lambda order: order.float().argsort())})
        elif kind == "DeepseekV2RotaryEmbedding":
            module.forward = partial(real_parts, module)
        elif isinstance(module, nn.Conv2d | nn.Conv3d) and module.stride == module.kernel_size:
            module.forward = partial(embed_patches, module)  # type: ignore[method-assign]
    tell_attention(model, family)


def site_of(path: str, module: nn.Module, family: Family) -> Site | None:
    kind = type(module).__name__
    if type(module) is nn.Linear:
        return "linear"
    if family.sites is not None:
        return family.sites.get(site_key(path, module)) if family.part_of(path) == "language" else None
    if kind.endswith("Attention"):
        pairs = family.interleaved_rotary and not hasattr(getattr(module, "config", None), "rope_interleave")
        if not rotary_calls(module) and family.layer_of(path) is not None and not family.variant:
            raise RuntimeError(f"{kind} calls no rotary function of a known name. Install the pinned transformers.")
        return "rotary_pairs" if pairs else "rotary"
    suffixes: dict[str, Site | None] = {
        "RMSNorm": "zero_centred_norm" if family.zero_centred_norms else "norm",
        "RMSNormGated": "gated_norm",
        "MLP": "mlp" if hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj") else None,
        "DecoderLayer": "layer" if module._modules.keys() == LAYER_PARTS else None,
        "Experts": "experts",
        "GatedDeltaNet": "delta_net",
    }
    return next((site for suffix, site in suffixes.items() if kind.endswith(suffix)), None)


def install_site(module: Any, site: Site, kernels: Kernels) -> None:
    def kernel(operator: str) -> Any:
        return kernels[f"{operator}_implementation"].load()

    def is_changed(operator: str) -> bool:
        return kernels[f"{operator}_implementation"].name != "eager"

    if site in ("norm", "zero_centred_norm") and is_changed("rms_norm"):
        module.forward = partial(_norm, kernel("rms_norm"), module, epsilon_of(module), site != "norm")
    elif site == "gated_norm" and is_changed("rms_norm_gated"):
        module.forward = partial(_gated_norm, kernel("rms_norm_gated"), module)
    elif site == "mlp" and is_changed("swiglu_mlp"):
        _take_over_mlp(module, kernel("swiglu_mlp"))
    elif site == "layer" and is_changed("rms_norm"):
        module.forward = partial(_layer, module._modules)
    elif site == "linear" and is_changed("attn"):
        take_over(module)
    elif site in ATTENTION_SITES:
        if is_changed("attn") and all(type(module._modules.get(name)) is nn.Linear for name in _PROJECTIONS):
            join_layers([module.get_submodule(name) for name in _PROJECTIONS])
            if "o_proj" in module._modules:
                vars(module.o_proj)["joined"] = [module.o_proj]
        adapters = rotary_adapters(site, is_changed("rotary_pos_emb"))
        if site != "attention" and (called := adapters.keys() & rotary_calls(module)):
            _rebind(module, {name: partial(adapters[name], kernel("rotary_pos_emb")) for name in called})
    # The rest is replaced under eager too: stock code would leak between samples, or not take sharded weights.
    elif site == "experts":
        gate = kernel("swiglu_mlp") if is_changed("swiglu_mlp") else partial(_stock_gate, module.act_fn)
        module.forward = partial(_experts, kernel("moe"), gate, module)
    elif site == "own_experts":
        module.forward = partial(_own_experts, module, module.forward)
    elif site == "delta_net":
        functions = {
            "causal_conv1d_forward": partial(_convolve, kernel("causal_conv1d")),
            "torch_chunk_gated_delta_rule": partial(_delta_rule, kernel("chunk_gated_delta_rule"), module),
        }
        _rebind(module, functions)


def compile_blocks(model: nn.Module, family: Family) -> None:
    """Attention and experts stay as they are: they take each pack's own lengths, and would compile anew for each."""
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    for path, module in model.get_submodule(family.layer_list).named_modules(prefix=family.layer_list):
        if (site := site_of(path, module, family)) in ("norm", "zero_centred_norm"):
            module.forward = torch.compile(module.forward, dynamic=True)
        elif site == "mlp":
            activation = getattr(module, "act_fn", F.silu)
            _take_over_mlp(module, partial(torch.compile(_stock_gate, dynamic=True), activation))


def rotary_calls(attention: nn.Module) -> set[str]:
    return {name for name in called_names(attention) if name.startswith("apply_rotary_")}


def called_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(_stock_forward(module).__code__.co_names)


def epsilon_of(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _stock_forward(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def _rebind(module: nn.Module, functions: dict[str, Any]) -> None:
    """Give one instance its class's own forward code, with some of the global functions that it calls replaced."""
    stock = _stock_forward(module)
    if missing := functions.keys() - stock.__code__.co_names:
        raise RuntimeError(f"{type(module).__name__} does not call {missing}. Install the pinned transformers.")
    forward = types.FunctionType(
        stock.__code__, stock.__globals__ | functions, stock.__name__, stock.__defaults__, stock.__closure__
    )
    forward.__kwdefaults__ = stock.__kwdefaults__
    module.forward = types.MethodType(forward, module)


def _layer(parts: dict[str, Any], hidden_states: Tensor, attention_mask: None = None, **kwargs: Any) -> Tensor:
    """The usual decoder layer, with its first residual connection inside the norm that follows it."""
    normed = parts["input_layernorm"](hidden_states)
    attended, _ = parts["self_attn"](hidden_states=normed, attention_mask=attention_mask, **kwargs)
    normed, hidden = parts["post_attention_layernorm"](attended, hidden_states)
    return hidden + parts["mlp"](normed)


def _norm(
    kernel: Any, module: Any, eps: float, zero_centred: bool, hidden: Tensor, residual: Tensor | None = None
) -> Any:
    return kernel(hidden, module._parameters["weight"], eps, zero_centred, residual)


def _gated_norm(kernel: Any, module: Any, hidden: Tensor, gate: Tensor) -> Any:
    return kernel(hidden, gate, module.weight, module.variance_epsilon)


def _take_over_mlp(mlp: Any, gate: Any) -> None:
    first = [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]
    last = [mlp.down_proj]
    for layers in (first, last):
        for layer in layers:
            vars(layer)["joined"] = layers
    mlp.forward = partial(_mlp, gate, first, last)


def _mlp(gate: Any, first: list[nn.Module], last: list[nn.Module], hidden: Tensor) -> Tensor:
    (halves,) = project(first, hidden, stack=len(first) > 1)
    halves = halves if len(first) > 1 else halves_of(halves)
    return project(last, gate(halves), source=Source(gate, halves))[0]


def _stock_gate(activation: Any, halves: Tensor) -> Tensor:
    gate, up = halves.unbind()
    return activation(gate) * up


def _experts(kernel: Any, gate: Any, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Any:
    def run(hidden: Tensor, shares: Tensor) -> Any:
        gate_up, down = local_weight(module, "gate_up_proj").flatten(1, 2), local_weight(module, "down_proj")
        adapters = _experts_halves(module, "gate_up_proj"), _experts_halves(module, "down_proj")
        return kernel(hidden, chosen, shares.to(hidden.dtype), gate_up, down, gate, adapters)

    # The kernel would keep unpacked weights for the backward pass.
    if "packings" in vars(module) and torch.is_grad_enabled():
        return checkpoint(run, hidden, shares, use_reentrant=False)
    return run(hidden, shares)


def _own_experts(module: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Their own code, on those that this rank holds."""
    weights = {name: local_weight(module, name) for name, weight in module._parameters.items() if weight is not None}
    with showing(module, **weights, num_experts=len(next(iter(weights.values())))):
        return stock(*args, **kwargs)


def _experts_halves(module: Any, name: str) -> Halves | None:
    if (scale := vars(module).get("lora_scales", {}).get(name)) is None:
        return None
    first, second = (local_weight(module, f"{name}_lora_{half}") for half in "AB")
    padding = -first.shape[1] % _GROUPED_RANK
    return F.pad(scale * first, (0, 0, 0, padding)), F.pad(second.flatten(1, -2), (0, padding))


def _convolve(
    kernel: Any, convolution: Any, hidden: Tensor, *_: Any, activation: str, sample_lengths: list[int], **more: Any
) -> Any:
    convolve = partial(more["decoding"].convolve, convolution, kernel) if "decoding" in more else kernel
    hidden, weight = hidden.transpose(1, 2), convolution.weight[:, 0]
    if group := "mesh" in more and more["mesh"].cp_group:
        # Each channel is convolved by itself, so CP trades the tokens for a split of those.
        hidden, weight = to_own_heads(hidden, group), weight.chunk(group.size())[group.rank()]
    output = on_whole_samples(
        more.get("prefixes"), lambda own: convolve(own, weight, activation, sample_lengths), hidden
    )
    return (to_own_tokens(output, group) if group else output).transpose(1, 2)


def _delta_rule(
    kernel: Any, net: nn.Module, *heads: Tensor, g: Tensor, beta: Tensor, sample_lengths: list[int], **more: Any
) -> tuple[Tensor, None]:
    rule = partial(more["decoding"].delta_rule, net) if "decoding" in more else kernel
    group = "mesh" in more and more["mesh"].cp_group
    parts = (to_own_heads(part, group) if group else part for part in (*heads, g, beta))
    output = on_whole_samples(more.get("prefixes"), lambda *own: rule(*own, sample_lengths), *parts, queries=1)
    return to_own_tokens(output, group) if group else output, None
