"""Where the samples of a micro-batch end, as variable-length kernels take it."""

import functools
import itertools

import torch
from torch import Tensor

from ops.device import upload


@functools.lru_cache(maxsize=64)
def boundaries(lengths: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zero, then each sample's end. All layers share one copy on the device."""
    return upload(torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype), device)
