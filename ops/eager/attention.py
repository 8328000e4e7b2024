"""Attention from its definition, under one mask over the whole pack."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, and how its scores are treated."""

    lengths: list[int]  # of the samples along each row
    is_causal: bool
    scale: float
    window: int | None = None  # a query's own key counts
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """The inputs and the output are [rows, tokens, heads, size]. Keys and values may have fewer heads."""
    key, value = (tensor.repeat_interleave(query.shape[2] // key.shape[2], 2) for tensor in (key, value))
    seen = torch.block_diag(*(torch.ones(length, length) for length in pattern.lengths))
    if pattern.is_causal:
        seen = seen.tril().triu(1 - (pattern.window or len(seen)))
    scores = torch.einsum("bqhd,bkhd->bhqk", query.float(), key.float()) * pattern.scale
    weights = scores.masked_fill(seen.to(query.device) == 0, -torch.inf).softmax(-1, dtype=torch.float32)
    return torch.einsum("bhqk,bkhd->bqhd", F.dropout(weights.to(value.dtype), pattern.dropout), value)
