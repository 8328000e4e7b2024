"""The two differentiable collectives that enclose a tensor-parallel region."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _EnterShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class _SumShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def enter_shards(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Hand a replicated tensor to sharded weights: its gradient is the sum over the group."""
    return tensor if group is None else _EnterShards.apply(tensor, group)


def sum_shards(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Add up the group's partial results into a replicated tensor."""
    return tensor if group is None else _SumShards.apply(tensor, group)
