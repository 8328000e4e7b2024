"""PyTorch's own variable-length flash attention, over all of a micro-batch's samples at once."""

import torch
from torch import Tensor
from torch.nn.attention import varlen

from ops.eager.attention import Pattern
from ops.packs import boundaries

_UNBOUNDED = -1


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    ends, longest = boundaries(tuple(pattern.lengths * len(query)), torch.int32, query.device), max(pattern.lengths)
    before = pattern.window - 1 if pattern.window else _UNBOUNDED
    output = varlen.varlen_attn(
        query.flatten(0, 1),
        key.flatten(0, 1),
        value.flatten(0, 1),
        ends,
        ends,
        longest,
        longest,
        scale=pattern.scale,
        window_size=(before, 0 if pattern.is_causal else _UNBOUNDED),
        enable_gqa=query.shape[2] != key.shape[2],
    )
    assert isinstance(output, Tensor)
    return output.unflatten(0, query.shape[:2])
