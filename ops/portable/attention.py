"""Attention for each packed sample by itself, so that no mask spans the pack."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.eager.attention import Pattern


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    if query.device.type != "cpu" and query.dtype == torch.float32:
        # CUDA's only fused fp32 kernel has no grouped queries, and the fallback is quadratic in memory.
        key, value = (tensor.repeat_interleave(query.shape[2] // key.shape[2], 2) for tensor in (key, value))
    outputs = []
    samples = (tensor.transpose(1, 2).split(pattern.lengths, 2) for tensor in (query, key, value))
    for queries, keys, values in zip(*samples, strict=True):
        band = _band(queries.shape[2], pattern.window, query.device)
        output = F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=band,
            dropout_p=pattern.dropout,
            is_causal=pattern.is_causal and band is None,
            scale=pattern.scale,
            enable_gqa=query.shape[2] != key.shape[2],
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _band(length: int, window: int | None, device: torch.device) -> Tensor | None:
    if window is None or length <= window:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)
