"""What remains to do with a step's gradients after its last backward pass."""

from collections.abc import Collection, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parallel.mesh import Mesh
from parallel.shards import local, shard_count

_BUCKET_ELEMENTS = 2**25


@torch.no_grad()
def reduce_tp_replicas(parameters: Iterable[nn.Parameter], partial: Collection[nn.Parameter], mesh: Mesh) -> None:
    """Reduce the gradients of the weights that TP does not split.

    The `partial` ones saw only this rank's heads, units or tokens, and are summed. The others are equal in theory.
    They are averaged all the same, because kernels that add in varying order would let the replicas drift apart.
    """
    if mesh.tp_group is None:
        return
    bucket: list[Tensor] = []
    for parameter in parameters:
        is_split = isinstance(parameter, DTensor) and "tp" in (parameter.device_mesh.mesh_dim_names or ())
        if parameter.grad is None or is_split:
            continue
        gradient = local(parameter.grad)
        bucket.append(gradient if parameter in partial else gradient.div_(mesh.layout.tp))
        if sum(tensor.numel() for tensor in bucket) >= _BUCKET_ELEMENTS:
            _sum_together(bucket, mesh.tp_group)
            bucket = []
    if bucket:
        _sum_together(bucket, mesh.tp_group)


@torch.no_grad()
def reduce_tied(parameter: nn.Parameter, mesh: Mesh) -> None:
    """Sum the gradients of the first stage's embedding and the last stage's copy of it."""
    if parameter.grad is not None:
        dist.all_reduce(local(parameter.grad), group=mesh.end_stages_group)


@torch.no_grad()
def squared_norm_share(parameters: Iterable[nn.Parameter], mesh: Mesh) -> Tensor:
    """This rank's share of the squared gradient norm: summed over all ranks, every element counts once."""
    stage_size = mesh.layout.world_size // mesh.layout.pp
    shares = [torch.zeros((), device=mesh.device)]
    for parameter in parameters:
        if parameter.grad is not None and local(parameter.grad).numel():
            # Row by row: one fp32 sum over a whole embedding loses digits.
            rows = torch.linalg.vector_norm(local(parameter.grad), dim=-1)
            shares.append(rows.square().sum() * (shard_count(parameter) / stage_size))
    return torch.stack(shares).sum()


def _sum_together(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    for tensor, summed in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(summed.view_as(tensor))
