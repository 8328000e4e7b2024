"""The relation between a whole tensor and the part of it that one rank holds."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ops.linear import local


def chunk_bounds(size: int, chunks: int, index: int) -> tuple[int, int]:
    """Where `torch.chunk` starts and ends a piece. The last pieces may be short or empty."""
    width = -(-size // chunks)
    return min(index * width, size), min((index + 1) * width, size)


def local_box(tensor: Tensor) -> tuple[slice, ...]:
    """The slices of the whole tensor that this rank holds."""
    box = [slice(0, size) for size in tensor.shape]
    for dim, group in _cuts(tensor):
        edge = box[dim]
        start, stop = chunk_bounds(edge.stop - edge.start, group.size(), group.rank())
        box[dim] = slice(edge.start + start, edge.start + stop)
    return tuple(box)


@torch.no_grad()
def gather(tensor: Tensor, buffer: Tensor | None = None) -> Tensor:
    """The whole tensor, on every rank that holds a part of it. Given a flat `buffer`, in that and in its dtype."""
    if buffer is None:
        buffer = local(tensor).new_empty(tensor.numel())
    # Shards may be uneven or empty. Adding them into zeros is exact and needs no padding.
    whole = buffer[: tensor.numel()].view(tensor.shape).zero_()
    whole[local_box(tensor)] = local(tensor)
    for _, group in _cuts(tensor):
        dist.all_reduce(whole, group=group)
    return whole


def shard_count(tensor: Tensor) -> int:
    return math.prod(group.size() for _, group in _cuts(tensor))


def _cuts(tensor: Tensor) -> list[tuple[int, dist.ProcessGroup]]:
    """Each dimension that is cut, and over which ranks. TP, the innermost axis, cuts first."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    return [
        (placement.dim, mesh.get_group(axis))  # type: ignore[attr-defined]
        for axis, placement in reversed(list(enumerate(tensor.placements)))
        if not placement.is_replicate() and mesh.size(axis) > 1
    ]


def as_shard_of(like: Tensor, own: Tensor) -> Tensor:
    """The tensor that is sharded as `like` is, and of which this rank holds `own`."""
    if not isinstance(like, DTensor):
        return own
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


@torch.no_grad()
def zeros_like(like: Tensor) -> Tensor:
    """Without DTensor's slow search for a sharding."""
    return as_shard_of(like, torch.zeros_like(local(like)))


def on_host(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor that is sharded as `like` is."""
    return torch.empty_like(like.detach(), dtype=dtype, device="cpu")
