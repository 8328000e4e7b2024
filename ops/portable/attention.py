"""Attention for each packed sample by itself, so that no mask spans the pack."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    dropout: float = 0.0,
    is_causal: bool = True,
    sliding_window: int | None = None,
    sample_lengths: Sequence[int] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. Inputs are [batch, heads, tokens, size], and each row has `sample_lengths`."""
    if is_causal and sample_lengths is None:
        raise RuntimeError(f"{type(module).__name__} was not told where its packed samples end.")
    if query.device.type != "cpu" and query.dtype == torch.float32:
        # CUDA's only fused fp32 kernel has no grouped queries, and the fallback is quadratic in memory.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    lengths = list(sample_lengths or [query.shape[2]])
    outputs = []
    for queries, keys, values in zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True):
        band = _band(queries.shape[2], sliding_window, query.device)
        output = F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=band,
            dropout_p=dropout,
            is_causal=is_causal and band is None,
            scale=scaling,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], None


def _band(length: int, window: int | None, device: torch.device) -> Tensor | None:
    if window is None or length <= window:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)
