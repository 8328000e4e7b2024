"""The relation between a whole tensor and the part of it that one rank holds."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def chunk_bounds(size: int, chunks: int, index: int) -> tuple[int, int]:
    """Where `torch.chunk` starts and ends a piece. The last pieces may be short or empty."""
    width = -(-size // chunks)
    return min(index * width, size), min((index + 1) * width, size)


def local_box(tensor: Tensor) -> tuple[slice, ...]:
    """The slices of the whole tensor that this rank holds."""
    return _boxes(tensor)[0][0]


def gather(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The whole tensor, on every rank that holds a part of it."""
    part = local(tensor).detach().to(dtype or tensor.dtype)
    for box, outer, group in _boxes(tensor):
        if group is None:
            continue
        # Shards may be uneven or empty. Adding them into zeros is exact and needs no padding.
        whole = part.new_zeros([edge.stop - edge.start for edge in outer])
        whole[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))] = part
        dist.all_reduce(whole, group=group)
        part = whole
    return part


def copies(tensor: Tensor, stage_size: int) -> int:
    """How many of a pipeline stage's ranks hold the same part of the tensor as this one."""
    for _, _, group in _boxes(tensor):
        stage_size //= 1 if group is None else group.size()
    return stage_size


def _boxes(tensor: Tensor) -> list[tuple[tuple[slice, ...], tuple[slice, ...], dist.ProcessGroup | None]]:
    """Each cut, last first: the box after it, the box before it, and the group that shares the latter."""
    box = tuple(slice(0, size) for size in tensor.shape)
    cuts: list[tuple[tuple[slice, ...], tuple[slice, ...], dist.ProcessGroup | None]] = [(box, box, None)]
    if not isinstance(tensor, DTensor):
        return cuts
    mesh = tensor.device_mesh
    # TP, the innermost axis, cuts first. FSDP then cuts each TP shard.
    for axis in reversed(range(mesh.ndim)):
        placement = tensor.placements[axis]
        if placement.is_replicate() or mesh.size(axis) == 1:
            continue
        dim: int = placement.dim  # type: ignore[attr-defined]
        outer, edge = box, box[dim]
        start, stop = chunk_bounds(edge.stop - edge.start, mesh.size(axis), mesh.get_local_rank(axis))
        box = (*box[:dim], slice(edge.start + start, edge.start + stop), *box[dim + 1 :])
        cuts.insert(0, (box, outer, mesh.get_group(axis)))
    return cuts
