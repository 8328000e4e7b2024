"""Attention for each packed sample by itself, so that no mask spans the pack."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from numpy import index_exp
from torch import Tensor

from ops.autograd import Function
from ops.eager.attention import Pattern, visible

_SINK_WIDTH = 8  # what a sink adds to a head's size, which the fused kernels want in eights
_KEY_BLOCK, _MOST_BLOCKS = 96, 8
_cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    if query.device.type != "cpu" and query.dtype == torch.float32:
        # CUDA's only fused fp32 kernel has no grouped queries, and the fallback is quadratic in memory.
        key, value = (tensor.repeat_interleave(query.shape[2] // key.shape[2], 2) for tensor in (key, value))
    if len(pattern.lengths) == 1:
        return _attend_rows(pattern, query, key, value, pattern.image_numbers)
    # Neighbours of one length, such as a tower's tiles, go as one batch.
    outputs, runs = [], [(length, len(list(run))) for length, run in itertools.groupby(pattern.lengths)]
    tensors = [query, key, value, *([] if pattern.image_numbers is None else [pattern.image_numbers])]
    parts = (tensor.split([length * count for length, count in runs], 1) for tensor in tensors)
    for (length, _), *own in zip(runs, *parts, strict=True):
        output = _attend_rows(pattern, *(part.reshape(-1, length, *part.shape[2:]) for part in own))
        outputs.append(output.reshape(len(query), -1, *query.shape[2:]))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _attend_rows(
    pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, image_numbers: Tensor | None = None
) -> Tensor:
    (_, length, _, size), mask = query.shape, None
    is_plain = pattern.is_causal and not pattern.dropout
    if length > (pattern.window or length) or image_numbers is not None or pattern.sinks is not None:
        mask = visible(length, pattern, image_numbers, query.device)
        if pattern.sinks is not None:
            (query, key, value), mask = (
                _with_sinks(query, key, value, pattern.sinks / pattern.scale),
                F.pad(mask, (1, 0), value=True),
            )
    elif length > _KEY_BLOCK and query.is_cpu and query.dtype == torch.float32 and is_plain:
        heads = (tensor.contiguous().transpose(1, 2) for tensor in (query, key, value))
        return _CausalOnCpu.apply(*heads, pattern.scale).transpose(1, 2)
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=pattern.dropout,
        is_causal=pattern.is_causal and mask is None,
        scale=pattern.scale,
        enable_gqa=query.shape[2] != key.shape[2],
    ).transpose(1, 2)
    return output if pattern.sinks is None else output[..., :size]


class _CausalOnCpu(Function):
    """torch's kernel skips only whole blocks of 512 keys. Its backward pass can be given narrower ones."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output, log_sums = _cpu_forward(query, key, value, 0.0, True, scale=scale)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
        size = max(_KEY_BLOCK, query.shape[2] // _MOST_BLOCKS)
        for start in range(0, query.shape[2], size):
            later, own = index_exp[:, :, start:], index_exp[:, :, start : start + size]
            inputs = upstream[later], query[later], key[own], value[own], output[later], log_sums[later]
            term, of_key[own], of_value[own] = _cpu_backward(*inputs, 0.0, True, scale=ctx.scale)
            of_query[later].add_(term)
        return of_query, of_key, of_value, None


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more key comes first, with no value. It has a dimension of its own, where the queries hold the sinks."""
    more = F.pad(products[:, None].to(query.dtype), (0, _SINK_WIDTH - 1)).expand(*query.shape[:3], -1)
    key, value = (F.pad(tensor, (0, _SINK_WIDTH, 0, 0, 1, 0)) for tensor in (key, value))
    key[:, 0, :, query.shape[3]] = 1
    return torch.cat([query, more], -1), key, value
