"""Norms, rotary positions and SwiGLU from Liger Kernel."""

from liger_kernel.transformers import functional
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    # Not in place: the backward pass would overwrite a gradient that a residual connection may share.
    return functional.liger_rms_norm(
        hidden, weight, eps, float(zero_centred), "gemma" if zero_centred else "llama", in_place=False
    )


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.liger_swiglu(gate, up)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = functional.liger_rope(query.transpose(1, 2), key.transpose(1, 2), cos, sin)
    return query.transpose(1, 2), key.transpose(1, 2)
