"""Norms, rotary positions and SwiGLU on torch_npu. The vendor supplies their derivatives."""

import torch
import torch_npu
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    # In bf16, one plus a small weight would round most of the weight away.
    return torch_npu.npu_rms_norm(hidden, weight.float() + 1 if zero_centred else weight, eps)[0]


def gated_rms_norm(hidden: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return swiglu(gate, rms_norm(hidden, weight, eps))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(torch.cat([gate, up], -1), -1)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    size, mode = cos.shape[-1], "interleave" if interleaved else "half"
    # As one row, which is the only shape that both modes take with each row's own positions.
    cos, sin = (angles.reshape(1, -1, 1, size) for angles in (cos, sin))

    def turn(heads: Tensor) -> Tensor:
        row = heads.flatten(0, 1)[None]
        if size == heads.shape[-1]:
            return torch_npu.npu_rotary_mul(row, cos, sin, mode).view(heads.shape)
        turned, kept = row.split([size, heads.shape[-1] - size], -1)
        return torch.cat([torch_npu.npu_rotary_mul(turned, cos, sin, mode), kept], -1).view(heads.shape)

    return turn(query), turn(key)
