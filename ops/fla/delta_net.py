"""The three operators of a gated delta net, over all of a micro-batch's samples at once."""

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from ops.packs import boundaries


def gated_rms_norm(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm_gated(hidden, gate, weight, None, eps=eps)


def convolve(hidden: Tensor, weight: Tensor, activation: str, lengths: list[int]) -> Tensor:
    output, _ = causal_conv1d(_one_row(hidden), weight, activation=activation, **_ends(hidden, lengths))
    return output.reshape(hidden.shape)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, lengths: list[int]) -> Tensor:
    inputs = map(_one_row, (query, key, value, decay, beta))
    output, _ = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **_ends(query, lengths))
    return output.reshape(value.shape)


def _one_row(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[None]


def _ends(rows: Tensor, lengths: list[int]) -> dict[str, Tensor]:
    """With a copy on the host, the kernels need not wait for the device to plan their chunks."""
    devices = {"cu_seqlens": rows.device, "cu_seqlens_cpu": torch.device("cpu")}
    return {name: boundaries(tuple(lengths * len(rows)), torch.int64, device) for name, device in devices.items()}
