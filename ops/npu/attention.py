"""npu_fusion_attention over all of a micro-batch's samples at once."""

import functools
import itertools
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ops.eager.attention import Pattern

_MAX_SAMPLES = 1024
_MASK_SIDE = 2048
_CAUSAL_MODE, _BAND_MODE = 3, 4


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    options: dict[str, Any] = {"scale": pattern.scale, "keep_prob": 1 - pattern.dropout}
    if pattern.is_causal:
        # Without a mask the kernel ignores the mode, and attends to the future with no error.
        options |= {"atten_mask": _future(query.device), "sparse_mode": _CAUSAL_MODE}
        if pattern.window:
            options |= {"sparse_mode": _BAND_MODE, "pre_tockens": pattern.window - 1, "next_tockens": 0}
    lengths = pattern.lengths * len(query)
    tokens = [tensor.flatten(0, 1) for tensor in (query, key, value)]
    outputs, start = [], 0
    for first in range(0, len(lengths), _MAX_SAMPLES):
        ends = list(itertools.accumulate(lengths[first : first + _MAX_SAMPLES]))
        inputs = (tensor[start : start + ends[-1]] for tensor in tokens)
        output, *_ = torch_npu.npu_fusion_attention(
            *inputs, query.shape[2], "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **options
        )
        outputs.append(output)
        start += ends[-1]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).unflatten(0, query.shape[:2])


@functools.cache
def _future(device: torch.device) -> Tensor:
    """The one mask that the sparse modes take at any length. True hides a key."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool).triu(1).to(device)
