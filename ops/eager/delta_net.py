"""transformers' own convolution and delta rule, run on each packed sample by itself so that nothing leaks."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5


def _undecorated(function: Any) -> Any:
    """The decorators would switch to another library's kernel wherever one is installed."""
    if isinstance(function, torch.nn.Module):  # the `kernels` package wraps a function in one
        function = next(filter(inspect.isfunction, inspect.getclosurevars(function.forward).nonlocals.values()))
    return inspect.unwrap(function)


_convolve = _undecorated(modeling_qwen3_5.causal_conv1d_fn)
chunked_rule = _undecorated(modeling_qwen3_5.torch_chunk_gated_delta_rule)
stepwise_rule = _undecorated(modeling_qwen3_5.torch_recurrent_gated_delta_rule)


def convolve(hidden: Tensor, weight: Tensor, activation: str, lengths: list[int]) -> Tensor:
    """`hidden` is [rows, tokens, channels], and `weight` is [channels, width]."""
    samples = hidden.transpose(1, 2).split(lengths, 2)
    return torch.cat([_convolve(sample, weight, None, activation).transpose(1, 2) for sample in samples], 1)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, lengths: list[int]) -> Tensor:
    """All are [rows, tokens, heads, ...]. `decay` is a logarithm, and queries and keys get a unit length."""
    samples = zip(*(tensor.split(lengths, 1) for tensor in (query, key, value, decay, beta)), strict=True)
    return torch.cat([chunked_rule(*sample, use_qk_l2norm_in_kernel=True)[0] for sample in samples], 1)
