"""A tower's patch embedding as one matrix product. CANN lacks bf16 Conv3d in some releases, and CUDA's is slow."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def embed_patches(convolution: Any, pixels: Tensor) -> Tensor:
    """What a convolution gives whose stride is its kernel's size. Its weight keeps its shape."""
    for axis, side in enumerate(convolution.kernel_size, start=2):
        pixels = pixels.unfold(axis, side, side)
    axes = len(convolution.kernel_size)
    patches = pixels.movedim(1, 1 + axes).flatten(1 + axes)
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias).movedim(-1, 1)
