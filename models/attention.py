"""Stands between stock attention modules and a kernel, and tells them where packed samples end."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from data.prefixes import Prefixes, on_whole_samples
from models.families import Family
from ops.decoding import Cache
from ops.eager.attention import Pattern
from ops.heads import attend_fitted
from ops.registry import Kernel
from parallel.context import to_own_heads, to_own_tokens
from parallel.mesh import Mesh
from parallel.tensor import own_randomness


def install_attention(model: Any, kernel: Kernel) -> None:
    # Under a name with no mask function, transformers builds no mask. "flash" makes a tower pass all its images.
    name = "flash_" + kernel.path.replace(".", "_")
    AttentionInterface.register(name, partial(_attend, kernel.load()))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            # Not set_attn_implementation, which would look for a package of that name.
            module.config._attn_implementation = name


def tell_attention(model: Any, family: Family) -> None:
    for layer in model.get_submodule(family.layer_list) if family.untold else ():
        for attention in (module for name, module in layer.named_modules() if name in family.untold):
            layer.forward = partial(_telling, attention, layer.forward)


def _telling(attention: nn.Module, layer: Any, *args: Any, **kwargs: Any) -> Any:
    ours = {key: kwargs[key] for key in ("sample_lengths", "prefixes", "mesh", "decoding") if key in kwargs}
    hook = attention.register_forward_pre_hook(
        lambda _, own, named: (own, named | ours), prepend=True, with_kwargs=True
    )
    with hook:
        return layer(*args, **kwargs)


def _attend(
    kernel: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    image_numbers: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    sample_lengths: Sequence[int] | None = None,
    prefixes: Prefixes | None = None,
    cu_seq_lens_q: Tensor | None = None,
    slopes: Sequence[float] = (),
    mesh: Mesh | None = None,
    decoding: Cache | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """A decoder names its samples' lengths. A tower gives its images' ends, on the host, or has one image a row."""
    is_causal = bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal
    if attention_mask is not None:
        raise RuntimeError(f"{type(module).__name__} makes a mask of its own.")
    if is_causal and sample_lengths is None:
        raise RuntimeError(f"{type(module).__name__} was not told where its packed samples end.")
    if prefixes and not is_causal:
        raise RuntimeError(f"{type(module).__name__} sees later tokens, so its samples cannot share a prefix.")
    lengths = cu_seq_lens_q.diff().tolist() if cu_seq_lens_q is not None else list(sample_lengths or [query.shape[2]])
    heads, group = [tensor.transpose(1, 2) for tensor in (query, key, value)], mesh.cp_group if mesh else None
    query, key, value = [to_own_heads(tensor, group) for tensor in heads] if group else heads
    first = (mesh.tp_rank * mesh.layout.cp + mesh.cp_rank) * query.shape[2] if mesh else 0
    sinks = s_aux.chunk(group.size())[group.rank()] if group and s_aux is not None else s_aux
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    pattern = Pattern(lengths, is_causal, scale, sliding_window, dropout, softcap, sinks, image_numbers)
    attend = partial(decoding.attend, module) if decoding else attend_fitted
    own = partial(attend, kernel, pattern=pattern, slopes=slopes[first : first + query.shape[2]])
    with own_randomness(vars(module)["tp_rank"]) if dropout and "tp_rank" in vars(module) else nullcontext():
        output = on_whole_samples(prefixes, own, query, key, value, queries=1)
    return (to_own_tokens(output, group) if group else output).contiguous(), None
