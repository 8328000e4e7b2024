"""The optimizer, and the parameter groups that a sharded model needs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def adamw(
    groups: list[dict[str, Any]], *, lr: float, betas: list[float], eps: float, weight_decay: float
) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr, (betas[0], betas[1]), eps, weight_decay, fused=True)


def parameter_groups(parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    """Norms and biases do not decay. Fused kernels refuse a mix of meshes, so each mesh has its own groups."""
    groups = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad:
            mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
            groups[mesh, parameter.ndim > 1].append(parameter)
    return [
        {"params": members} | ({} if decays else {"weight_decay": 0.0}) for (_, decays), members in groups.items()
    ] or [{"params": []}]
