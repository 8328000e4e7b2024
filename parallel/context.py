"""Context parallelism, as in Ulysses: ranks split the tokens, and for attention trade them for a split of the heads."""

import math

from torch import Tensor

from ops.collectives import Group, all_to_all


def to_own_heads(heads: Tensor, group: Group) -> Tensor:
    """From [1, own tokens, heads, size] to [1, all tokens, own heads, size]. Too few key heads are repeated."""
    ranks = group.size()
    if (repeats := ranks // math.gcd(heads.shape[2], ranks)) > 1:
        heads = heads.repeat_interleave(repeats, 2)
    return all_to_all(heads[0].unflatten(1, (ranks, -1)).transpose(0, 1), group).flatten(0, 1)[None]


def to_own_tokens(heads: Tensor, group: Group) -> Tensor:
    return all_to_all(heads[0].unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2)[None]
