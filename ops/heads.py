"""Fits unusual heads to the attention kernels: values narrower than keys, and ALiBi's position bias."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.device import upload
from ops.eager.attention import Pattern

ALIBI_WIDTH = 16  # what the bias adds to a head's size
_EXACT_IN_BF16 = 256


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """The paper's: a geometric series for the largest power of two, then every other one of the next."""
    whole = 2 ** int(math.log2(heads))
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2 ** (-4 * step / whole) for step in steps)


def attend_fitted(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, slopes: Sequence[float]
) -> Tensor:
    if slopes:
        query, key = _with_alibi(query, key, pattern, slopes)
    size = value.shape[-1]
    if size == key.shape[-1]:
        return kernel(query, key, value, pattern)
    return kernel(query, key, F.pad(value, (0, key.shape[-1] - size)), pattern)[..., :size]


def _with_alibi(query: Tensor, key: Tensor, pattern: Pattern, slopes: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Softmax ignores a shift, so the bias may be a slope times the key's position: one more term of the product.

    No kernel then needs a mask of heads x tokens x tokens. Both factors come in parts that bf16 holds exactly.
    """
    terms = _alibi_terms(tuple(slopes), pattern.scale, tuple(pattern.lengths), query.dtype, query.device)
    query, key = (
        torch.cat([x, more.expand(*x.shape[:-1], -1)], -1) for x, more in zip((query, key), terms, strict=True)
    )
    return query, key


@functools.lru_cache(maxsize=16)
def _alibi_terms(
    slopes: tuple[float, ...], scale: float, lengths: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """All layers share one copy on the device."""
    exact = torch.tensor(slopes) / scale
    coarse = exact.to(dtype).float()
    positions = torch.cat([torch.arange(length) for length in lengths])
    low = positions % _EXACT_IN_BF16
    of_heads = torch.stack([coarse, coarse, exact - coarse, exact - coarse], -1)
    of_tokens = torch.stack([positions - low, low] * 2, -1)[:, None]
    return [upload(F.pad(more, (0, ALIBI_WIDTH - 4)).to(dtype), device) for more in (of_heads, of_tokens)]
