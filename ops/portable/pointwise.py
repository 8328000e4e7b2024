"""Norms, rotary positions and SwiGLU that keep less for the backward pass than autograd would."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    return _Norm.apply(hidden, weight.float() + 1 if zero_centred else weight, eps)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    return _Rotation.apply(query, cos, sin, interleaved), _Rotation.apply(key, cos, sin, interleaved)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate, up)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), F.silu(gate).mul_(upstream)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / hidden.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden * scale
        products = (upstream * normed).flatten(0, -2)
        of_weight = products.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        mean = (products @ weight.float()).view_as(scale) / -hidden.shape[-1]
        return normed.mul_(mean).addcmul_(upstream, weight).mul_(scale).to(hidden.dtype), of_weight, None


class _Rotation(torch.autograd.Function):
    """Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _turn(heads, cos[:, :, None], sin[:, :, None], interleaved, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(upstream, cos[:, :, None], sin[:, :, None], ctx.interleaved, -1), None, None, None


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: int) -> Tensor:
    size = cos.shape[-1]
    first, second = (
        (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(size // 2), slice(size // 2, size))
    )
    turned = heads * (cos if size == heads.shape[-1] else F.pad(cos, (0, heads.shape[-1] - size), value=1))
    turned[..., first].addcmul_(heads[..., second], sin[..., first if sign > 0 else second], value=-sign)
    turned[..., second].addcmul_(heads[..., first], sin[..., second if sign > 0 else first], value=sign)
    return turned
