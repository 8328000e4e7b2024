"""What remains to do with a step's gradients after its last backward pass."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.distributed.tensor import DTensor

from ops.linear import local
from parallel.mesh import Mesh
from parallel.shards import shard_count

_LEAST_ALONE = 2**19  # elements; smaller gradients travel together


@torch.no_grad()
def reduce_tp_replicas(parameters: Iterable[nn.Parameter], partial: Collection[nn.Parameter], mesh: Mesh) -> None:
    """Reduce the gradients of the weights that TP does not split.

    The `partial` ones saw only this rank's heads, units or tokens, and are summed. The others are equal in theory.
    All take the first rank's all the same, because kernels that add in varying order would let them drift apart.
    """
    if (group := mesh.tp_group) is None:
        return
    whole = [
        parameter
        for parameter in parameters
        if parameter.grad is not None
        and not (isinstance(parameter, DTensor) and "tp" in (parameter.device_mesh.mesh_dim_names or ()))
    ]
    for is_summed in (True, False):
        gradients = [local(parameter.grad) for parameter in whole if (parameter in partial) == is_summed]  # type: ignore[arg-type]
        small = [gradient for gradient in gradients if gradient.numel() < _LEAST_ALONE]
        joined = [_flatten_dense_tensors(small)] if small else []
        for tensor in (*(gradient for gradient in gradients if gradient.numel() >= _LEAST_ALONE), *joined):
            dist.all_reduce(tensor, group=group) if is_summed else dist.broadcast(tensor, group=group, group_src=0)
        if small:
            torch._foreach_copy_(small, _unflatten_dense_tensors(joined[0], small))


@torch.no_grad()
def reduce_tied(parameter: nn.Parameter, mesh: Mesh) -> None:
    """Sum the gradients of the first stage's embedding and the last stage's copy of it."""
    if parameter.grad is not None:
        dist.all_reduce(local(parameter.grad), group=mesh.end_stages_group)


@torch.no_grad()
def squared_norm_share(parameters: Iterable[nn.Parameter], mesh: Mesh) -> Tensor:
    """This rank's share of the squared gradient norm: summed over all ranks, every element counts once."""
    stage_size = mesh.layout.world_size // mesh.layout.pp
    norms = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None and (gradient := local(parameter.grad)).numel():
            # Row by row: one fp32 sum over a whole embedding loses digits.
            norms[shard_count(parameter)].append(torch.linalg.vector_norm(gradient, dim=-1).flatten())
    shares = (torch.cat(rows).square().sum() * (count / stage_size) for count, rows in norms.items())
    return sum(shares, torch.zeros((), device=mesh.device))
